//! Products on an open GPU.

mod experts;
mod matmul;
mod operand;
mod tiles;
mod weights;

use std::fmt;

use waste_kernels::{Encoding, Method};
use wgpu::{Buffer, BufferUsages};

use self::experts::ExpertBuffers;
pub use self::experts::{Choice, Expert, ExpertBatch};
pub use self::weights::{Resident, Weights};
use crate::device::{Device, Stream};
use crate::shaders::{Format, Kernel};
use crate::{Adapter, Counters, Fault, Result, Sizes};

/// An open GPU, with the buffers for a [`Workload`](crate::Workload).
///
/// A call that fails may have written any part of its outputs. Its methods panic if they are given more
/// than the workload allows for.
pub struct Gpu {
    stream: Stream,
    sizes: Sizes,
    /// The prepared input of the present product.
    operand: Buffer,
    experts: Option<ExpertBuffers>,
    /// The buffer that small resident pieces share, and the bytes of it that are taken.
    shelf: Option<(Buffer, usize)>,
    adapter: Adapter,
}

impl Gpu {
    /// Opens the device and allocates all of its buffers.
    pub fn open(adapter: &Adapter, sizes: Sizes) -> Result<Self> {
        let device = Device::open(adapter)?;
        Ok(Self {
            operand: device.storage(sizes.operand_bytes, BufferUsages::empty())?,
            experts: sizes.experts.map(|sizes| ExpertBuffers::new(&device, sizes)).transpose()?,
            stream: Stream::new(device, adapter.kind(), &sizes)?,
            shelf: None,
            sizes,
            adapter: adapter.clone(),
        })
    }

    /// Whether the shaders can decode weights of this encoding.
    pub fn supports(encoding: Encoding) -> bool {
        Format::of(encoding).is_some()
    }

    /// What it has done so far.
    pub fn counters(&self) -> Counters {
        self.stream.counters
    }

    /// For tests: has the device fail in the last of so many more submissions.
    #[doc(hidden)]
    pub fn fail_after(&mut self, submissions: u64, fault: Fault) {
        self.stream.fault = Some((fault, self.stream.counters.submissions + submissions));
    }

    fn kernel(&self, method: Method, format: Format) -> Kernel {
        match method {
            Method::Vector if self.adapter.uses_subgroups => Kernel::SubgroupVector,
            Method::Vector => Kernel::PlainVector,
            Method::Tile if self.adapter.uses_packed_dots && format.is_integer() => {
                Kernel::PackedTile
            }
            _ => Kernel::PlainTile,
        }
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gpu").field("adapter", &self.adapter).finish_non_exhaustive()
    }
}
