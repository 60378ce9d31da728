//! Planning a GPU's share of a model. Its memory goes first to the buffers of the largest batch, and then to
//! the trunk. The RAM budget has no say in that, unless the memory is shared and the trunk has to stream.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use waste_format::{ExpertFormat, Manifest, Role, Storage, TrunkEntry};
use waste_gpu::{Adapter, Crossovers, Gpu, Kind, Resident, Sizes, Workload};
use waste_io::format_size_up;
use waste_kernels::Encoding;

use super::{GpuInputs, GpuPlan, selection};
use crate::weights::trunk::pieces;
use crate::{Error, Options, Result};

/// The RAM that a driver takes for its code, its shader compiler and its commands.
const DRIVER_BYTES: u64 = 256 << 20;

/// What a GPU could do for a model, before the RAM budget has set the size of a batch.
pub(crate) struct GpuDemand {
    adapter: Adapter,
    workload: Workload,
    most_tokens: usize,
    trunk_from_tokens: Option<usize>,
    experts_from_tokens: Option<usize>,
    left_to_cpu: Vec<String>,
    held: Held,
}

/// The matrices that a GPU holds.
#[derive(Default)]
struct Held {
    /// They are in ascending order.
    names: Vec<String>,
    bytes: u64,
    device_bytes: u64,
    /// The RAM in which the largest is read.
    reading_bytes: u64,
}

impl GpuDemand {
    /// The demand for the GPU that `options` choose, or the reason why the CPU will do everything.
    pub fn find(
        manifest: &Manifest,
        options: &Options,
        inputs: GpuInputs,
    ) -> Result<Result<Self, String>> {
        let (adapter, crossovers) = match selection::choose(options, inputs.threads)? {
            Ok(chosen) => chosen,
            Err(reason) => return Ok(Err(reason)),
        };
        let [least_tokens, most_tokens] = inputs.batch_tokens;
        let mut demand = Self::unlimited(manifest, adapter, crossovers, &inputs);
        let candidates = candidates(manifest, crossovers, &inputs);
        let name = demand.adapter.to_string();
        if demand.trunk_from_tokens.or(demand.experts_from_tokens).is_none()
            && candidates.is_empty()
        {
            return Ok(Err(format!("{name} is no faster than the CPU for this model")));
        }
        let least_bytes = match Sizes::new(&demand.adapter, &demand.workload.tokens(least_tokens)) {
            Ok(sizes) => work_bytes(&sizes),
            Err(error) => return Ok(Err(format!("{name} is too limited, since {error}"))),
        };

        let bytes_for = |tokens| {
            Sizes::new(&demand.adapter, &demand.workload.tokens(tokens)).map(|it| work_bytes(&it))
        };
        let most_within = |bytes: u64| {
            (least_tokens..=most_tokens).rev().find_map(|tokens| {
                Some((tokens, bytes_for(tokens).ok().filter(|&it| it <= bytes)?))
            })
        };
        let (_, most_bytes) = most_within(u64::MAX).expect("the least batch is within the limits");
        let wanted = most_bytes + candidates.iter().map(|entry| device_bytes(entry)).sum::<u64>();
        let memory = selection::memory(&demand.adapter, options, inputs.ram, wanted);
        let Some((tokens, work_bytes)) = most_within(memory) else {
            let least = format_size_up(least_bytes);
            return match options.gpu.budget {
                Some(1..) => Err(Error::Option {
                    name: "gpu_budget",
                    reason: format!("is too small; this model needs at least {least}"),
                }),
                _ => Ok(Err(format!("{name} has less than {least} free"))),
            };
        };
        (demand.most_tokens, demand.held) = (tokens, Held::within(candidates, memory - work_bytes));
        Ok(Ok(demand))
    }

    /// The work that the adapter would get in prompts, if it had any amount of memory.
    fn unlimited(
        manifest: &Manifest,
        adapter: Adapter,
        crossovers: Crossovers,
        inputs: &GpuInputs,
    ) -> Self {
        let (model, [least_tokens, most_tokens]) = (manifest.model(), inputs.batch_tokens);
        let (mut workload, mut left_to_cpu) = (Workload::new(least_tokens), BTreeSet::new());
        // The first tensor is the embedding table, which is multiplied only if it is also the head.
        let tensors = model.tensors().into_iter().skip(usize::from(model.head.is_some()));
        for entry in
            tensors.filter(|tensor| tensor.role.is_matrix()).map(|tensor| manifest.entry(tensor))
        {
            workload = workload.matrix([entry.rows, entry.cols], entry.bytes() as usize);
            if !has_shader(entry) {
                left_to_cpu.insert(format!(
                    "trunk matrices in {:?} with groups of {}",
                    entry.storage, entry.group
                ));
            }
        }

        let moe = model.moe();
        let record_bytes = manifest.record_layout().record_bytes();
        let with_experts =
            workload.experts([moe.width, moe.inner], record_bytes, moe.experts, inputs.top_k);
        let fit = Sizes::new(&adapter, &with_experts).is_ok();
        let formats = manifest.banks().iter().map(|bank| manifest.layout_of(bank.layer).format());
        let others = Vec::from_iter(formats.filter(|&format| !fit || !has_expert_shader(format)));
        left_to_cpu.extend(others.iter().map(|format| format!("experts in {}", format.name())));

        let prompt =
            |tokens: usize| (tokens <= most_tokens).then_some(tokens.max(inputs.prompt_tokens));
        let expert_prompt =
            |tokens: usize| prompt(tokens.saturating_mul(moe.experts).div_ceil(inputs.top_k));
        let experts_from_tokens =
            crossovers.expert_tokens.filter(|_| others.is_empty()).and_then(expert_prompt);
        Self {
            adapter,
            workload: if experts_from_tokens.is_some() { with_experts } else { workload },
            most_tokens,
            trunk_from_tokens: crossovers.matrix_tokens.and_then(prompt),
            experts_from_tokens,
            left_to_cpu: Vec::from_iter(left_to_cpu),
            held: Held::default(),
        }
    }

    /// The largest batch that the GPU has room for.
    pub fn most_tokens(&self) -> usize {
        self.most_tokens
    }

    fn is_card(&self) -> bool {
        self.adapter.kind() == Kind::Separate
    }

    /// The names of the matrices that take no RAM, in ascending order.
    pub fn on_card(&self) -> &[String] {
        if self.is_card() { &self.held.names } else { &[] }
    }

    fn sizes(&self, tokens: usize) -> Sizes {
        Sizes::new(&self.adapter, &self.workload.tokens(tokens))
            .expect("a larger batch is within the limits")
    }

    /// The RAM that it takes with batches of `tokens`. Matrices in shared memory count as the trunk.
    pub fn ram_bytes(&self, tokens: usize) -> u64 {
        let (sizes, held) = (self.sizes(tokens), &self.held);
        let shared = if self.is_card() {
            0
        } else {
            sizes.device_bytes() + held.device_bytes.saturating_sub(held.bytes)
        };
        DRIVER_BYTES + held.reading_bytes + sizes.transfer_bytes() + shared
    }

    /// The plan for batches of `tokens`. Shared memory holds no matrix while the trunk `streams`.
    pub fn plan(&self, tokens: usize, streams: bool) -> GpuPlan {
        let (sizes, nothing) = (self.sizes(tokens), Held::default());
        let held = if streams && !self.is_card() { &nothing } else { &self.held };
        // However long a prompt is, the GPU gets no more than a batch of it at a time.
        let is_reached = |least: &usize| *least <= tokens;
        GpuPlan {
            device: selection::describe(&self.adapter),
            trunk_bytes: held.bytes,
            work_bytes: work_bytes(&sizes),
            ram_bytes: self.ram_bytes(tokens),
            trunk_from_tokens: self.trunk_from_tokens.filter(is_reached),
            experts_from_tokens: self.experts_from_tokens.filter(is_reached),
            left_to_cpu: self.left_to_cpu.clone(),
            held: held.names.clone(),
            sizes,
        }
    }
}

impl Held {
    /// Takes the largest matrices first, since every product costs a wait whatever its size.
    fn within(mut candidates: Vec<&TrunkEntry>, memory: u64) -> Self {
        candidates.sort_by_key(|entry| Reverse(entry.bytes()));
        let mut held = Self::default();
        for entry in candidates {
            if held.device_bytes + device_bytes(entry) <= memory {
                held.names.push(entry.name.clone());
                held.bytes += entry.bytes();
                held.device_bytes += device_bytes(entry);
                held.reading_bytes = held.reading_bytes.max(pieces::reading_bytes(entry));
            }
        }
        held.names.sort_unstable();
        held
    }
}

/// The matrices that are worth holding. A held matrix serves prompts too, so the GPU has to be good at both.
fn candidates<'a>(
    manifest: &'a Manifest,
    crossovers: Crossovers,
    inputs: &GpuInputs,
) -> Vec<&'a TrunkEntry> {
    let Some(least) = crossovers.matrix_tokens.and(crossovers.resident_bytes) else {
        return Vec::new();
    };
    let viewed = BTreeSet::from_iter(inputs.viewed.iter().map(|tensor| &tensor.name));
    let tensors = manifest.model().tensors().into_iter();
    let movable = tensors
        .filter(|it| matches!(it.role, Role::Matrix | Role::Head) && !viewed.contains(&it.name));
    let entries = movable.map(|tensor| manifest.entry(tensor));
    entries.filter(|entry| has_shader(entry) && entry.bytes() >= least as u64).collect()
}

/// A driver may put the buffers for transfers on the device too.
fn work_bytes(sizes: &Sizes) -> u64 {
    sizes.device_bytes() + sizes.transfer_bytes()
}

fn device_bytes(entry: &TrunkEntry) -> u64 {
    pieces::sizes(entry).map(Resident::device_bytes).sum()
}

fn has_shader(entry: &TrunkEntry) -> bool {
    match entry.storage {
        Storage::F32 | Storage::Bf16 | Storage::T4 => true,
        Storage::Q3G | Storage::Q4G | Storage::Q8G => Gpu::supports(Encoding::Grouped {
            bits: entry.storage.bits() as u32,
            group: entry.group,
        }),
        _ => false,
    }
}

fn has_expert_shader(format: ExpertFormat) -> bool {
    matches!(
        format,
        ExpertFormat::Trellis(_) | ExpertFormat::Mxfp4 | ExpertFormat::Bf16 | ExpertFormat::F32
    )
}
