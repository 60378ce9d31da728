//! Norms, activations and other operations on single vectors.

use crate::backends::isa::Simd;
use crate::backends::{Backend, dispatch};
use crate::math::{exp, sigmoid, silu, softplus, tanh};

/// How an MLP joins its gate `g` and its up projection `p`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    /// `silu(g) · p`
    Silu,
    /// `β₁·tanh(g/β₁) · σ(g) · β₂·tanh(p/β₂)`
    Situ {
        /// β₁, the bound of the gate.
        gate_bound: f32,
        /// β₂. Without it the last factor is `p`.
        up_bound: Option<f32>,
    },
    /// `ĝ · σ(α·ĝ) · (clamp(p, −λ, λ) + 1)`, where `ĝ = min(g, λ)`
    ClampedSwiglu {
        /// α, the gain inside the sigmoid.
        alpha: f32,
        /// λ, which is positive.
        limit: f32,
    },
    /// `silu(min(g, λ)) · clamp(p, −λ, λ)`
    ClampedSilu {
        /// λ, which is positive.
        limit: f32,
    },
}

impl Backend {
    /// `Σ a·b`
    pub fn dot(self, a: &[f32], b: &[f32]) -> f32 {
        assert_eq!(a.len(), b.len());
        dispatch!(self, |isa| dot(isa, a, b))
    }

    /// `y += factor · x`
    pub fn add_scaled(self, y: &mut [f32], factor: f32, x: &[f32]) {
        assert_eq!(x.len(), y.len());
        dispatch!(self, |_isa| {
            for (y, x) in y.iter_mut().zip(x) {
                *y += factor * x;
            }
        });
    }

    /// `x *= factor`
    pub fn scale(self, x: &mut [f32], factor: f32) {
        dispatch!(self, |_isa| {
            for x in x {
                *x *= factor;
            }
        });
    }

    /// `1 / sqrt(mean(x²) + ε)`
    pub fn inverse_rms(self, x: &[f32], epsilon: f32) -> f32 {
        1.0 / (self.dot(x, x) / x.len() as f32 + epsilon).sqrt()
    }

    /// `x = weight ⊙ x / sqrt(mean(x²) + ε)`
    pub fn rms_norm(self, x: &mut [f32], weight: &[f32], epsilon: f32) {
        assert_eq!(x.len(), weight.len());
        let factor = self.inverse_rms(x, epsilon);
        dispatch!(self, |_isa| {
            for (x, weight) in x.iter_mut().zip(weight) {
                *x = *x * factor * weight;
            }
        });
    }

    /// `x = σ(x)`
    pub fn sigmoid(self, x: &mut [f32]) {
        dispatch!(self, |_isa| {
            for x in x {
                *x = sigmoid(*x);
            }
        });
    }

    /// `x = silu(factor · x)`
    pub fn scaled_silu(self, x: &mut [f32], factor: f32) {
        dispatch!(self, |_isa| {
            for x in x {
                *x = silu(factor * *x);
            }
        });
    }

    /// `x = √ln(1 + eˣ)`
    pub fn sqrt_softplus(self, x: &mut [f32]) {
        dispatch!(self, |_isa| {
            for x in x {
                *x = softplus(*x).sqrt();
            }
        });
    }

    /// `x ⊙= σ(gate)`
    pub fn sigmoid_gate(self, x: &mut [f32], gate: &[f32]) {
        assert_eq!(x.len(), gate.len());
        dispatch!(self, |_isa| {
            for (x, &gate) in x.iter_mut().zip(gate) {
                *x *= sigmoid(gate);
            }
        });
    }

    /// Replaces each score by `exp(score − top)`, and returns the top score and the new sum.
    pub fn exponentials(self, x: &mut [f32]) -> (f32, f32) {
        // This maps floats to integers of the same order. The compiler can vectorise a maximum of
        // integers, but not one of floats.
        let ordered = |bits: i32| bits ^ (bits >> 31 & i32::MAX);
        dispatch!(self, |isa| {
            let mut top = i32::MIN;
            for x in x.iter() {
                top = top.max(ordered(x.to_bits() as i32));
            }
            let top = f32::from_bits(ordered(top) as u32);
            let ((runs, rest), mut last) = (x.as_chunks_mut::<16>(), [f32::NEG_INFINITY; 16]);
            last[..rest.len()].copy_from_slice(rest);
            let mut sums = isa.splat(0.0);
            for run in runs.iter_mut().chain([&mut last]) {
                for x in run.iter_mut() {
                    *x = exp(*x - top);
                }
                sums = isa.mul_add(isa.load(run), isa.splat(1.0), sums);
            }
            rest.copy_from_slice(&last[..rest.len()]);
            (top, if x.is_empty() { 0.0 } else { isa.sum(sums) })
        })
    }

    /// Turns scores into probabilities.
    pub fn softmax(self, x: &mut [f32]) {
        let (_, sum) = self.exponentials(x);
        self.scale(x, sum.recip());
    }

    /// `gate = activation(gate, up)`
    pub fn activate(self, activation: Activation, gate: &mut [f32], up: &[f32]) {
        assert_eq!(gate.len(), up.len());
        dispatch!(self, |_isa| match activation {
            Activation::Silu => {
                for (g, p) in gate.iter_mut().zip(up) {
                    *g = silu(*g) * p;
                }
            }
            Activation::Situ { gate_bound, up_bound: None } => {
                for (g, p) in gate.iter_mut().zip(up) {
                    *g = bounded(*g, gate_bound) * sigmoid(*g) * p;
                }
            }
            Activation::Situ { gate_bound, up_bound: Some(up_bound) } => {
                for (g, &p) in gate.iter_mut().zip(up) {
                    *g = bounded(*g, gate_bound) * sigmoid(*g) * bounded(p, up_bound);
                }
            }
            Activation::ClampedSwiglu { alpha, limit } => {
                for (g, &p) in gate.iter_mut().zip(up) {
                    let gate = at_most(*g, limit);
                    *g = gate * sigmoid(alpha * gate) * (clamped(p, limit) + 1.0);
                }
            }
            Activation::ClampedSilu { limit } => {
                for (g, &p) in gate.iter_mut().zip(up) {
                    *g = silu(at_most(*g, limit)) * clamped(p, limit);
                }
            }
        });
    }
}

/// Unlike `f32::min`, this lets NaN through, so that it shows in the layer's output.
#[inline(always)]
fn at_most(x: f32, limit: f32) -> f32 {
    if x > limit { limit } else { x }
}

#[inline(always)]
fn clamped(x: f32, limit: f32) -> f32 {
    -at_most(-at_most(x, limit), limit)
}

#[inline(always)]
fn bounded(x: f32, bound: f32) -> f32 {
    bound * tanh(x * bound.recip())
}

#[inline(always)]
fn dot<S: Simd>(s: S, a: &[f32], b: &[f32]) -> f32 {
    let ((a_runs, a_rest), (b_runs, b_rest)) = (a.as_chunks::<64>(), b.as_chunks::<64>());
    let mut sums = [s.splat(0.0); 4];
    for (a, b) in a_runs.iter().zip(b_runs) {
        let (a, b) = (a.as_chunks().0, b.as_chunks().0);
        for i in 0..4 {
            sums[i] = s.mul_add(s.load(&a[i]), s.load(&b[i]), sums[i]);
        }
    }
    let mut total = sums[0];
    for i in 1..4 {
        total = s.mul_add(sums[i], s.splat(1.0), total);
    }
    let mut total = s.sum(total);
    for (a, b) in a_rest.iter().zip(b_rest) {
        total += a * b;
    }
    total
}
