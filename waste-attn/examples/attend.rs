//! Runs one head of attention token by token, and takes a token back.

use waste_attn::Gqa;
use waste_kernels::{Backend, Engine, Sizes};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (attention, mut sizes) = (Gqa::new(1, 1, 2, 10_000.0, 1.0), Sizes::default());
    sizes.worker_floats = attention.worker_floats();
    let mut engine = Engine::new(Backend::best(), 1, sizes, |_| {})?;
    let mut cache = attention.kv_cache(8).ok_or("no memory")?;
    for (value, is_kept) in [([1.0, 0.0], true), ([9.0, 9.0], false), ([0.0, 1.0], true)] {
        // A query of zeros gives the mean of the values so far.
        let mut query = [0.0; 2];
        attention.forward(&mut engine, &mut cache, &mut query, &mut [1.0, 1.0], &value);
        println!("{query:?}");
        if is_kept { cache.commit() } else { cache.roll_back() }
    }
    Ok(())
}
