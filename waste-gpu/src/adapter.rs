//! The GPUs that a machine has, and what each can do.

use std::fmt;

use pollster::block_on;

/// The buffers for transfers have this much more than their size says, for the receipt of a submission.
pub(crate) const RECEIPT_BYTES: usize = 16;
/// No buffer is larger, so that every place in one fits the 32 bits that shaders count in.
const LARGEST_BUFFER: u64 = 1 << 30;
/// Free memory is found by allocating this much at a time.
const PROBE_BYTES: u64 = 128 << 20;
/// That stops at this percentage of what the system offers the process, which leaves room for the desktop.
const PROBE_PERCENT: u8 = 90;

/// Metal grants more than a card has, so this much is taken to be free there.
const METAL_CARD_BYTES: u64 = 2 << 30;

/// What kind of device an adapter is. The kinds are in order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Kind {
    /// A card with memory of its own.
    Separate,
    /// A GPU that shares the CPU's memory, or one of which that is not known.
    Shared,
    /// A driver that runs shaders on the CPU.
    Software,
}

/// A GPU, as one of the system's graphics APIs offers it.
#[derive(Clone)]
pub struct Adapter {
    pub(crate) inner: wgpu::Adapter,
    info: wgpu::AdapterInfo,
    kind: Kind,
    pub(crate) uses_subgroups: bool,
    pub(crate) uses_packed_dots: bool,
    pub(crate) largest_buffer: usize,
}

impl Adapter {
    /// Every adapter that can run the shaders, the most promising first. Without a driver there is none.
    pub fn all() -> Vec<Self> {
        let mut all = Vec::from_iter(enumerate(None).into_iter().filter_map(Self::new));
        all.sort_by_key(|adapter| adapter.kind);
        all
    }

    fn new(inner: wgpu::Adapter) -> Option<Self> {
        let (info, limits) = (inner.get_info(), inner.limits());
        let flags = inner.get_downlevel_capabilities().flags;
        let can_compute = flags.contains(wgpu::DownlevelFlags::COMPUTE_SHADERS)
            && limits
                .max_compute_invocations_per_workgroup
                .min(limits.max_compute_workgroup_size_x)
                >= 256
            && limits.max_storage_buffers_per_shader_stage >= 6;
        let kind = match info.device_type {
            wgpu::DeviceType::DiscreteGpu => Kind::Separate,
            wgpu::DeviceType::Cpu => Kind::Software,
            _ => Kind::Shared,
        };
        let uses_subgroups = inner.features().contains(wgpu::Features::SUBGROUP);
        // wgpu does not say whether an adapter has the instruction, and emulates it where that is missing.
        // Metal never has it. DirectX has it only with the compiler that also brings subgroups.
        let uses_packed_dots = match info.backend {
            wgpu::Backend::Vulkan => true,
            wgpu::Backend::Dx12 => uses_subgroups,
            _ => false,
        };
        let largest = limits.max_buffer_size.min(limits.max_storage_buffer_binding_size);
        let largest_buffer = largest.min(LARGEST_BUFFER) as usize / 16 * 16 - RECEIPT_BYTES;
        can_compute.then_some(Self {
            inner,
            info,
            kind,
            uses_subgroups,
            uses_packed_dots,
            largest_buffer,
        })
    }

    /// Its driver's name and version.
    pub fn driver(&self) -> String {
        format!("{} {}", self.info.driver, self.info.driver_info).trim().to_owned()
    }

    /// What kind of device it is.
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// The same adapter with the plain shaders, which use neither subgroups nor packed dot products.
    #[must_use]
    pub fn plain(self) -> Self {
        Self { uses_subgroups: false, uses_packed_dots: false, ..self }
    }

    /// The same adapter as a test needs to see it: of another kind, or with a lower limit on buffers.
    #[doc(hidden)]
    #[must_use]
    pub fn disguised(self, kind: Kind, largest_buffer: usize) -> Self {
        Self { kind, largest_buffer: largest_buffer.min(self.largest_buffer), ..self }
    }

    /// How many of `wanted` bytes the device has room for now.
    ///
    /// wgpu has no call for this, so the memory is allocated for a moment and never touched. Vulkan and
    /// DirectX refuse it near the system's budget for the process. Metal does not, and is not asked.
    pub fn free_bytes(&self, wanted: u64) -> u64 {
        if self.info.backend == wgpu::Backend::Metal {
            return wanted.min(METAL_CARD_BYTES);
        }
        // The threshold would also apply to a card's small window for uploads, so only this device has it.
        let twin = enumerate(Some(PROBE_PERCENT)).into_iter().find(|it| it.get_info() == self.info);
        let descriptor = wgpu::DeviceDescriptor::default();
        let Some(Ok((device, _))) = twin.map(|twin| block_on(twin.request_device(&descriptor)))
        else {
            return 0;
        };
        let allocate = |_| {
            let scope = device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
            let buffer = device.create_buffer(&wgpu::BufferDescriptor {
                label: None,
                size: PROBE_BYTES,
                usage: wgpu::BufferUsages::STORAGE,
                mapped_at_creation: false,
            });
            block_on(scope.pop()).is_none().then_some(buffer)
        };
        // By default any other error is a panic. It will show again when the device is opened for work.
        device.on_uncaptured_error(std::sync::Arc::new(drop));
        let held = Vec::from_iter((0..wanted.div_ceil(PROBE_BYTES)).map_while(allocate));
        wanted.min(held.len() as u64 * PROBE_BYTES)
    }
}

fn enumerate(memory_percent: Option<u8>) -> Vec<wgpu::Adapter> {
    if wgpu::Instance::enabled_backend_features().is_empty() {
        return Vec::new();
    }
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    descriptor.flags = wgpu::InstanceFlags::empty();
    descriptor.memory_budget_thresholds.for_resource_creation = memory_percent;
    block_on(wgpu::Instance::new(descriptor).enumerate_adapters(wgpu::Backends::PRIMARY))
}

/// Its name and its API, as in `NVIDIA GeForce RTX 4090 on Vulkan`.
impl fmt::Display for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let api = match self.info.backend {
            wgpu::Backend::Vulkan => "Vulkan",
            wgpu::Backend::Metal => "Metal",
            wgpu::Backend::Dx12 => "DirectX 12",
            other => other.to_str(),
        };
        write!(f, "{} on {api}", self.info.name)
    }
}

impl fmt::Debug for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Adapter({self})")
    }
}
