//! An open device: its buffers, its pipelines, and its first failure.

mod stream;

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use pollster::block_on;

pub(crate) use self::stream::{Buffers, Delivery, Room, Stream};
use crate::shaders::Shader;
use crate::sizes::MEMORY_BLOCK;
use crate::{Adapter, Error, Kind, Result};

/// How long a submission may take before the device counts as lost. A system's watchdog acts far sooner.
const TIMEOUT: Duration = Duration::from_secs(60);
/// The same for a driver that runs on the CPU, which is a hundred times slower.
const SOFTWARE_TIMEOUT: Duration = Duration::from_secs(1200);

/// A way in which a test makes a device fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(hidden)]
pub enum Fault {
    /// The device is destroyed while a submission runs.
    Destroyed,
    /// A submission runs no shader, and nothing reports that.
    Silent,
}

/// What a GPU has done since it was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// The batches of commands that it was given.
    pub submissions: u64,
    /// The times that the CPU has waited for one of those, however briefly.
    pub waits: u64,
    /// The products with single matrices that it has finished.
    pub products: u64,
    /// The multiply-adds of those products, and of experts.
    pub multiply_adds: u64,
    /// The experts that it was sent.
    pub experts: u64,
    /// The bytes that it was sent for them, padding included.
    pub expert_bytes: u64,
    /// All bytes that it was sent.
    pub uploaded_bytes: u64,
    /// All bytes that it has sent back.
    pub returned_bytes: u64,
}

/// A device with its queue. Errors are gathered as they occur, and [`check`](Self::check) gives the first.
pub(crate) struct Device {
    pub inner: wgpu::Device,
    pub queue: wgpu::Queue,
    /// Every shader has the same bindings, of which it uses some.
    pub bindings: wgpu::BindGroupLayout,
    layout: wgpu::PipelineLayout,
    pipelines: HashMap<Shader, wgpu::ComputePipeline>,
    failure: Arc<OnceLock<Error>>,
    timeout: Duration,
    /// Whether a wait has failed, so that the device may never be idle.
    is_stuck: bool,
}

impl Device {
    pub fn open(adapter: &Adapter) -> Result<Self> {
        let block = MEMORY_BLOCK as u64;
        let descriptor = wgpu::DeviceDescriptor {
            required_features: adapter.inner.features() & wgpu::Features::SUBGROUP,
            required_limits: adapter.inner.limits(),
            memory_hints: wgpu::MemoryHints::Manual {
                suballocated_device_memory_block_size: block..block,
            },
            ..Default::default()
        };
        let (inner, queue) = block_on(adapter.inner.request_device(&descriptor))
            .map_err(|error| Error::Refused(error.to_string()))?;
        let failure = Arc::<OnceLock<Error>>::default();
        let (on_error, on_loss) = (failure.clone(), failure.clone());
        inner.on_uncaptured_error(Arc::new(move |error| {
            on_error.get_or_init(|| match error {
                wgpu::Error::OutOfMemory { .. } => Error::OutOfMemory,
                other => {
                    Error::Refused(Vec::from_iter(other.to_string().split_whitespace()).join(" "))
                }
            });
        }));
        inner.set_device_lost_callback(move |reason, message| {
            on_loss.get_or_init(|| match reason {
                wgpu::DeviceLostReason::Destroyed => Error::Lost("it was destroyed".to_owned()),
                _ => Error::Lost(message),
            });
        });
        let bindings = binding_layout(&inner);
        let layout = inner.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            bind_group_layouts: &[Some(&bindings)],
            ..Default::default()
        });
        let timeout = if adapter.kind() == Kind::Software { SOFTWARE_TIMEOUT } else { TIMEOUT };
        Ok(Self {
            inner,
            queue,
            bindings,
            layout,
            pipelines: HashMap::new(),
            failure,
            timeout,
            is_stuck: false,
        })
    }

    pub fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Marks the device as lost, and returns its first failure, which may be an earlier one.
    pub fn lose(&self, cause: impl ToString) -> Error {
        self.failure.get_or_init(|| Error::Lost(cause.to_string())).clone()
    }

    /// A buffer that shaders can bind, with any further `usage`.
    pub fn storage(&self, bytes: usize, usage: wgpu::BufferUsages) -> Result<wgpu::Buffer> {
        self.buffer(bytes, wgpu::BufferUsages::STORAGE | usage)
    }

    /// A buffer that the CPU writes starts out mapped.
    fn buffer(&self, bytes: usize, usage: wgpu::BufferUsages) -> Result<wgpu::Buffer> {
        let buffer = self.inner.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: bytes.next_multiple_of(16) as u64,
            usage,
            mapped_at_creation: usage.contains(wgpu::BufferUsages::MAP_WRITE),
        });
        self.check().map(|()| buffer)
    }

    /// Compiles a shader when it is first needed, since a model uses few of them.
    pub fn pipeline(&mut self, shader: Shader) -> Result<wgpu::ComputePipeline> {
        let pipeline = self.pipelines.entry(shader).or_insert_with(|| {
            let module = self.inner.create_shader_module(wgpu::ShaderModuleDescriptor {
                label: None,
                source: wgpu::ShaderSource::Wgsl(shader.source().into()),
            });
            self.inner.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: Some(&format!("{shader:?}")),
                layout: Some(&self.layout),
                module: &module,
                entry_point: None,
                // Every shader writes its workgroup memory before it reads it.
                compilation_options: wgpu::PipelineCompilationOptions {
                    zero_initialize_workgroup_memory: false,
                    ..Default::default()
                },
                cache: None,
            })
        });
        let pipeline = pipeline.clone();
        self.check().map(|()| pipeline)
    }

    /// Waits until a submission has ended, or all of them have.
    pub fn wait(&mut self, submission: Option<wgpu::SubmissionIndex>) -> Result<()> {
        let wait =
            wgpu::PollType::Wait { submission_index: submission, timeout: Some(self.timeout) };
        // wgpu panics if the driver reports the loss of the device during the wait.
        let cause = match catch_unwind(AssertUnwindSafe(|| self.inner.poll(wait))) {
            Ok(Ok(_)) => return self.check(),
            Ok(Err(error)) => error.to_string(),
            Err(_) => "the driver reported an error".to_owned(),
        };
        self.is_stuck = true;
        Err(self.lose(cause))
    }
}

impl Drop for Device {
    /// When wgpu drops a queue, it waits for the device with no limit, and aborts the process on most
    /// errors. So the queue of a device that will not become idle is never dropped.
    fn drop(&mut self) {
        if !self.is_stuck {
            // Only its effect on `is_stuck` matters.
            let _ = self.wait(None);
        }
        if self.is_stuck {
            std::mem::forget(self.queue.clone());
        }
    }
}

/// The bindings are a record, the table, the weights twice, the input and the output.
///
/// The record is no uniform buffer, because Mesa 22's software driver then compiles a shader anew for each
/// dispatch, and never frees it.
fn binding_layout(device: &wgpu::Device) -> wgpu::BindGroupLayout {
    let entries = [0, 1, 2, 3, 4, 5].map(|binding| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer {
            ty: wgpu::BufferBindingType::Storage { read_only: binding != 5 },
            has_dynamic_offset: false,
            min_binding_size: None,
        },
        count: None,
    });
    device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
        label: None,
        entries: &entries,
    })
}
