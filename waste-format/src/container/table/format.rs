//! The encodings of a table's rows.

use crate::model::{Ngram, NgramKind};
use crate::random::Random;

/// The values of an FP8 row that share a scale.
const FP8_GROUP: usize = 32;
/// The largest FP8 scale whose product with every value is finite.
const MAX_FP8_SCALE: u8 = 246;

/// The encoding of the rows of an n-gram table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TableFormat {
    /// A signed byte for each value, and then the row's scale in bfloat16.
    Q8,
    /// An E4M3 byte for each value, and then an E8M0 scale for every 32.
    Fp8,
    /// bfloat16.
    Bf16,
    /// IEEE single precision.
    F32,
}

impl TableFormat {
    pub(super) const ALL: [Self; 4] = [Self::Q8, Self::Fp8, Self::Bf16, Self::F32];

    /// The format in which a release has a table of this kind, unless its config names another.
    pub(crate) fn usual(ngram: &Ngram) -> Self {
        match ngram.kind {
            NgramKind::Engram(_) if Self::Fp8.holds(ngram.width) => Self::Fp8,
            _ => Self::Bf16,
        }
    }

    /// The format of 8 bits that keeps the most of rows in this one.
    pub fn narrowed(self) -> Self {
        if self == Self::Fp8 { self } else { Self::Q8 }
    }

    /// Its name in a manifest and in summaries.
    pub fn name(self) -> &'static str {
        ["Q8", "FP8", "BF16", "F32"][self as usize]
    }

    /// Whether it can store rows of `width` values.
    pub(super) fn holds(self, width: usize) -> bool {
        self != Self::Fp8 || width.is_multiple_of(FP8_GROUP)
    }

    pub(crate) fn row_bytes(self, width: usize) -> usize {
        match self {
            Self::Q8 => width + 2,
            Self::Fp8 => width + width / FP8_GROUP,
            Self::Bf16 => 2 * width,
            Self::F32 => 4 * width,
        }
    }

    /// Decodes the bytes of one row. Every step is exact, and the loops compile to vector code.
    ///
    /// # Panics
    /// If `row` has not the size of a row of as many values as `out`.
    #[inline(always)]
    pub fn decode(self, row: &[u8], out: &mut [f32]) {
        assert_eq!(row.len(), self.row_bytes(out.len()), "not a row of this width");
        match self {
            Self::Q8 => {
                let scale = q8_scale(row);
                for (value, &code) in out.iter_mut().zip(row) {
                    *value = f32::from(code as i8) * scale;
                }
            }
            Self::Fp8 => {
                let (codes, scales) = row.split_at(out.len());
                let groups = out.as_chunks_mut::<FP8_GROUP>().0.iter_mut();
                for ((values, codes), &scale) in groups.zip(codes.as_chunks().0).zip(scales) {
                    let codes: &[u8; FP8_GROUP] = codes;
                    // The smallest scale is the only subnormal one.
                    let scale = f32::from_bits((u32::from(scale) << 23).max(1 << 22));
                    for (value, &code) in values.iter_mut().zip(codes) {
                        *value = widen_fp8(code) * scale;
                    }
                }
            }
            Self::Bf16 => {
                for (value, &bytes) in out.iter_mut().zip(row.as_chunks().0) {
                    *value = widen_bf16(bytes);
                }
            }
            Self::F32 => {
                for (value, &bytes) in out.iter_mut().zip(row.as_chunks().0) {
                    *value = f32::from_le_bytes(bytes);
                }
            }
        }
    }

    /// Whether the bytes of one row are sure to decode to finite values.
    pub fn is_finite(self, row: &[u8]) -> bool {
        // A maximum over all values compiles to vector code, which an early exit would not.
        match self {
            Self::Q8 => (q8_scale(row) * 128.0).is_finite(),
            Self::Fp8 => {
                let (codes, scales) = row.split_at(row.len() - row.len() / (FP8_GROUP + 1));
                codes.iter().fold(0, |top, code| top.max(code & 0x7F)) < 0x7F
                    && scales.iter().all(|&scale| scale <= MAX_FP8_SCALE)
            }
            Self::Bf16 => {
                let sizes = row.as_chunks().0.iter().map(|&pair| u16::from_le_bytes(pair) & 0x7FFF);
                sizes.fold(0, u16::max) < 0x7F80
            }
            Self::F32 => row.as_chunks().0.iter().all(|&four| f32::from_le_bytes(four).is_finite()),
        }
    }

    /// Fills consecutive rows of `width` values with random ones near unit size.
    pub(crate) fn fill_random(self, random: &mut Random, rows: &mut [u8], width: usize) {
        // In the floats, these bits fix the exponent, apart from its lowest bit or two.
        let (kept, set): (u64, u64) = match self {
            Self::Q8 => (u64::MAX, 0),
            Self::Fp8 => (0x9F9F_9F9F_9F9F_9F9F, 0x2020_2020_2020_2020),
            Self::Bf16 => (0x80FF_80FF_80FF_80FF, 0x3F00_3F00_3F00_3F00),
            Self::F32 => (0x80FF_FFFF_80FF_FFFF, 0x3F00_0000_3F00_0000),
        };
        let mut word = || (random.bits() & kept | set).to_le_bytes();
        let (words, rest) = rows.as_chunks_mut();
        words.fill_with(&mut word);
        rest.copy_from_slice(&word()[..rest.len()]);
        for row in rows.chunks_exact_mut(self.row_bytes(width)) {
            match self {
                // The scale is about 1/74, as uniform bytes have a deviation of 74.
                Self::Q8 => row[width..].copy_from_slice(&0x3C5E_u16.to_le_bytes()),
                Self::Fp8 => row[width..].fill(127),
                Self::Bf16 | Self::F32 => {}
            }
        }
    }
}

#[inline(always)]
fn q8_scale(row: &[u8]) -> f32 {
    widen_bf16(*row.last_chunk().expect("a row ends with its scale"))
}

#[inline(always)]
fn widen_bf16(bytes: [u8; 2]) -> f32 {
    f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16)
}

/// The value of an E4M3 byte that is not NaN.
#[inline(always)]
fn widen_fp8(code: u8) -> f32 {
    let (sign, size) = (u32::from(code & 0x80) << 24, i32::from(code & 0x7F));
    let subnormal = (size as f32 * (1.0 / 512.0)).to_bits();
    let normal = (size as u32 + ((127 - 7) << 3)) << 20;
    f32::from_bits(sign | if size < 8 { subnormal } else { normal })
}
