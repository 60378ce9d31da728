//! Storing weights and scales as plain floats.

use half::{bf16, f16};
use waste_format::ExpertFormat;

use crate::Result;
use crate::source::Weights;

/// What to do with a weight that lies between two bfloat16 values.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rounding {
    Nearest,
    Refuse,
}

/// Fills `output` with the weights from number `first` on, as f32.
pub(super) fn store_f32(weights: &Weights, first: usize, output: &mut [u8]) -> Result<()> {
    let decoded = weights.decode(first, output.len() / 4)?;
    for (slot, weight) in output.as_chunks_mut().0.iter_mut().zip(decoded) {
        *slot = weight.to_le_bytes();
    }
    Ok(())
}

/// Fills `output` with the weights from number `first` on, as bfloat16.
pub(super) fn store_bf16(
    weights: &Weights,
    first: usize,
    rounding: Rounding,
    output: &mut [u8],
) -> Result<()> {
    // Decoding also checks that the weights are finite, so even a copy needs it.
    let decoded = weights.decode(first, output.len() / 2)?;
    if weights.span.same_bytes_as() == Some(ExpertFormat::Bf16) {
        output.copy_from_slice(&weights.values[2 * first..][..output.len()]);
        return Ok(());
    }
    for (pair, weight) in output.as_chunks_mut().0.iter_mut().zip(decoded) {
        let rounded = bf16::from_f32(weight);
        if !rounded.is_finite() || (rounding == Rounding::Refuse && rounded.to_f32() != weight) {
            return Err(weights.error("holds a weight that bfloat16 cannot keep"));
        }
        *pair = rounded.to_le_bytes();
    }
    Ok(())
}

/// Fails if any of the f16 `scales` that a quantizer chose for `weights` has overflowed.
pub(super) fn check_scales(weights: &Weights, scales: &[u8]) -> Result<()> {
    if scales.as_chunks().0.iter().all(|&pair| f16::from_le_bytes(pair).is_finite()) {
        Ok(())
    } else {
        Err(weights.error("holds a weight that is too large to quantize"))
    }
}
