//! A convolution of each channel on its own, whose taps may lie anywhere in memory.

use crate::backends::{Backend, dispatch};
use crate::math::silu;

impl Backend {
    /// `y += silu(Σ weights ⊙ inputs)`, for each pair of weights and inputs in `taps`.
    ///
    /// `sums` is scratch memory. All slices are equally long.
    pub fn add_silu_convolution(
        self,
        y: &mut [f32],
        taps: &mut dyn Iterator<Item = (&[f32], &[f32])>,
        sums: &mut [f32],
    ) {
        assert_eq!(sums.len(), y.len());
        sums.fill(0.0);
        for (weights, inputs) in taps {
            assert!(weights.len() == y.len() && inputs.len() == y.len());
            dispatch!(self, |_isa| {
                for ((sum, weight), input) in sums.iter_mut().zip(weights).zip(inputs) {
                    *sum += weight * input;
                }
            });
        }
        dispatch!(self, |_isa| {
            for (y, &sum) in y.iter_mut().zip(&*sums) {
                *y += silu(sum);
            }
        });
    }
}
