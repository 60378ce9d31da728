//! Reading the residual stream, with or without attention residuals.

use waste_format::{Tensor, model as spec};
use waste_kernels::{Backend, Floats, math::exp};

use super::carried::CarriedWidths;
use super::norm::RmsNorm;
use crate::Result;
use crate::compute::Context;
use crate::weights::trunk::TrunkLoader;

/// How the blocks' outputs are combined.
#[derive(Clone, Copy)]
pub(crate) enum ResidualKind {
    /// Every block adds to one running sum.
    Plain,
    /// The sum is set aside and starts anew every few layers. Each block reads a mix of all the sums.
    Attention { layers_per_block: usize },
}

impl ResidualKind {
    pub fn of(model: &spec::Model) -> Self {
        model
            .attn_res_block
            .map_or(Self::Plain, |layers_per_block| Self::Attention { layers_per_block })
    }

    /// Declares what a token carries from layer to layer, besides the stream and its earlier blocks.
    pub fn carry(self, _model: &spec::Model, _widths: &mut CarriedWidths) {
        match self {
            Self::Plain | Self::Attention { .. } => {}
        }
    }

    /// How many sums have been set aside when a token enters `layer`.
    pub fn blocks_before(self, layer: usize) -> usize {
        match self {
            Self::Plain => 0,
            Self::Attention { layers_per_block } => layer.div_ceil(layers_per_block),
        }
    }

    /// Whether `layer` sets the running sum aside.
    pub fn starts_block(self, layer: usize) -> bool {
        self.blocks_before(layer + 1) > self.blocks_before(layer)
    }
}

/// The residual stream of a batch, and its earlier blocks.
#[derive(Clone, Copy)]
pub(crate) struct ResidualStream<'a> {
    pub x: &'a [f32],
    pub blocks: &'a [Floats],
}

/// Makes the input of a block from the residual stream: an optional mix of the stream with its earlier
/// blocks, and then a norm.
pub(crate) struct BlockInput {
    /// The mixer's projection times its norm's weight, which scores a normalised block.
    scorer: Option<Vec<f32>>,
    norm: RmsNorm,
}

impl BlockInput {
    pub fn bind(
        model: &spec::Model,
        mixer: &Option<spec::Mixer>,
        norm: &Tensor,
        loader: &TrunkLoader,
    ) -> Result<Self> {
        let scorer = |mixer: &spec::Mixer| -> Result<_> {
            let (norm, projection) = (loader.vector(&mixer.norm)?, loader.vector(&mixer.proj)?);
            Ok(norm.iter().zip(projection).map(|(norm, projection)| norm * projection).collect())
        };
        let scorer = mixer.as_ref().map(scorer).transpose()?;
        Ok(Self { scorer, norm: RmsNorm::bind(norm, model.eps, loader)? })
    }

    pub fn width(&self) -> usize {
        self.norm.width()
    }

    /// Reads every row of the batch.
    pub fn read(&self, cx: &mut Context, stream: ResidualStream, out: &mut [f32]) {
        let backend = cx.engine.backend();
        cx.engine.for_rows(out, self.width(), |row, out| self.read_row(backend, stream, row, out));
    }

    /// `rms(Σ aᵢ·vᵢ)` with `a = softmax(scorer · rms(vᵢ))`, over the blocks and then the stream.
    pub fn read_row(&self, backend: Backend, stream: ResidualStream, row: usize, out: &mut [f32]) {
        let cols = row * self.width()..(row + 1) * self.width();
        out.copy_from_slice(&stream.x[cols.clone()]);
        if let Some(scorer) = self.scorer.as_ref().filter(|_| !stream.blocks.is_empty()) {
            let score =
                |v: &[f32]| backend.dot(scorer, v) * backend.inverse_rms(v, self.norm.epsilon);
            // A running maximum lets each block be scored and added while it is in cache.
            let (mut top, mut total) = (score(out), 1.0);
            for block in stream.blocks {
                let block = &block[cols.clone()];
                let score = score(block);
                if score > top {
                    let shrink = exp(top - score);
                    backend.scale(out, shrink);
                    (top, total) = (score, total * shrink);
                }
                backend.add_scaled(out, exp(score - top), block);
                total += exp(score - top);
            }
            backend.scale(out, total.recip());
        }
        self.norm.apply(backend, out);
    }
}
