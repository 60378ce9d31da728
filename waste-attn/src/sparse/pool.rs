//! Pools the tokens of a block into one row, with a softmax for each channel.

use waste_kernels::{Backend, math::exp};

/// How many channels are pooled at a time.
const CHANNELS: usize = 128;

/// What one token contributes to a block. Each slice has at least the width of the result.
#[derive(Clone, Copy)]
pub(crate) struct PoolTerm<'a> {
    pub values: &'a [f32],
    /// The logit of each channel, with any bias for the token's place in the block added.
    pub gates: &'a [f32],
}

/// `out = Σ_i softmax_i(gates_i) ⊙ values_i`, over the terms `0..count`.
pub(crate) fn softmax_pool<'a>(
    backend: Backend,
    count: usize,
    term: impl Fn(usize) -> PoolTerm<'a>,
    out: &mut [f32],
) {
    backend.vectorize(
        #[inline(always)]
        || {
            for (out, first) in out.chunks_mut(CHANNELS).zip((0..).step_by(CHANNELS)) {
                let (mut tops, mut sums, len) = ([f32::MIN; CHANNELS], [0.0; CHANNELS], out.len());
                let (tops, sums) = (&mut tops[..len], &mut sums[..len]);
                for i in 0..count {
                    for (top, &gate) in tops.iter_mut().zip(&term(i).gates[first..][..len]) {
                        *top = if gate > *top { gate } else { *top };
                    }
                }
                out.fill(0.0);
                for i in 0..count {
                    let PoolTerm { values, gates } = term(i);
                    let (values, gates) = (&values[first..][..len], &gates[first..][..len]);
                    for channel in 0..len {
                        let weight = exp(gates[channel] - tops[channel]);
                        sums[channel] += weight;
                        out[channel] += weight * values[channel];
                    }
                }
                for (out, sum) in out.iter_mut().zip(sums) {
                    *out /= *sum;
                }
            }
        },
    );
}
