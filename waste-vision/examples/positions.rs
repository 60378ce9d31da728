//! Says how many positions an image takes in Kimi K3.

use waste_vision::{Picture, Preparation};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let file = std::fs::read(std::env::args_os().nth(1).ok_or("usage: positions IMAGE")?)?;
    let picture = Picture::decode(&file, &Preparation::default(), 1 << 30)?;
    println!(
        "{:?} pixels, {:?} patches, {} positions",
        picture.size(),
        picture.grid(),
        picture.positions()
    );
    Ok(())
}
