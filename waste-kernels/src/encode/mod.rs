//! Encoders, which turn floats into stored weights. [`Trellis`] encodes the trellis format. [`Rvq`]
//! encodes experts by residual vector quantization, with codebooks from [`Fit`]. [`quantize_row`] encodes the trunk's group formats.
//!
//! Every instruction set gives the same bytes, so a conversion can resume on another machine. The
//! search runs on integers, and the rest on floats in a fixed order with no fused operations.
//! Nothing here starts a thread: callers split the work.

mod fit;
mod groups;
mod isa;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod positions;
mod rows;
mod search;
mod shortlist;
mod trellis;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use fit::Fit;
pub use groups::{GROUP, Levels, quantize_row};
pub use isa::Isa;
pub use positions::Positions;
pub use rows::{BLOCK_ROWS, row_scale};
pub use search::{Beam, Rvq};
pub use trellis::{Trellis, TrellisColumns};

pub use crate::formats::trellis::BAND_ROWS;

/// Eight consecutive weights of a row.
pub type Vector = [f32; 8];

/// The index of the codebook entry that is chosen at each stage. The bytes past the last stage are
/// 0.
pub type Code = [u8; 8];

/// Rounds to the nearest integer, ties to even, for magnitudes under 2²². Unlike `round`, it
/// compiles to vector code on every target.
#[inline(always)]
fn round(x: f32) -> f32 {
    const SHIFT: f32 = (3 << 22) as f32;
    (x + SHIFT) - SHIFT
}

/// `round(x)` as an integer, without the saturation that keeps `as` from vectorizing.
#[inline(always)]
fn round_to_int(x: f32) -> i32 {
    const SHIFT: f32 = (3 << 22) as f32;
    (x + SHIFT).to_bits().wrapping_sub(SHIFT.to_bits()) as i32
}
