//! Rotary position embeddings (RoPE). Only the plain kind, over whole heads, is implemented.

/// Rotates queries and keys by angles that grow with their position.
///
/// Channel `i` of a head is paired with channel `i + head_dim / 2`, as in GPT-NeoX.
#[derive(Clone, Debug)]
pub(crate) struct Rope {
    head_dim: usize,
    /// The angle per position of each pair of channels.
    frequencies: Vec<f32>,
}

impl Rope {
    /// `theta` is the base of the frequencies.
    pub fn new(head_dim: usize, theta: f32) -> Self {
        assert!(head_dim.is_multiple_of(2));
        let frequency = |i| theta.powf(2.0 * i as f32 / head_dim as f32).recip();
        Self { head_dim, frequencies: (0..head_dim / 2).map(frequency).collect() }
    }

    /// Rotates every head of one token's queries and keys, in place.
    pub fn rotate(&self, position: usize, q: &mut [f32], k: &mut [f32]) {
        const RUN: usize = 32;
        let half = self.head_dim / 2;
        for first in (0..half).step_by(RUN) {
            let (mut sines, mut cosines) = ([0.0; RUN], [0.0; RUN]);
            for i in first..half.min(first + RUN) {
                // The models are trained with this angle rounded to f32.
                let angle = position as f32 * self.frequencies[i];
                (sines[i - first], cosines[i - first]) = angle.sin_cos();
            }
            for head in q.chunks_mut(self.head_dim).chain(k.chunks_mut(self.head_dim)) {
                let (low, high) = head.split_at_mut(half);
                let pairs = low[first..].iter_mut().zip(&mut high[first..]);
                for ((a, b), (sin, cos)) in pairs.zip(sines.iter().zip(&cosines)) {
                    (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                }
            }
        }
    }
}
