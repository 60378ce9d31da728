//! Prints a disk's throughput by record size and reader count.
//!
//! `cargo run --release -p waste-io --example disk_limit -- FILE...`, on files of some gigabytes.

use std::time::Duration;

use waste_io::{default_readers, measure_disk};

const READERS: [usize; 7] = [1, 2, 3, 4, 6, 8, 16];
const ROUNDS: usize = 7;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let files: Vec<_> = std::env::args_os().skip(1).collect();
    if files.is_empty() {
        return Err("name the files to read".into());
    }
    println!("median GB/s with {READERS:?} readers");
    for record in [12_406_784, 2_666_496, 598_016] {
        let mut speeds = READERS.map(|_| Vec::new());
        // Interleaved, so that a slow spell of the disk falls on every count alike.
        for _ in 0..ROUNDS {
            for (speeds, readers) in speeds.iter_mut().zip(READERS) {
                let limit = measure_disk(&files, record, readers, Duration::from_millis(200))?;
                speeds.push(limit.gb_per_s());
            }
        }
        speeds.iter_mut().for_each(|speeds| speeds.sort_by(f64::total_cmp));
        let medians = speeds.map(|speeds| speeds[ROUNDS / 2]);
        println!("{record:>9} bytes: {medians:.2?}, default {}", default_readers(record));
    }
    Ok(())
}
