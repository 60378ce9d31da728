//! Residual vector quantization (RVQ): each run of 8 weights is a sum of codebook entries, and each
//! row has an f16 scale.

use serde_json::{Value, json};

use super::{Encoding, MatrixFault, Part, RandomMatrix, Sections, all_finite_f16, largest};
use crate::files::fields::{Fields, Result};
use crate::random::Random;

/// The consecutive columns that one set of indices encodes.
pub const VECTOR: usize = 8;
/// The rows whose indices are interleaved.
pub const INDEX_BLOCK: usize = 64;

/// A residual vector quantizer: a vector is the sum of one codebook entry per stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Vq {
    /// The number of stages, 1 to 8.
    pub stages: usize,
    /// The entries of a codebook, 1 to 256.
    pub entries: usize,
    /// The bits of an index: 8, or 6 for four stages of 64 entries.
    pub index_bits: usize,
}

impl Vq {
    /// Three stages of 256 entries: 3 bits a weight.
    pub const VQ3R: Self = Self { stages: 3, entries: 256, index_bits: 8 };
    /// Two stages of 256 entries: 2 bits a weight.
    pub const VQ2R: Self = Self { stages: 2, entries: 256, index_bits: 8 };
    /// Four stages of 64 entries, packed: 3 bits a weight.
    pub const VQ4P: Self = Self { stages: 4, entries: 64, index_bits: 6 };

    /// Any quantizer that the format can express.
    pub fn new(stages: usize, entries: usize, index_bits: usize) -> Option<Self> {
        let vq = Self { stages, entries, index_bits };
        let bytewise = index_bits == 8 && (1..=8).contains(&stages) && (1..=256).contains(&entries);
        (bytewise || vq == Self::VQ4P).then_some(vq)
    }

    /// The bytes of one vector's indices.
    pub fn vector_bytes(self) -> usize {
        self.stages * self.index_bits / 8
    }

    /// Reads the quantizer from a manifest's `expert_quant`.
    pub(super) fn parse(quant: &Fields) -> Result<Self> {
        for (key, only) in [("vec_dim", VECTOR), ("index_block", INDEX_BLOCK)] {
            if quant.get(key).is_some_and(|value| value != only) {
                return Err(quant.unsupported(key));
            }
        }
        let vq = Self::new(
            quant.int("stages", 1..=8)?.unwrap_or(3),
            quant.int("entries", 1..=256)?.unwrap_or(256),
            quant.int("index_bits", 1..=8)?.unwrap_or(8),
        );
        vq.ok_or_else(|| quant.invalid("index_bits", "must be 8, or 6 with 4 stages of 64 entries"))
    }

    /// Whether an index has values that name no entry.
    fn has_unused_indices(self) -> bool {
        self.entries < 1 << self.index_bits
    }
}

impl Encoding for Vq {
    fn name(&self) -> String {
        if *self == Self::VQ4P { "VQ4P".to_owned() } else { format!("VQ{}R", self.stages) }
    }

    fn version(&self) -> usize {
        0
    }

    fn record_codes(&self) -> &'static [u8] {
        if *self == Self::VQ4P { &[8] } else { &[4, 5] }
    }

    fn to_json(&self) -> Value {
        json!({
            "fmt": self.name(), "stages": self.stages, "vec_dim": VECTOR, "entries": self.entries,
            "index_block": INDEX_BLOCK, "index_bits": self.index_bits,
            "bits_per_weight": self.vector_bytes() as f64,
        })
    }

    fn side_multiple(&self) -> usize {
        VECTOR
    }

    fn matrix_bytes(&self, _: Part, rows: usize, cols: usize) -> Sections<usize> {
        let vectors = rows.next_multiple_of(INDEX_BLOCK) * (cols / VECTOR);
        Sections { values: vectors * self.vector_bytes(), scales: 2 * rows }
    }

    fn find_fault(&self, matrix: Sections<&[u8]>) -> Option<MatrixFault> {
        if !all_finite_f16(matrix.scales) {
            return Some(MatrixFault::NonFiniteScale);
        }
        let is_out_of_range =
            self.has_unused_indices() && usize::from(largest(matrix.values)) >= self.entries;
        is_out_of_range.then_some(MatrixFault::IndexOutOfRange)
    }

    fn fill_random(&self, random: &mut Random, matrix: RandomMatrix) {
        let RandomMatrix { sections: matrix, std, .. } = matrix;
        random.fill(matrix.values);
        if self.has_unused_indices() {
            matrix.values.iter_mut().for_each(|index| *index %= self.entries as u8);
        }
        random.fill_scales(matrix.scales, std);
    }
}
