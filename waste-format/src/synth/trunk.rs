//! Writing a trunk of random weights.

use std::path::Path;

use super::{Advance, vocabulary};
use crate::formats::{Sections, trellis};
use crate::model::Attention;
use crate::random::Random;
use crate::{AtomicFile, Error, Manifest, Model, Role, Storage, TRUNK_FILE, Tensor, TrunkEntry};

pub(super) fn write(
    dir: &Path,
    manifest: &Manifest,
    random: &mut Random,
    advance: Advance,
) -> Result<(), Error> {
    let model = manifest.model();
    let outputs = residual_outputs(model);
    let mut file = AtomicFile::create(&dir.join(TRUNK_FILE))?;
    let mut written = 0;
    for tensor in model.tensors().into_iter().chain(&model.vision) {
        let entry = manifest.entry(tensor);
        let Distribution { mean, std } = distribution(model, tensor, outputs.contains(&tensor));
        let specials = vocabulary::specials(!model.vision.is_empty()).len();
        let muted = if tensor.role == Role::Head { specials } else { 0 };
        let scale_bytes = 2 * entry.groups_per_row();
        let mut values = vec![0; entry.row_bytes];
        let mut scales = vec![0; entry.rows * scale_bytes];
        file.pad_to(entry.values.start)?;
        for row in 0..entry.rows {
            let std = if row + muted < entry.rows { std } else { 0.0 };
            let scales = &mut scales[row * scale_bytes..][..scale_bytes];
            match tensor.role {
                Role::ExpertIds => fill_expert_ids(random, model.moe().experts, &mut values),
                _ => fill_row(random, entry, Distribution { mean, std }, &mut values, scales),
            }
            file.append(&values)?;
        }
        file.append(&scales)?;
        advance(entry.end() - written)?;
        written = entry.end();
    }
    file.commit()
}

/// The matrices that add to the residual stream.
fn residual_outputs(model: &Model) -> Vec<&Tensor> {
    let outputs = model.layers.iter().flat_map(|layer| {
        layer.feed_forward.outputs().into_iter().chain([layer.attention.output()])
    });
    outputs.collect()
}

/// The mean and standard deviation of a tensor's values.
#[derive(Clone, Copy)]
struct Distribution {
    mean: f32,
    std: f32,
}

/// Chooses them to keep activations near unit size.
fn distribution(model: &Model, tensor: &Tensor, is_output: bool) -> Distribution {
    let unit = (tensor.cols() as f32).sqrt().recip();
    let (mean, std) = match tensor.role {
        // A tied table must be small, or every token would predict itself.
        Role::Embedding if model.head.is_none() => (0.0, 0.1 / model.embedding_multiplier),
        Role::Embedding => (0.0, 1.0 / model.embedding_multiplier),
        Role::Head => (0.0, 2.0 * unit / model.logit_multiplier),
        Role::Matrix if is_output => (0.0, 0.4 * unit / model.residual_multiplier),
        Role::Matrix | Role::Router | Role::Vision | Role::Steering => (0.0, unit),
        Role::Norm if model.head.is_none() && *tensor == model.final_norm => {
            let gain = 20.0 * unit * model.embedding_multiplier / model.logit_multiplier;
            (gain - model.norm_offset, 0.05 * gain)
        }
        Role::Norm if is_plain_norm(model, tensor) => (1.0, 0.05),
        Role::Norm => (1.0 - model.norm_offset, 0.05),
        Role::Bias => (0.0, 0.1),
        Role::Gate => (0.0, unit),
        Role::Mixer => (0.0, 0.2 * unit),
        Role::Convolution => (0.0, unit),
        Role::DecayLog => (0.0, 0.1),
        Role::DecayBias => (-2.0, 0.5),
        Role::RouterBias => (0.0, 0.02),
        Role::ExpertBias => (0.0, 0.1),
        Role::Scale => (0.5, 0.1),
        Role::ExpertIds => (0.0, 0.0),
    };
    Distribution { mean, std }
}

/// Whether `tensor` is the norm inside Gated DeltaNet, to which [`Model::norm_offset`] is not added.
fn is_plain_norm(model: &Model, tensor: &Tensor) -> bool {
    let mut attention = model.layers.iter().map(|layer| &layer.attention);
    attention.any(|kind| matches!(kind, Attention::DeltaNet(net) if net.out_norm == *tensor))
}

/// Fills one token's row of a hash router's table with different experts, one from each of as many runs.
fn fill_expert_ids(random: &mut Random, experts: usize, row: &mut [u8]) {
    let ids = row.as_chunks_mut().0;
    let (run, first) = (experts / ids.len(), random.bits() as usize % experts);
    for (number, id) in ids.iter_mut().enumerate() {
        let expert = (first + number * run + random.bits() as usize % run) % experts;
        *id = (expert as f32).to_le_bytes();
    }
}

/// Fills one row of a trunk tensor. Quantized rows have mean 0.
fn fill_row(
    random: &mut Random,
    entry: &TrunkEntry,
    Distribution { mean, std }: Distribution,
    values: &mut [u8],
    scales: &mut [u8],
) {
    let (offset, spread) = match entry.storage {
        Storage::F32 => {
            return values
                .as_chunks_mut()
                .0
                .fill_with(|| (mean + std * random.bell()).to_le_bytes());
        }
        Storage::Bf16 => return random.fill_bf16(values, mean, std),
        Storage::T4 => return trellis::fill_random(random, 4, Sections { values, scales }, std),
        Storage::Q8G => (0, 73.5),
        Storage::Q4G => (8, 4.18),
        Storage::Q3G => (4, 1.87),
    };
    // Eight columns at a time. The lowest code has no positive twin, so it becomes zero; so do
    // the padding columns.
    let bits = entry.storage.bits();
    let ones = (0..8).fold(0u64, |ones, field| ones | 1 << (field * bits));
    let tops = ones << (bits - 1);
    let lows = tops - ones;
    for (column, bytes) in (0..).step_by(8).zip(values.chunks_exact_mut(bits)) {
        let live = entry.cols.saturating_sub(column).min(8);
        let mask = if live == 0 { 0 } else { u64::MAX >> (64 - live * bits) };
        let word = random.bits() & mask;
        let signed = word & (lows | ((word & lows) + lows));
        bytes.copy_from_slice(&(signed ^ (offset * ones)).to_le_bytes()[..bits]);
    }
    random.fill_scales(scales, std / spread);
}
