//! How much of a token's value each stream takes.

use waste_format::Tensor;
use waste_kernels::Backend;
use waste_kernels::math::sigmoid;

use crate::Result;
use crate::weights::trunk::TrunkLoader;

/// The least size of a score under the square root.
const LEAST_SCORE: f32 = 1e-6;

/// `σ(sign(s) · √|s|)`, where `s` compares a normalised stream with its normalised key.
pub(super) struct Gate {
    /// For each stream, the product of the weights of both norms.
    weights: Vec<f32>,
    epsilon: f32,
}

impl Gate {
    /// `offset` is added to the weights of both `norms`.
    pub fn bind(norms: [&Tensor; 2], offset: f32, loader: &TrunkLoader) -> Result<Self> {
        let (query, key) = (loader.vector(norms[0])?, loader.vector(norms[1])?);
        let weights = query.iter().zip(key).map(|(query, key)| (query + offset) * (key + offset));
        Ok(Self { weights: weights.collect(), epsilon: loader.model().eps })
    }

    /// The gate of the stream `x`, which has this `number`. It uses `key` up.
    pub fn of(&self, backend: Backend, number: usize, x: &[f32], key: &mut [f32]) -> f32 {
        backend.rms_norm(key, &self.weights[number * x.len()..][..x.len()], self.epsilon);
        let score =
            backend.dot(x, key) * backend.inverse_rms(x, self.epsilon) / (x.len() as f32).sqrt();
        // Unlike `max`, `clamp` lets NaN through, so that it shows in the layer's output.
        sigmoid(score.abs().clamp(LEAST_SCORE, f32::INFINITY).sqrt().copysign(score))
    }
}
