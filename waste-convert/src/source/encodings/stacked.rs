//! Experts that are stacked in one tensor, perhaps with their gate and up matrices fused.
//!
//! Such a tensor can take gigabytes, so it is read one matrix at a time. A tensor with a single
//! matrix is a stack of one.

use std::ops::Range;

use waste_format::model::{ExpertSource, Moe};

/// Which weights of the tensor `source.name` are the matrix that `source` stands for.
pub(in crate::source) fn matrix_weights(moe: &Moe, source: &ExpertSource) -> Range<usize> {
    let cols = source.shape[source.shape.len() - 1];
    let first = source.first_row * cols;
    first..first + moe.width * moe.inner
}
