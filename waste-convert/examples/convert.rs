//! Converts a checkpoint folder or a hub id:
//!
//! `cargo run --release --example convert -- SOURCE OUT [lossless | EXPERTS | BITS | EFFORT]...`

use std::error::Error;
use std::ops::ControlFlow;
use std::time::Instant;

use waste_convert::{Options, Source, convert};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [source, out, choices @ ..] = &arguments[..] else {
        return Err("give a source and an output folder".into());
    };
    let mut options = Options::default();
    for choice in choices {
        if choice == "lossless" {
            options.lossless = true;
        } else if let Ok(bits) = choice.parse() {
            options.trunk_bits = Some(bits);
        } else if let Ok(effort) = choice.parse() {
            options.effort = effort;
        } else {
            options.experts = choice.parse()?;
        }
    }

    let (start, mut stage) = (Instant::now(), None);
    let container = convert(&Source::resolve(source)?, out, &options, |progress| {
        if stage.replace(progress.stage) != Some(progress.stage) {
            eprintln!("{:7.1?}  {}", start.elapsed(), progress.stage);
        }
        ControlFlow::Continue(())
    })?;
    let manifest = container.manifest();
    println!("{}, {} bytes", manifest.quantization(), manifest.disk_bytes());
    Ok(())
}
