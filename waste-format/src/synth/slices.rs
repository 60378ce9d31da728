//! Slices of a model, which can be timed without downloading the model.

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
    lay_out(manifest, SliceSize { layers, experts, vocab: VOCAB, has_whole_tables: false })
}

/// The manifest of a text model like that of `manifest`, in the same encodings, but with this many
/// layers. All of them have routed experts, this many each.
pub fn slice(manifest: &Manifest, layers: usize, experts: usize) -> Result<Manifest, FieldError> {
    cut(manifest, layers, experts, true)
}

/// Like [`slice()`], but any n-gram tables are small. Whole ones take tens of gigabytes.
pub fn small_slice(
    manifest: &Manifest,
    layers: usize,
    experts: usize,
) -> Result<Manifest, FieldError> {
    cut(manifest, layers, experts, false)
}

fn cut(
    manifest: &Manifest,
    layers: usize,
    experts: usize,
    has_whole_tables: bool,
) -> Result<Manifest, FieldError> {
    let (most, vocab) = (manifest.model().layers.len(), manifest.model().vocab);
    if layers > most {
        let reason = format!("is {most}, so a slice cannot have {layers} layers");
        return Err(FieldError::invalid("num_hidden_layers", reason));
    }
    lay_out(manifest, SliceSize { layers, experts, vocab, has_whole_tables })
}

fn lay_out(manifest: &Manifest, size: SliceSize) -> Result<Manifest, FieldError> {
    let tensors = manifest.model().tensors();
    let storage = |tensor: &Tensor| {
        let same_role = tensors.iter().filter(|other| other.role == tensor.role);
        let closest = same_role.max_by_key(|other| other.shape == tensor.shape);
        closest.map_or(Storage::F32, |other| manifest.entry(other).storage)
    };
    manifest.lay_out_alike(&manifest.model().slice(size)?, storage)
}
