//! A slice of a model, which can be timed without downloading the model.

use crate::families::SliceSize;
use crate::{FieldError, Manifest, Storage, Tensor};

const VOCAB: usize = 1024;

/// The manifest of some layers with experts like those of `manifest`, at their true width and in the
/// same encodings. They have a small vocabulary and twice the experts that a token uses. There are at
/// least two, and more while they stay under `bytes`.
pub fn stand_in(manifest: &Manifest, bytes: u64) -> Result<Manifest, FieldError> {
    let (model, layout) = (manifest.model(), manifest.record_layout());
    let experts = 2 * model.moe().top_k;
    let (last, _) = model.moe_layers().last().expect("a config without experts is refused");
    let trunk: u64 = model.layers[last].tensors().iter().map(|t| manifest.entry(t).bytes()).sum();
    let layers = bytes / (trunk + (experts * layout.record_bytes()) as u64);
    let layers = (layers as usize).max(2).min(model.layers.len());

    let tensors = model.tensors();
    let storage = |tensor: &Tensor| {
        let same_role = tensors.iter().filter(|other| other.role == tensor.role);
        let closest = same_role.max_by_key(|other| other.shape == tensor.shape);
        closest.map_or(Storage::F32, |other| manifest.entry(other).storage)
    };
    let slice = model.slice(SliceSize { layers, experts, vocab: VOCAB })?;
    Manifest::lay_out(&slice, layout.format(), storage)
}
