//! The formats of the trunk's tensors.

use super::trellis::CHUNK;

/// The columns that share a scale in every Q3G, Q4G and Q8G tensor that this crate lays out.
pub const GROUP: usize = 128;

/// The encoding of a trunk tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Storage {
    /// Three bits a weight, least significant first, offset by 4, and a zero byte after each row.
    Q3G,
    /// Four bits a weight, the even column in the low nibble, offset by 8.
    Q4G,
    /// One signed byte a weight.
    Q8G,
    /// bfloat16. Needs format version 1.
    Bf16,
    /// IEEE single precision.
    F32,
    /// Trellis codes of four bits a weight, for projections alone. A whole row, padded to a multiple of
    /// 32 columns, is one group. Needs format version 2.
    T4,
}

impl Storage {
    /// Every storage, narrowest first.
    pub const ALL: &[Self] = &[Self::Q3G, Self::T4, Self::Q4G, Self::Q8G, Self::Bf16, Self::F32];

    /// Its name in summaries.
    pub fn name(self) -> &'static str {
        ["Q3G", "Q4G", "Q8G", "BF16", "F32", "T4"][self as usize]
    }

    /// The bits of one weight, scales aside.
    pub fn bits(self) -> usize {
        [3, 4, 8, 16, 32, 4][self as usize]
    }

    /// Whether weights are integers with one f16 scale per group.
    pub fn is_quantized(self) -> bool {
        self.bits() <= 8
    }

    /// Its `fmt` in a manifest.
    pub(crate) fn code(self) -> usize {
        [7, 3, 2, 9, 0, 12][self as usize]
    }

    /// The first version of the container format that has it.
    pub(crate) fn version(self) -> usize {
        [0, 0, 0, 1, 0, 2][self as usize]
    }

    /// The columns that share a scale, where this crate lays out a row of `cols` weights.
    pub(crate) fn group(self, cols: usize) -> usize {
        if self == Self::T4 { cols.next_multiple_of(CHUNK) } else { GROUP }
    }
}
