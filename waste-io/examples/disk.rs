//! Measures how fast records of 4 MiB come from a large file, with more and more readers.

use std::time::Duration;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let file = std::env::args_os().nth(1).ok_or("usage: disk FILE")?;
    for readers in [1, 2, 4, 8] {
        let limit = waste_io::measure_disk(&[&file], 4 << 20, readers, Duration::from_secs(1))?;
        println!("{readers} readers: {:.2} GB/s", limit.gb_per_s());
    }
    Ok(())
}
