//! The arithmetic of hyper-connections. A token's `n` streams lie one after another in one slice.

use crate::backends::isa::Simd;
use crate::backends::{Backend, dispatch};
use crate::math::exp;

/// The most streams that [`Backend::mix_streams`] and [`Backend::sinkhorn`] take.
const MAX_STREAMS: usize = 16;
/// The number of streams in every released model. Loops that know it keep their values in registers.
const USUAL: usize = 4;

impl Backend {
    /// Makes a nearly doubly stochastic matrix of the logits of a square one, of at most 16 rows.
    ///
    /// It takes the softmax of each row and adds `epsilon`. It then divides each column by its sum
    /// plus `epsilon`, and does the same `iterations − 1` times to the rows and the columns in turn.
    pub fn sinkhorn(self, matrix: &mut [f32], iterations: usize, epsilon: f32) {
        let n = matrix.len().isqrt();
        assert!(n * n == matrix.len() && (1..=MAX_STREAMS).contains(&n));
        dispatch!(self, |_isa| match <&mut [f32; USUAL * USUAL]>::try_from(&mut *matrix) {
            Ok(matrix) => {
                let mut registers = *matrix;
                sinkhorn(&mut registers, USUAL, iterations, epsilon);
                *matrix = registers;
            }
            Err(_) => sinkhorn(matrix, n, iterations, epsilon),
        });
    }

    /// `Xⱼ ← Σᵢ matrix[i, j] · Xᵢ`, for at most 16 streams and a square `matrix` by rows.
    pub fn mix_streams(self, streams: &mut [f32], matrix: &[f32]) {
        let n = matrix.len().isqrt();
        assert!(n * n == matrix.len() && n <= MAX_STREAMS && streams.len().is_multiple_of(n));
        dispatch!(self, |isa| match n {
            USUAL => mix::<_, USUAL>(isa, streams, matrix, USUAL),
            _ => mix::<_, MAX_STREAMS>(isa, streams, matrix, n),
        });
    }

    /// `out = Σᵢ weightsᵢ · Xᵢ`
    pub fn sum_streams(self, streams: &[f32], weights: &[f32], out: &mut [f32]) {
        assert_eq!(streams.len(), weights.len() * out.len());
        out.fill(0.0);
        for (stream, &weight) in streams.chunks_exact(out.len()).zip(weights) {
            self.add_scaled(out, weight, stream);
        }
    }

    /// `out = meanᵢ(gatesᵢ ⊙ Xᵢ)`
    pub fn gated_mean(self, streams: &[f32], gates: &[f32], out: &mut [f32]) {
        assert!(streams.len() == gates.len() && streams.len().is_multiple_of(out.len()));
        let (width, share) = (out.len(), out.len() as f32 / streams.len() as f32);
        out.fill(0.0);
        dispatch!(self, |_isa| {
            for (stream, gates) in streams.chunks_exact(width).zip(gates.chunks_exact(width)) {
                for ((out, x), gate) in out.iter_mut().zip(stream).zip(gates) {
                    *out += share * gate * x;
                }
            }
        });
    }
}

#[inline(always)]
fn sinkhorn(matrix: &mut [f32], n: usize, iterations: usize, epsilon: f32) {
    for i in 0..n {
        let mut top = matrix[i * n];
        for j in 1..n {
            top = top.max(matrix[i * n + j]);
        }
        for j in 0..n {
            matrix[i * n + j] -= top;
        }
    }
    for value in matrix.iter_mut() {
        *value = exp(*value);
    }
    normalize(matrix, n, [n, 1], 0.0);
    for value in matrix.iter_mut() {
        *value += epsilon;
    }
    normalize(matrix, n, [1, n], epsilon);
    for _ in 1..iterations {
        normalize(matrix, n, [n, 1], epsilon);
        normalize(matrix, n, [1, n], epsilon);
    }
}

/// Divides each line of `matrix` by its sum plus `epsilon`. The steps lead to the next line and along
/// a line, and so say whether the lines are rows or columns.
#[inline(always)]
fn normalize(matrix: &mut [f32], n: usize, [across, along]: [usize; 2], epsilon: f32) {
    for line in 0..n {
        let mut sum = matrix[line * across];
        for k in 1..n {
            sum += matrix[line * across + k * along];
        }
        let factor = 1.0 / (sum + epsilon);
        for k in 0..n {
            matrix[line * across + k * along] *= factor;
        }
    }
}

/// Mixes `n` streams, which is at most `N`, 16 channels at a time.
#[inline(always)]
fn mix<S: Simd, const N: usize>(s: S, streams: &mut [f32], matrix: &[f32], n: usize) {
    let width = streams.len() / n;
    let whole = width - width % 16;
    let mut old = [s.splat(0.0); N];
    for first in (0..whole).step_by(16) {
        for i in 0..n {
            old[i] = s.load(streams[i * width + first..].first_chunk().expect("a whole run"));
        }
        for j in 0..n {
            let mut sum = s.mul(s.splat(matrix[j]), old[0]);
            for i in 1..n {
                sum = s.mul_add(s.splat(matrix[i * n + j]), old[i], sum);
            }
            streams[j * width + first..][..16].copy_from_slice(&s.store(sum));
        }
    }
    for channel in whole..width {
        let mut new = [0.0; N];
        for i in 0..n {
            for j in 0..n {
                new[j] += matrix[i * n + j] * streams[i * width + channel];
            }
        }
        for j in 0..n {
            streams[j * width + channel] = new[j];
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Numbers between −`bound` and `bound` that follow no simple pattern.
    fn numbers(count: usize, bound: f32) -> Vec<f32> {
        (0..count).map(|i| bound * ((i * i + count) as f32).sin()).collect()
    }

    fn assert_close(got: &[f32], want: impl IntoIterator<Item = f64>) {
        let want = Vec::from_iter(want);
        assert_eq!(got.len(), want.len());
        for (&got, want) in got.iter().zip(want) {
            assert!((f64::from(got) - want).abs() < 1e-5, "{got}, not {want}");
        }
    }

    #[test]
    fn sinkhorn_follows_its_definition() {
        // An epsilon this large shows wherever it is left out.
        for (n, iterations, epsilon) in [(4, 20, 1e-6), (4, 1, 0.1), (3, 2, 0.1), (16, 5, 0.01)] {
            // The offset would overflow a softmax that kept the largest logit.
            let logits = Vec::from_iter(numbers(n * n, 4.0).iter().map(|logit| logit + 100.0));
            let mut want = Vec::from_iter(logits.iter().map(|&logit| f64::from(logit).exp()));
            let divide = |m: &[f64], line: &dyn Fn(usize) -> usize, epsilon: f64| {
                let sum = |at| (0..n * n).filter(|&k| line(k) == line(at)).map(|k| m[k]).sum();
                Vec::from_iter((0..n * n).map(|at| m[at] / [sum(at), epsilon].iter().sum::<f64>()))
            };
            want = divide(&want, &|at| at / n, 0.0).iter().map(|c| c + epsilon).collect();
            want = divide(&want, &|at| at % n, epsilon);
            for _ in 1..iterations {
                want = divide(&divide(&want, &|at| at / n, epsilon), &|at| at % n, epsilon);
            }
            for backend in Backend::available() {
                let mut got = logits.clone();
                backend.sinkhorn(&mut got, iterations, epsilon as f32);
                assert_close(&got, want.clone());
            }
        }
    }

    #[test]
    fn streams_are_mixed_summed_and_gated_at_any_width() {
        for (n, width) in [(4, 64), (4, 37), (2, 5), (3, 48), (16, 17)] {
            let (streams, matrix) = (numbers(n * width, 2.0), numbers(n * n, 1.0));
            let gates = numbers(n * width, 1.0).into_iter().rev().collect::<Vec<_>>();
            let sum = |channel: usize, weight: &dyn Fn(usize) -> f32| -> f64 {
                (0..n).map(|i| f64::from(weight(i)) * f64::from(streams[i * width + channel])).sum()
            };
            for backend in Backend::available() {
                let (mut mixed, mut out) = (streams.clone(), vec![f32::NAN; width]);
                backend.mix_streams(&mut mixed, &matrix);
                let want = |at: usize| sum(at % width, &|i| matrix[i * n + at / width]);
                assert_close(&mixed, (0..n * width).map(want));
                backend.sum_streams(&streams, &matrix[..n], &mut out);
                assert_close(&out, (0..width).map(|c| sum(c, &|i| matrix[i])));
                backend.gated_mean(&streams, &gates, &mut out);
                assert_close(
                    &out,
                    (0..width).map(|c| sum(c, &|i| gates[i * width + c]) / n as f64),
                );
            }
        }
    }
}
