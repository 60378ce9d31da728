//! Softmax attention over spans of keys, merged by an online softmax as in FlashAttention.
//!
//! A query's result over one span is a *partial*: the values weighted by `exp(score − top)`, the
//! top score, and the sum of the weights. Spans start at fixed positions and their partials merge
//! in order, so memory does not grow with the context, threads can share a long one, and no bit
//! depends on where a batch starts.

use waste_kernels::{Backend, math::exp};

/// How many keys a span has.
pub(crate) const SPAN: usize = 512;

/// The floats of a partial with values of `width`. Its last cache line holds the top and the sum.
pub(crate) fn partial_floats(width: usize) -> usize {
    width.next_multiple_of(16) + 16
}

/// Starts a partial with no values added.
pub(crate) fn start(partial: &mut [f32], top: f32, sum: f32) {
    partial.fill(0.0);
    *partial.last_chunk_mut().expect("a partial") = [top, sum];
}

/// Adds the partial of the next span to that of all earlier ones.
pub(crate) fn merge(backend: Backend, total: &mut [f32], next: &[f32]) {
    // The earlier spans may all lie before the query's window.
    if total.last() == Some(&0.0) {
        return total.copy_from_slice(next);
    }
    let (values, [top, sum]) = total.split_last_chunk_mut().expect("a partial");
    let (next, &[next_top, next_sum]) = next.split_last_chunk().expect("a partial");
    if next_sum == 0.0 {
        return;
    }
    let new_top = top.max(next_top);
    let (old_share, next_share) = (exp(*top - new_top), exp(next_top - new_top));
    backend.scale(values, old_share);
    backend.add_scaled(values, next_share, next);
    (*top, *sum) = (new_top, *sum * old_share + next_sum * next_share);
}

/// Adds an attention sink, which is one more score with a value of zero.
pub(crate) fn add_sink(backend: Backend, total: &mut [f32], sink: f32) {
    let (values, [top, sum]) = total.split_last_chunk_mut().expect("a partial");
    let new_top = top.max(sink);
    let old_share = exp(*top - new_top);
    backend.scale(values, old_share);
    (*top, *sum) = (new_top, *sum * old_share + exp(sink - new_top));
}

/// Turns the partial of all spans into the weighted mean of the values.
pub(crate) fn finish(backend: Backend, total: &mut [f32], width: usize) -> &[f32] {
    let sum = total[total.len() - 1];
    backend.scale(&mut total[..width], sum.recip());
    &total[..width]
}
