//! Encoding each expert for the tokens that are routed to it.

use ndarray::{Array2, ArrayView2, Axis};
use rayon::prelude::*;
use waste_format::{Model, Part, VECTOR};
use waste_kernels::encode::{BLOCK_ROWS, Beam, Rvq};
use waste_kernels::{Activation, Backend};
use waste_model::probe::{self, Routed};

use super::algebra::{add_moments, add_product, median, quieten};
use super::feedback::{DAMPING, Feedback};
use crate::Result;
use crate::checkpoint::Weights;
use crate::experts::{Expert, Section};
use crate::importance::of_neurons;

/// An expert is fitted to this many of its tokens at most, those that give it the most weight.
const MAX_TOKENS: usize = 3072;
/// The rows that one task rounds.
const TASK_ROWS: usize = 4 * BLOCK_ROWS;
/// [`DAMPING`] for neurons. One that is silent on this text may be busy on another kind.
const NEURON_DAMPING: f32 = 0.5;
/// The tokens that it takes to know a neuron's energy as well as the median tells it.
const ENERGY_TOKENS: f32 = 32.0;

/// What the experts of one layer are given.
pub(crate) struct Traffic {
    inputs: Array2<f32>,
    /// For each expert, its tokens and their routing weights.
    tokens: Vec<Vec<(usize, f32)>>,
    /// The mean of `x·xᵀ` over all tokens, which stands in where an expert has few.
    moments: Array2<f32>,
    activation: Activation,
}

impl Traffic {
    pub(super) fn new(model: &Model, Routed { inputs, experts, weights }: Routed) -> Self {
        let moe = model.moe();
        let inputs = Array2::from_shape_vec((inputs.len() / moe.width, moe.width), inputs);
        let inputs = inputs.expect("a row for each token");
        let mut tokens = vec![Vec::new(); moe.experts];
        for (choice, (expert, weight)) in experts.into_iter().zip(weights).enumerate() {
            tokens[expert as usize].push((choice / moe.top_k, weight));
        }
        for tokens in &mut tokens {
            tokens.sort_by(|a, b| b.1.total_cmp(&a.1));
            tokens.truncate(MAX_TOKENS);
        }
        let mut moments = Array2::zeros((moe.width, moe.width));
        add_moments(&mut moments, inputs.view());
        moments /= inputs.nrows() as f32;
        Self { inputs, tokens, moments, activation: probe::activation(model) }
    }

    /// Fills the gate, up and down sections of the record of expert `number`.
    pub fn encode(
        &self,
        number: usize,
        expert: &Expert,
        quantizers: &[Rvq],
        (beam, index_bits): (Beam, usize),
        [gate, up, down]: [Section; 3],
    ) -> Result<()> {
        let width = self.inputs.ncols();
        let inner = expert[0].span.elements / width;
        let (tokens, weights): (Vec<_>, Vec<_>) = self.tokens[number].iter().copied().unzip();
        let x = self.inputs.select(Axis(0), &tokens);
        let encode = |section: Section, feedback: &Feedback<VECTOR>| {
            let part = section.part as usize;
            let cols = if section.part == Part::Down { inner } else { width };
            round(&expert[part], cols, feedback, &quantizers[part], (beam, index_bits), section)
        };
        let first_half = || {
            let feedback = self.for_inputs(x.clone(), &weights);
            let (gate, up) = rayon::join(|| encode(gate, &feedback), || encode(up, &feedback));
            gate.and(up)
        };
        let second_half = || {
            let importance = of_neurons(&expert[0], &expert[1], width)?;
            let neurons = self.neurons(x.view(), expert, inner)?;
            encode(down, &for_neurons(neurons, &weights, &importance))
        };
        let (first, second) = rayon::join(first_half, second_half);
        first.and(second)
    }

    fn for_inputs(&self, x: Array2<f32>, weights: &[f32]) -> Feedback<VECTOR> {
        let cols = x.ncols();
        let (own, tokens) = mean_moments(x, weights);
        let trust = trust(tokens, cols);
        let damping = DAMPING * median(self.moments.diag().iter().copied());
        Feedback::new(cols, |i, j| {
            let blend = trust * own[[i, j]] + (1.0 - trust) * self.moments[[i, j]];
            if i == j { blend + damping } else { blend }
        })
    }

    /// The activations that the down matrix multiplies.
    fn neurons(&self, x: ArrayView2<f32>, expert: &Expert, inner: usize) -> Result<Array2<f32>> {
        let project = |part: Part| -> Result<_> {
            let weights = expert[part as usize].decode(0, inner * x.ncols())?;
            let weights = ArrayView2::from_shape((inner, x.ncols()), &weights).expect("whole");
            let mut out = Array2::zeros((x.nrows(), inner));
            add_product(out.view_mut(), 1.0, x, weights.t());
            Ok(out)
        };
        let (mut gate, up) = (project(Part::Gate)?, project(Part::Up)?);
        let (gates, ups) = gate.as_slice_mut().zip(up.as_slice()).expect("both are new");
        Backend::best().activate(self.activation, gates, ups);
        Ok(gate)
    }
}

/// `importance` is what the weights alone suggest, and stands in where tokens are few.
fn for_neurons(mut neurons: Array2<f32>, weights: &[f32], importance: &[f32]) -> Feedback<VECTOR> {
    let cols = neurons.ncols();
    quieten(&mut neurons, weights.iter().copied());
    let (own, tokens) = mean_moments(neurons, weights);
    let typical = Some(median(own.diag().iter().copied())).filter(|m| m.is_normal()).unwrap_or(1.0);
    let trust = trust(tokens, cols);
    let doubt = NEURON_DAMPING + ENERGY_TOKENS / (tokens + ENERGY_TOKENS);
    Feedback::new(cols, |i, j| match i == j {
        true => own[[i, i]] + doubt * typical * importance[i],
        false => trust * own[[i, j]],
    })
}

/// How far the moments of `cols` columns are believed when they come from this many tokens.
fn trust(tokens: f32, cols: usize) -> f32 {
    tokens / (tokens + 0.5 * cols as f32)
}

/// The mean of `x·xᵀ` by squared weight, and how many tokens of equal weight that is worth.
fn mean_moments(mut x: Array2<f32>, weights: &[f32]) -> (Array2<f32>, f32) {
    let mut moments = Array2::zeros((x.ncols(), x.ncols()));
    let total: f32 = weights.iter().map(|w| w * w).sum();
    if !total.is_normal() {
        return (moments, 0.0);
    }
    for (mut row, weight) in x.rows_mut().into_iter().zip(weights) {
        row *= weight / total.sqrt();
    }
    add_moments(&mut moments, x.view());
    (moments, weights.iter().map(|w| (w * w / total).powi(2)).sum::<f32>().recip())
}

fn round(
    weights: &Weights,
    cols: usize,
    feedback: &Feedback<VECTOR>,
    quantizer: &Rvq,
    (beam, index_bits): (Beam, usize),
    Section { values, scales, .. }: Section,
) -> Result<()> {
    let block_bytes = values.len() / (scales.len() / 2).div_ceil(BLOCK_ROWS);
    let tasks = values.par_chunks_mut(block_bytes * TASK_ROWS / BLOCK_ROWS);
    let tasks = tasks.zip(scales.par_chunks_mut(2 * TASK_ROWS)).enumerate().with_max_len(1);
    tasks.try_for_each(|(task, (indices, scales))| {
        let count = scales.len() / 2;
        let rows = weights.decode(task * TASK_ROWS * cols, count * cols)?;
        let mut positions = quantizer.by_position(beam, (&rows, cols), index_bits, indices, scales);
        weights.check_scales(scales)?;
        let rows = ArrayView2::from_shape((count, cols), &rows).expect("whole rows");
        feedback.round(rows, |position, costs, targets| positions.encode(position, costs, targets));
        Ok(())
    })
}
