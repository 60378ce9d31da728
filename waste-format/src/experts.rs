//! The encodings of routed experts.

use serde_json::{Value, json};

use crate::fields::{Fields, Result};

/// The consecutive columns that one set of indices encodes.
pub const VECTOR: usize = 8;
/// The rows whose indices are interleaved.
pub const INDEX_BLOCK: usize = 64;
/// The columns that share a scale in MXFP4.
pub(crate) const MX_BLOCK: usize = 32;

/// One of an expert's three matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// `[inner, width]`.
    Gate,
    /// `[inner, width]`.
    Up,
    /// `[width, inner]`.
    Down,
}

impl Part {
    /// The parts in stored order, which is also their value as `usize`.
    pub const ALL: [Self; 3] = [Self::Gate, Self::Up, Self::Down];

    /// Its name in messages.
    pub fn name(self) -> &'static str {
        ["gate", "up", "down"][self as usize]
    }

    pub(crate) fn shape(self, width: usize, inner: usize) -> (usize, usize) {
        if self == Self::Down { (width, inner) } else { (inner, width) }
    }
}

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
}

/// The encoding of a container's experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExpertFormat {
    /// Codebook indices in blocks of 64 rows, and an f16 scale per row.
    Vq(Vq),
    /// Row-major bfloat16. Needs format version 1.
    Bf16,
    /// Row-major E2M1 nibbles, and an E8M0 scale per 32 columns. Needs format version 1.
    Mxfp4,
}

impl ExpertFormat {
    /// Its name in summaries, such as `VQ3R`.
    pub fn name(self) -> String {
        match self {
            Self::Vq(Vq::VQ4P) => "VQ4P".to_owned(),
            Self::Vq(vq) => format!("VQ{}R", vq.stages),
            Self::Bf16 => "BF16".to_owned(),
            Self::Mxfp4 => "MXFP4".to_owned(),
        }
    }

    /// The quantizer, if experts have codebooks.
    pub fn vq(self) -> Option<Vq> {
        match self {
            Self::Vq(vq) => Some(vq),
            Self::Bf16 | Self::Mxfp4 => None,
        }
    }

    /// The bytes of the values and of the scales of one matrix.
    pub(crate) fn matrix_bytes(self, rows: usize, cols: usize) -> (usize, usize) {
        match self {
            Self::Vq(vq) => {
                (rows.next_multiple_of(INDEX_BLOCK) * (cols / VECTOR) * vq.vector_bytes(), 2 * rows)
            }
            Self::Bf16 => (2 * rows * cols, 0),
            Self::Mxfp4 => (rows * cols / 2, rows * cols / MX_BLOCK),
        }
    }

    /// The format codes that a record may carry. The first is the one written.
    pub(crate) fn codes(self) -> &'static [u8] {
        match self {
            Self::Vq(Vq::VQ4P) => &[8],
            Self::Vq(_) => &[4, 5],
            Self::Bf16 => &[9],
            Self::Mxfp4 => &[10],
        }
    }

    pub(crate) fn version(self) -> usize {
        usize::from(self.vq().is_none())
    }

    pub(crate) fn parse(quant: &Fields, version: usize) -> Result<Self> {
        match (quant.text("fmt")?, version) {
            (Some("BF16"), 1..) => return Ok(Self::Bf16),
            (Some("MXFP4"), 1..) => return Ok(Self::Mxfp4),
            (Some(label), _) if !label.starts_with("VQ") => return Err(quant.unsupported("fmt")),
            _ => {}
        }
        for (key, only) in [("vec_dim", VECTOR), ("index_block", INDEX_BLOCK)] {
            if quant.get(key).is_some_and(|value| value != only) {
                return Err(quant.unsupported(key));
            }
        }
        let vq = Vq::new(
            quant.int("stages", 1..=8)?.unwrap_or(3),
            quant.int("entries", 1..=256)?.unwrap_or(256),
            quant.int("index_bits", 1..=8)?.unwrap_or(8),
        );
        let fault = || quant.invalid("index_bits", "must be 8, or 6 with 4 stages of 64 entries");
        vq.map(Self::Vq).ok_or_else(fault)
    }

    pub(crate) fn to_json(self) -> Value {
        match self {
            Self::Vq(vq) => json!({
                "fmt": self.name(), "stages": vq.stages, "vec_dim": VECTOR, "entries": vq.entries,
                "index_block": INDEX_BLOCK, "index_bits": vq.index_bits,
                "bits_per_weight": vq.vector_bytes() as f64,
            }),
            Self::Bf16 => json!({ "fmt": self.name(), "bits_per_weight": 16.0 }),
            Self::Mxfp4 => json!({ "fmt": self.name(), "bits_per_weight": 4.25 }),
        }
    }
}
