//! Qwen's per-layer embedding.

use waste_attn::RowWindow;
use waste_format::model as spec;
use waste_kernels::Engine;

use super::gate::Gate;
use crate::Result;
use crate::compute::{Arena, Context, ScratchSizes};
use crate::network::batch::Batch;
use crate::state::{LayerShape, Part, PartShape};
use crate::weights::trunk::{TrunkLoader, Weight};

/// A per-layer embedding, bound to its weights.
pub(crate) struct Ple {
    key: Weight,
    value: Weight,
    gate: Gate,
    /// The weights of the norm before the convolution, for each stream.
    norm: Vec<f32>,
    epsilon: f32,
    /// The weights of the convolution for all streams, tap by tap from the current token's back.
    taps: Vec<f32>,
    /// The positions between two taps.
    dilation: usize,
}

pub(super) fn state(ngram: &spec::Ngram, ple: &spec::Ple, shape: &mut LayerShape) {
    let (width, window) = (ple.key_proj.rows(), (ple.conv_kernel - 1) * ngram.longest);
    shape.own(Part::NgramInputs, PartShape::RowWindow { width, window });
}

pub(super) fn reserve(ple: &spec::Ple, sizes: &mut ScratchSizes) {
    let widths = [ple.key_proj.cols(), ple.key_proj.rows(), ple.value_proj.rows()];
    sizes.arena(widths.map(|width| sizes.tokens * width));
    sizes.worker(ple.value_proj.rows(), 0);
}

impl Ple {
    pub(super) fn bind(
        ngram: &spec::Ngram,
        ple: &spec::Ple,
        loader: &mut TrunkLoader,
    ) -> Result<Self> {
        let (offset, conv) = (loader.model().norm_offset, loader.vector(&ple.conv)?);
        let tap = |tap| conv.iter().skip(tap).step_by(ple.conv_kernel).copied();
        Ok(Self {
            key: loader.matrix(&ple.key_proj),
            value: loader.matrix(&ple.value_proj),
            gate: Gate::bind([&ple.query_norm, &ple.key_norm], offset, loader)?,
            norm: loader.vector(&ple.conv_norm)?.iter().map(|weight| weight + offset).collect(),
            epsilon: loader.model().eps,
            taps: (0..ple.conv_kernel).rev().flat_map(tap).collect(),
            dilation: ngram.longest,
        })
    }

    /// `X += V + silu(conv(rms(V)))` with `Vᵢ = gateᵢ · value`, where `join` writes the rows from
    /// which keys and value are projected.
    pub(super) fn forward(
        &self,
        cx: &mut Context,
        batch: &mut Batch,
        layer: usize,
        join: impl FnOnce(&mut Context, &mut [f32]),
        arena: &mut Arena,
        streams: &mut [f32],
    ) {
        let (backend, width, hidden) = (cx.engine.backend(), self.key.rows(), self.value.rows());
        let [joined, keys, values] =
            arena.take([self.key.cols(), width, hidden].map(|width| cx.tokens * width));
        join(cx, joined);
        cx.project(joined, [(&self.key, keys), (&self.value, values)]);

        // Each key gives way to the convolution's input for its stream.
        let pairs = keys.chunks_mut(hidden).zip(streams.chunks_mut(hidden)).enumerate();
        cx.engine.for_each(pairs, |_, (row, (key, x))| {
            let (token, number) = (row * hidden / width, row % (width / hidden));
            let gate = self.gate.of(backend, number, x, key);
            key.copy_from_slice(&values[token * hidden..][..hidden]);
            backend.scale(key, gate);
            backend.add_scaled(x, 1.0, key);
            backend.rms_norm(key, &self.norm[number * hidden..][..hidden], self.epsilon);
        });
        batch.for_states(layer, |rows, state| {
            let floats = rows.start * width..rows.end * width;
            let inputs = &keys[floats.clone()];
            let earlier =
                state.owns(Part::NgramInputs).then(|| state.row_window(Part::NgramInputs));
            self.convolve(cx.engine, earlier.as_deref(), inputs, &mut streams[floats]);
            earlier.into_iter().for_each(|earlier| earlier.extend(inputs));
        });
    }

    /// `streams += silu(conv(inputs))`, for the tokens of one sequence that follow the `earlier` ones.
    /// A convolution of one tap keeps none.
    fn convolve(
        &self,
        engine: &mut Engine,
        earlier: Option<&RowWindow>,
        inputs: &[f32],
        streams: &mut [f32],
    ) {
        let (backend, width, hidden) = (engine.backend(), self.key.rows(), self.value.rows());
        let first = earlier.map_or(0, RowWindow::positions);
        let input = |position: usize| match position.checked_sub(first) {
            Some(token) => &inputs[token * width..][..width],
            None => earlier.expect("the position is an earlier one").row(position),
        };
        engine.for_each(streams.chunks_mut(hidden).enumerate(), |worker, (row, x)| {
            let (token, channel) = (row * hidden / width, row * hidden % width);
            // Taps that reach before the start of the text add nothing.
            let positions = (0..=first + token).rev().step_by(self.dilation);
            let mut taps = self.taps.chunks(width).zip(positions).map(|(weights, position)| {
                (&weights[channel..][..hidden], &input(position)[channel..][..hidden])
            });
            backend.add_silu_convolution(x, &mut taps, &mut worker.floats[..hidden]);
        });
    }
}
