//! Lists the machine's GPUs, and times each against the CPU.

use waste_gpu::{Adapter, Crossovers};
use waste_kernels::Backend;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let threads = std::thread::available_parallelism()?.get();
    for adapter in Adapter::all() {
        println!("{adapter}: {:?}, {}", adapter.kind(), adapter.driver());
        println!("{:?}", Crossovers::measure(&adapter, Backend::best(), threads)?);
    }
    Ok(())
}
