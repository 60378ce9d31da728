//! What KDA and Gated DeltaNet both do to queries, keys and values before the delta rule.

use waste_kernels::Backend;
use waste_kernels::math::silu;

/// Added to the sum of squares when queries and keys are scaled to length one.
const LENGTH_EPSILON: f32 = 1e-6;

/// A short causal convolution of each channel on its own, followed by SiLU.
#[derive(Clone, Debug)]
pub(super) struct Convolution {
    channels: usize,
    /// `[taps, channels]`.
    weights: Vec<f32>,
}

impl Convolution {
    /// `weights` is `[channels, taps]`, and its last tap is the current token's.
    pub fn new(weights: &[f32], channels: usize, taps: usize) -> Self {
        assert!(taps > 0 && weights.len() == channels * taps);
        let transposed = (0..weights.len()).map(|i| weights[i % channels * taps + i / channels]);
        Self { channels, weights: transposed.collect() }
    }

    /// Convolves one token's `input`, which starts at the channel `first`, with the `window` of those
    /// channels' earlier inputs, oldest first. Then it moves the window on.
    ///
    /// Call it inside [`Backend::vectorize`].
    #[inline(always)]
    pub fn step(&self, first: usize, input: &[f32], window: &mut [f32], out: &mut [f32]) {
        let (width, current) = (out.len(), self.weights.len() - self.channels);
        for ((out, weight), input) in
            out.iter_mut().zip(&self.weights[current + first..][..width]).zip(input)
        {
            *out = weight * input;
        }
        for (tap, earlier) in window.chunks_exact(width).enumerate() {
            let weights = &self.weights[tap * self.channels + first..][..width];
            for ((out, weight), input) in out.iter_mut().zip(weights).zip(earlier) {
                *out += weight * input;
            }
        }
        for out in out {
            *out = silu(*out);
        }
        if let Some(newest) = window.len().checked_sub(width) {
            window.copy_within(width.., 0);
            window[newest..].copy_from_slice(input);
        }
    }
}

/// Scales a head's key to length one, and its query to length `1 / √width`.
pub(super) fn normalize(backend: Backend, q: &mut [f32], k: &mut [f32]) {
    backend.scale(q, ((backend.dot(q, q) + LENGTH_EPSILON) * q.len() as f32).sqrt().recip());
    backend.scale(k, (backend.dot(k, k) + LENGTH_EPSILON).sqrt().recip());
}
