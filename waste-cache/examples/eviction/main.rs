//! A benchmark of eviction: replays recorded routes through the cache, and prints its hit rate
//! beside LRU's and that of Belady's optimum, which knows the future.
//!
//! ```sh
//! WASTE_DUMP_ROUTE=routes.txt waste run MODEL "Write a long story."
//! cargo run --release -p waste-cache --example eviction -- routes.txt [SLOTS...]
//! ```
//!
//! By default the sizes go from half of what one token uses to three quarters of all experts.

mod replay;
mod routes;

use std::error::Error;
use std::process::ExitCode;
use std::{env, fs};

use waste_cache::{Policy, Shape};

fn run() -> Result<(), Box<dyn Error>> {
    let mut args = env::args().skip(1);
    let path = args.next().ok_or("usage: eviction ROUTES [SLOTS...]")?;
    let slots = |arg: String| arg.parse().map_err(|_| format!("{arg:?} is not a number of slots"));
    let mut sizes: Vec<usize> = args.map(slots).collect::<Result<_, _>>()?;
    let text = fs::read_to_string(&path).map_err(|error| format!("{path}: {error}"))?;
    let tokens = routes::parse(&text).map_err(|error| format!("{path}: {error}"))?;

    let Shape { layers, experts, .. } = replay::shape(&tokens, 1);
    let uses: usize = tokens.iter().flatten().map(|route| route.experts.len()).sum();
    let (each, all) = (uses / tokens.len(), layers * experts);
    if sizes.is_empty() {
        sizes = vec![each / 2, each, 2 * each, all / 4, all / 2, 3 * all / 4];
        sizes.retain(|&slots| slots > 0);
        sizes.sort_unstable();
        sizes.dedup();
    }
    println!("{} tokens, each using {each} of {layers} × {experts} experts\n", tokens.len());
    println!("| Slots | LRU | Default | Belady |\n|---|---|---|---|");
    let percent = |hits: u64| format!("{:.1}%", 100.0 * hits as f64 / uses as f64);
    for slots in sizes {
        let lru = percent(replay::cache_hits(&tokens, slots, Policy::Lru)?);
        let default = percent(replay::cache_hits(&tokens, slots, Policy::default())?);
        let optimal = percent(replay::optimal_hits(&tokens, slots));
        println!("| {slots} | {lru} | {default} | {optimal} |");
    }
    Ok(())
}

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}
