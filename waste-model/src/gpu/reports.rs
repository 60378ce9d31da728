//! What callers can learn about a GPU and its work.

use std::fmt;

/// A GPU that the machine has.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpuInfo {
    /// Its name and its API, such as `NVIDIA GeForce RTX 4090 on Vulkan`.
    pub name: String,
    /// Its driver's name and version.
    pub driver: String,
    /// Whether its memory is the CPU's, and so counts in the budget.
    pub shares_memory: bool,
    /// Whether it is a driver that runs shaders on the CPU.
    pub is_software: bool,
}

/// Its name and its kind.
impl fmt::Display for GpuInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match (self.is_software, self.shares_memory) {
            (true, _) => "software",
            (false, true) => "shared memory",
            (false, false) => "separate card",
        };
        write!(f, "{}, {kind}", self.name)
    }
}

/// The part of a [`Plan`](crate::Plan) that concerns its GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpuPlan {
    /// The device.
    pub device: GpuInfo,
    /// The part of the trunk that it holds, and multiplies for every token.
    pub trunk_bytes: u64,
    /// Its buffers for a batch.
    pub work_bytes: u64,
    /// What its driver and its buffers take of the RAM budget, apart from the trunk.
    pub ram_bytes: u64,
    /// The tokens of the shortest prompt for which it is sent the rest of the trunk, if there is one.
    pub trunk_from_tokens: Option<usize>,
    /// The same for routed experts.
    pub experts_from_tokens: Option<usize>,
    /// The weights that it cannot multiply, such as `experts in VQ3R`.
    pub left_to_cpu: Vec<String>,
    /// The names of the matrices that it holds, in ascending order.
    pub(crate) held: Vec<String>,
    #[cfg(feature = "gpu")]
    pub(crate) sizes: waste_gpu::Sizes,
}

impl GpuPlan {
    /// The names of the matrices that take no RAM.
    pub(crate) fn on_card(&self) -> &[String] {
        if self.device.shares_memory { &[] } else { &self.held }
    }
}

/// What a model's GPU has done in forward passes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpuStats {
    /// The products with matrices of the trunk.
    pub products: u64,
    /// The routed experts that it was sent, and the bytes of those.
    pub experts: u64,
    /// See [`experts`](Self::experts).
    pub expert_bytes: u64,
    /// The multiply-adds of both.
    pub multiply_adds: u64,
    /// The batches of commands that it was given.
    pub submissions: u64,
    /// How many of those were for routed experts.
    pub expert_submissions: u64,
    /// The times that the CPU has waited for one, however briefly.
    pub waits: u64,
    /// All bytes that it was sent.
    pub uploaded_bytes: u64,
    /// All bytes that it has sent back.
    pub returned_bytes: u64,
    /// Whether it has failed, so that the CPU now does its work.
    pub has_failed: bool,
}

impl GpuStats {
    /// What has been added since an earlier snapshot.
    #[must_use]
    pub fn since(&self, earlier: &Self) -> Self {
        let added = |field: fn(&Self) -> u64| field(self).saturating_sub(field(earlier));
        Self {
            products: added(|stats| stats.products),
            experts: added(|stats| stats.experts),
            expert_bytes: added(|stats| stats.expert_bytes),
            multiply_adds: added(|stats| stats.multiply_adds),
            submissions: added(|stats| stats.submissions),
            expert_submissions: added(|stats| stats.expert_submissions),
            waits: added(|stats| stats.waits),
            uploaded_bytes: added(|stats| stats.uploaded_bytes),
            returned_bytes: added(|stats| stats.returned_bytes),
            has_failed: self.has_failed,
        }
    }
}
