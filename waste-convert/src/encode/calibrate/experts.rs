//! The inputs that calibration routes to each expert, and their moments.

use ndarray::{Array2, ArrayView2, Axis};
use waste_format::{Model, Part};
use waste_kernels::{Activation, Backend};
use waste_model::probe::{self, Routed};

use super::algebra::{add_moments, add_product, median, shrink_outlier_rows};
use crate::Result;
use crate::encode::Expert;

/// An expert is fitted to this many of its tokens at most, those that give it the most weight.
const MAX_TOKENS: usize = 3072;
/// With this many tokens, a neuron's measured energy is as reliable as the median of all neurons.
const ENERGY_TOKENS: f32 = 32.0;

/// The calibration inputs of the experts of one layer, and how they are routed.
pub(crate) struct RoutedInputs {
    inputs: Array2<f32>,
    /// For each expert, its tokens and their routing weights.
    tokens: Vec<Vec<(usize, f32)>>,
    /// The mean of `x·xᵀ` over all tokens. It is blended in where an expert has few tokens of its
    /// own.
    moments: Array2<f32>,
    activation: Activation,
    /// For each expert, the biases of its gate and up projection in pairs, if the model has them.
    biases: Vec<[f32; 2]>,
}

impl RoutedInputs {
    pub fn new(model: &Model, routed: Routed) -> Self {
        let Routed { inputs, experts, weights, biases } = routed;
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
        Self { inputs, tokens, moments, activation: probe::activation(model), biases }
    }

    /// The inputs of the expert `number`.
    pub fn of_expert(&self, number: usize) -> ExpertInputs<'_> {
        let (tokens, routing_weights): (Vec<_>, Vec<_>) =
            self.tokens[number].iter().copied().unzip();
        let (rows, pairs) =
            (self.inputs.select(Axis(0), &tokens), self.biases.len() / self.tokens.len());
        let biases = &self.biases[number * pairs..][..pairs];
        ExpertInputs { layer: self, rows, routing_weights, biases }
    }
}

/// The calibration tokens that are routed to one expert.
pub(crate) struct ExpertInputs<'a> {
    layer: &'a RoutedInputs,
    /// The expert's input for each token.
    rows: Array2<f32>,
    routing_weights: Vec<f32>,
    /// The biases of each neuron's gate and up projection, or none.
    biases: &'a [[f32; 2]],
}

impl ExpertInputs<'_> {
    /// The damped moments of the inputs of the gate and up matrices, on and below the diagonal. Each
    /// input is given `damping` times the median energy besides its own.
    pub fn gate_and_up_moments(&self, damping: f32) -> Array2<f32> {
        let (mut moments, tokens) = mean_moments(self.rows.clone(), &self.routing_weights);
        let trust = trust(tokens, self.rows.ncols());
        let damping = damping * median(self.layer.moments.diag().iter().copied());
        moments.zip_mut_with(&self.layer.moments, |own, all| {
            *own = trust * *own + (1.0 - trust) * all
        });
        moments.diag_mut().mapv_inplace(|energy| energy + damping);
        moments
    }

    /// The same for the down matrix. Where tokens are few, they rely on the `importance` that the
    /// weights alone suggest.
    pub fn down_moments(
        &self,
        expert: &Expert,
        importance: &[f32],
        damping: f32,
    ) -> Result<Array2<f32>> {
        let mut neurons = self.neurons(expert)?;
        shrink_outlier_rows(&mut neurons, self.routing_weights.iter().copied());
        let (mut moments, tokens) = mean_moments(neurons, &self.routing_weights);
        let energies = moments.diag().to_vec();
        let typical =
            Some(median(energies.iter().copied())).filter(|m| m.is_normal()).unwrap_or(1.0);
        let damping = damping + ENERGY_TOKENS / (tokens + ENERGY_TOKENS);
        moments *= trust(tokens, energies.len());
        for ((damped, energy), importance) in
            moments.diag_mut().iter_mut().zip(energies).zip(importance)
        {
            *damped = energy + damping * typical * importance;
        }
        Ok(moments)
    }

    /// The activations that the down matrix multiplies.
    fn neurons(&self, expert: &Expert) -> Result<Array2<f32>> {
        let x = self.rows.view();
        let inner = expert[0].span.elements / x.ncols();
        let project = |part: Part| -> Result<_> {
            let weights = expert[part as usize].decode(0, inner * x.ncols())?;
            let weights = ArrayView2::from_shape((inner, x.ncols()), &weights).expect("whole");
            let mut out = Array2::zeros((x.nrows(), inner));
            for mut row in out.rows_mut() {
                row.iter_mut().zip(self.biases).for_each(|(sum, pair)| *sum = pair[part as usize]);
            }
            add_product(out.view_mut(), 1.0, x, weights.t());
            Ok(out)
        };
        let (mut gate, up) = (project(Part::Gate)?, project(Part::Up)?);
        let (gates, ups) = gate.as_slice_mut().zip(up.as_slice()).expect("both are new");
        Backend::best().activate(self.layer.activation, gates, ups);
        Ok(gate)
    }
}

/// The weight, from 0 to 1, that moments of `cols` columns deserve when they come from this many
/// tokens.
fn trust(tokens: f32, cols: usize) -> f32 {
    tokens / (tokens + 0.5 * cols as f32)
}

/// The mean of `x·xᵀ`, weighted by the squared routing weights, and the effective number of tokens
/// in it.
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
