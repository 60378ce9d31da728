//! The weight formats: how the bytes of a matrix are laid out.
//!
//! Each format of routed experts is a module that implements [`Encoding`], and a variant of
//! [`ExpertFormat`]. `docs/adding-a-weight-format.md` has the steps for adding one.

mod bf16;
mod codebooks;
mod f32;
mod mxfp4;
mod rvq;
mod storage;
pub(crate) mod trellis;

use serde_json::Value;

pub use self::codebooks::Codebooks;
pub use self::rvq::{INDEX_BLOCK, VECTOR, Vq};
pub use self::storage::{GROUP, Storage};
pub use self::trellis::Trellis;
use crate::files::fields::{Fields, Result};
use crate::random::Random;

/// All that a container needs to know about one format of routed experts.
pub(crate) trait Encoding {
    /// Its name in summaries and in the manifest.
    fn name(&self) -> String;

    /// The first version of the container format that has it.
    fn version(&self) -> usize;

    /// The format codes that a record's header may carry. The first is the one that is written.
    fn record_codes(&self) -> &'static [u8];

    /// The manifest's `expert_quant`.
    fn to_json(&self) -> Value;

    /// What both sides of a matrix must be multiples of.
    fn side_multiple(&self) -> usize;

    /// The stored size of one matrix.
    fn matrix_bytes(&self, part: Part, rows: usize, cols: usize) -> Sections<usize>;

    /// Finds stored values that no kernel may be given. It runs on every read of an expert, so its
    /// loops have no early exit and compile to vector code.
    fn find_fault(&self, matrix: Sections<&[u8]>) -> Option<MatrixFault>;

    /// Fills a matrix with random weights.
    fn fill_random(&self, random: &mut Random, matrix: RandomMatrix);
}

/// A matrix that is to be filled with random weights.
pub(crate) struct RandomMatrix<'a> {
    pub part: Part,
    pub rows: usize,
    /// The standard deviation that its weights should have.
    pub std: f32,
    pub sections: Sections<&'a mut [u8]>,
}

/// The two sections that a stored matrix has.
pub(crate) struct Sections<T> {
    pub values: T,
    pub scales: T,
}

/// Why a stored matrix cannot be used.
pub(crate) enum MatrixFault {
    NonFiniteScale,
    IndexOutOfRange,
}

/// The largest of `bytes`, or 0 if there are none.
pub(crate) fn largest(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0, |largest, &byte| largest.max(byte))
}

fn all_finite_f16(bytes: &[u8]) -> bool {
    // Only an exponent of all ones carries into the top bit.
    let carry = |&pair: &[u8; 2]| (u16::from_le_bytes(pair) & 0x7C00) + 0x0400;
    bytes.as_chunks().0.iter().map(carry).fold(0, |all, bits| all | bits) < 0x8000
}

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
    /// Row-major IEEE single precision. Needs format version 2.
    F32,
    /// Trellis codes of rotated rows, and an f16 scale per row. Needs format version 2.
    Trellis(Trellis),
}

impl ExpertFormat {
    /// Its name in summaries, such as `VQ3R`.
    pub fn name(self) -> String {
        self.encoding().name()
    }

    /// The quantizer, if experts have codebooks.
    pub fn vq(self) -> Option<Vq> {
        match self {
            Self::Vq(vq) => Some(vq),
            Self::Bf16 | Self::Mxfp4 | Self::F32 | Self::Trellis(_) => None,
        }
    }

    pub(crate) fn encoding(&self) -> &dyn Encoding {
        match self {
            Self::Vq(vq) => vq,
            Self::Bf16 => &bf16::Bf16,
            Self::Mxfp4 => &mxfp4::Mxfp4,
            Self::F32 => &f32::F32,
            Self::Trellis(trellis) => trellis,
        }
    }

    /// Reads the `expert_quant` of a manifest of this format `version`.
    pub(crate) fn parse(quant: &Fields, version: usize) -> Result<Self> {
        let format = match quant.text("fmt")? {
            Some("BF16") => Self::Bf16,
            Some("MXFP4") => Self::Mxfp4,
            Some("F32") => Self::F32,
            Some("TRELLIS") => Self::Trellis(Trellis::parse(quant)?),
            Some(label) if !label.starts_with("VQ") => return Err(quant.unsupported("fmt")),
            _ => Self::Vq(Vq::parse(quant)?),
        };
        if format.encoding().version() <= version {
            Ok(format)
        } else {
            Err(quant.unsupported("fmt"))
        }
    }
}
