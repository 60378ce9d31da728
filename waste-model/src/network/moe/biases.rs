//! The biases of routed experts. They stay in the trunk as they are stored, and a thread widens an
//! expert's row when it runs that expert.

use waste_format::model as spec;
use waste_kernels::{Backend, GridMut, Matrix};

use crate::compute::Context;
use crate::weights::trunk::{TrunkLoader, Weight};

/// The biases of one layer's experts, by their place in the trunk.
pub(super) struct Biases {
    gate_up: Weight,
    down: Weight,
}

/// The biases of one layer's experts, with a row for each.
#[derive(Clone, Copy)]
pub(super) struct BiasTables<'a> {
    backend: Backend,
    gate_up: Matrix<'a>,
    down: Matrix<'a>,
}

impl Biases {
    /// The floats in which a thread holds one token's biased up projection and one expert's biases.
    pub fn worker_floats(moe: &spec::Moe) -> usize {
        moe.biases.as_ref().map_or(0, |_| (3 * moe.inner).max(moe.width))
    }

    pub fn bind(biases: &spec::ExpertBiases, loader: &mut TrunkLoader) -> Self {
        Self { gate_up: loader.matrix(&biases.gate_up), down: loader.matrix(&biases.down) }
    }

    pub fn tables<'a>(&self, cx: &Context<'a>) -> BiasTables<'a> {
        let [gate_up, down] = [&self.gate_up, &self.down].map(|weight| cx.trunk.matrix(weight));
        BiasTables { backend: cx.engine.backend(), gate_up, down }
    }
}

/// The biases of one expert's gate and up projection.
pub(super) struct GateUpBias<'a> {
    backend: Backend,
    pairs: &'a [[f32; 2]],
    up: &'a mut [f32],
}

impl BiasTables<'_> {
    /// Widens the biases of an expert's gate and up projection into `scratch`.
    pub fn gate_up<'s>(&self, expert: usize, scratch: &'s mut [f32]) -> GateUpBias<'s> {
        let (row, rest) = scratch.split_at_mut(self.gate_up.cols());
        self.backend.decode_row(&self.gate_up, expert, row);
        let pairs = row.as_chunks().0;
        GateUpBias { backend: self.backend, pairs, up: &mut rest[..pairs.len()] }
    }

    /// Adds an expert's down bias to each row of `out`, which holds its outputs from `first` on.
    pub fn add_down(&self, expert: usize, first: usize, mut out: GridMut, scratch: &mut [f32]) {
        let row = &mut scratch[..self.down.cols()];
        self.backend.decode_row(&self.down, expert, row);
        let bias = &row[first..first + out.cols()];
        for token in 0..out.rows() {
            self.backend.add_scaled(out.row(token), 1.0, bias);
        }
    }

    /// The biases of an expert's gate, up projection and down projection.
    #[cfg(feature = "gpu")]
    pub fn of_expert(&self, expert: usize) -> [Vec<f32>; 3] {
        let [pairs, down] = [&self.gate_up, &self.down].map(|table| {
            let mut row = vec![0.0; table.cols()];
            self.backend.decode_row(table, expert, &mut row);
            row
        });
        let (gate, up) = pairs.as_chunks().0.iter().map(|&[gate, up]| (gate, up)).unzip();
        [gate, up, down]
    }

    /// The biases of the gate and the up projection of every expert, in pairs.
    pub fn all_gate_up(&self) -> Vec<[f32; 2]> {
        let inner = self.gate_up.cols() / 2;
        let mut pairs = vec![[0.0; 2]; self.gate_up.rows() * inner];
        for (expert, row) in pairs.chunks_mut(inner).enumerate() {
            self.backend.decode_row(&self.gate_up, expert, row.as_flattened_mut());
        }
        pairs
    }
}

impl GateUpBias<'_> {
    /// Adds the gate's bias to `gate`, and returns `up` with its own.
    pub fn add(&mut self, gate: &mut [f32], up: &[f32]) -> &[f32] {
        let (sums, terms) = (gate.iter_mut().zip(&mut *self.up), up.iter().zip(self.pairs));
        self.backend.vectorize(
            #[inline(always)]
            || {
                for ((gate, biased_up), (up, [gate_bias, up_bias])) in sums.zip(terms) {
                    *gate += gate_bias;
                    *biased_up = up + up_bias;
                }
            },
        );
        self.up
    }
}
