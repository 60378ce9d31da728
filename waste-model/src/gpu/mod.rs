//! Sharing the products with a GPU: choosing the device, planning its memory, and going on without it.
//!
//! | Work | Where it runs |
//! |---|---|
//! | A trunk matrix that the GPU holds | On the GPU, always |
//! | Any other trunk matrix, and routed experts | On the GPU for a prompt, which uploads them; else on the CPU |
//! | Routers, attention and all that lies between products | On the CPU |

#[cfg(not(feature = "gpu"))]
mod absent;
#[cfg(feature = "gpu")]
mod demand;
#[cfg(feature = "gpu")]
mod offload;
mod reports;
#[cfg(feature = "gpu")]
mod selection;
#[cfg(feature = "gpu")]
mod stand_in;
#[cfg(feature = "gpu")]
mod timings;

#[cfg(not(feature = "gpu"))]
pub(crate) use self::absent::{GpuDemand, Offload, all};
pub use self::reports::{GpuInfo, GpuPlan, GpuStats};
#[cfg(feature = "gpu")]
pub(crate) use self::{demand::GpuDemand, offload::Offload, selection::all};

/// The GPUs that a model could use, the most promising first. There are none without the feature `gpu`.
pub fn gpus() -> Vec<GpuInfo> {
    all()
}

/// What a plan needs to know of a model and its options, besides the manifest.
#[cfg_attr(not(feature = "gpu"), expect(dead_code))]
pub(crate) struct GpuInputs<'a> {
    /// The matrices that have to stay in RAM.
    pub viewed: Vec<&'a waste_format::Tensor>,
    /// The tokens of the smallest batch that is of use, and of the largest.
    pub batch_tokens: [usize; 2],
    /// The fewest tokens that count as a prompt.
    pub prompt_tokens: usize,
    pub threads: usize,
    pub top_k: usize,
    pub ram: waste_io::Ram,
}
