//! The source encodings: the ways in which a checkpoint stores a matrix or a vector.
//!
//! To add one, write a module with an [`Encoding`] and a [`Decoder`], and give it a row in
//! [`ENCODINGS`]. Another naming of the same bytes is one more `Encoding` in the same module.
//! [`stacked`] finds one expert inside a tensor of many, whichever encoding that tensor has.

mod bf16;
mod f16;
mod f32;
mod fp8;
mod int4;
pub(super) mod integers;
mod mxfp4;
mod scales;
pub(super) mod stacked;

use std::ops::Range;
use std::sync::Arc;

use waste_format::ExpertFormat;

use super::shard_header::StoredTensor;

/// Every encoding of weights that is supported. A tensor has the first one that recognizes it.
pub(super) const ENCODINGS: &[Encoding] = &[
    bf16::ENCODING,
    f16::ENCODING,
    f32::ENCODING,
    fp8::SCALE_INV,
    mxfp4::PACKED,
    int4::ENCODING,
    mxfp4::BLOCKS,
    mxfp4::DEEPSEEK,
    fp8::DEEPSEEK,
    fp8::COMPRESSED_TENSORS,
    fp8::TABLE_PART,
];

/// The rows and the columns of the blocks that share a scale, if the config gives them.
pub(super) type DeclaredBlock = Option<[usize; 2]>;

/// How to recognize one encoding by the names, types and shapes in a checkpoint's headers.
pub(super) struct Encoding {
    /// Given the name that the model has for a tensor, lists the stored tensors that make it up:
    /// first its values, then its scales if it has any, then any that need not be read.
    pub stored_names: fn(&str) -> Vec<String>,
    /// Takes the tensors of those names, and returns `None` unless they are in this encoding.
    pub recognize: fn(&[&StoredTensor], DeclaredBlock) -> Option<Recognized>,
    /// The weight format that has the very same bytes, if there is one.
    pub same_bytes_as: Option<ExpertFormat>,
}

/// A tensor whose encoding is known.
pub(super) struct Recognized {
    /// Its shape, counted in weights and not in stored elements.
    pub shape: Vec<usize>,
    pub decoder: Arc<dyn Decoder>,
}

/// Decodes the weights of one tensor, which are numbered in row-major order. A decoder may keep
/// what it needs of the tensor's geometry, such as the size of the blocks that share a scale.
pub(super) trait Decoder: Send + Sync {
    /// The bytes that hold these weights, counted from the start of each stored tensor. Different
    /// weights may share bytes.
    fn locate(&self, weights: Range<usize>) -> Sections<Range<usize>>;

    /// Decodes these weights from the bytes that [`locate`](Self::locate) names. A stored value
    /// that is not a number must decode to NaN or an infinity, which the caller refuses.
    fn decode(&self, weights: Range<usize>, bytes: Sections<&[u8]>) -> Vec<f32>;
}

/// Something about a tensor's values, and the same about its scales. The second is empty for an
/// encoding without scales.
pub(super) struct Sections<T> {
    pub values: T,
    pub scales: T,
}

impl Sections<Range<usize>> {
    /// The place of some weights that take `size` bytes each, and have no scales.
    fn unscaled(weights: Range<usize>, size: usize) -> Self {
        Self { values: size * weights.start..size * weights.end, scales: 0..0 }
    }
}

/// The names of a matrix in DeepSeek's own style: `X.weight` and `X.scale`.
fn deepseek_names(name: &str) -> Vec<String> {
    vec![name.to_owned(), format!("{}.scale", name.trim_end_matches(".weight"))]
}
