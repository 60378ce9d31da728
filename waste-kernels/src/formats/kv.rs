//! The widths at which an attention cache stores its rows.

/// How many bits an attention cache spends on each number. A narrower one compares as less.
///
/// A row is one vector, such as a head's key at one position, and is rounded by itself. See
/// [`Backend::narrow_row`](crate::Backend::narrow_row).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum KvBits {
    /// A signed byte for each number, and after them an `f16` scale for every 32.
    I8,
    /// `f16`. A finite number beyond its range becomes the largest that it has.
    F16,
    /// `f32`, which rounds nothing.
    F32,
}

/// How many numbers of a [`KvBits::I8`] row share a scale.
pub(crate) const KV_GROUP: usize = 32;

impl KvBits {
    /// The width of 32, 16 or 8 bits.
    pub fn from_bits(bits: u32) -> Option<Self> {
        [Self::I8, Self::F16, Self::F32].into_iter().find(|width| width.bits() == bits)
    }

    /// 32, 16 or 8.
    pub fn bits(self) -> u32 {
        match self {
            Self::I8 => 8,
            Self::F16 => 16,
            Self::F32 => 32,
        }
    }

    /// The bytes of a row of `width` numbers.
    #[inline]
    pub fn row_bytes(self, width: usize) -> usize {
        match self {
            Self::I8 => width + 2 * width.div_ceil(KV_GROUP),
            Self::F16 => 2 * width,
            Self::F32 => 4 * width,
        }
    }
}
