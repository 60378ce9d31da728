//! One running sum, with or without attention residuals.

use waste_format::{Tensor, model as spec};
use waste_kernels::{Backend, Floats, math::exp};

use super::{ResidualKind, Site};
use crate::Result;
use crate::compute::Context;
use crate::network::norm::RmsNorm;
use crate::network::scratch::Scratch;
use crate::weights::trunk::TrunkLoader;

/// How the two blocks of a layer read and write the running sum.
pub(crate) struct PlainLayer {
    /// By [`Site`].
    inputs: [BlockInput; 2],
    /// How many sums have been set aside when each site reads. Attention may set another aside.
    blocks: [usize; 2],
    multiplier: f32,
}

impl PlainLayer {
    pub fn bind(model: &spec::Model, number: usize, loader: &TrunkLoader) -> Result<Self> {
        let layer = &model.layers[number];
        let input = |mixer, norm| BlockInput::bind(model, mixer, norm, loader);
        Ok(Self {
            inputs: [
                input(&layer.attention_mixer, &layer.attention_norm)?,
                input(&layer.feed_forward_mixer, &layer.feed_forward_norm)?,
            ],
            blocks: [number, number + 1].map(|layer| ResidualKind::of(model).blocks_before(layer)),
            multiplier: model.residual_multiplier,
        })
    }

    pub fn read(&self, site: Site, cx: &mut Context, s: &mut Scratch) {
        let stream = ResidualStream { x: &s.x, blocks: &s.blocks[..self.blocks[site as usize]] };
        self.inputs[site as usize].read(cx, stream, &mut s.input);
    }

    /// `x += multiplier · output`
    pub fn write(&self, site: Site, cx: &mut Context, s: &mut Scratch) {
        let ([before, after], size) = (self.blocks, cx.tokens * self.inputs[0].width());
        if matches!(site, Site::Attention) && after > before {
            std::mem::swap(&mut s.x, &mut s.blocks[before]);
            s.x[..size].fill(0.0);
        }
        cx.add(&mut s.x[..size], self.multiplier, &s.output[..size]);
    }

    /// Reads the sum as it is now, as the feed-forward block would.
    pub fn guess(&self, cx: &mut Context, s: &mut Scratch) {
        let stream = ResidualStream { x: &s.x, blocks: &s.blocks[..self.blocks[0]] };
        self.inputs[Site::FeedForward as usize].read(cx, stream, &mut s.output);
    }
}

/// The residual stream of a batch, and its earlier blocks.
#[derive(Clone, Copy)]
struct ResidualStream<'a> {
    x: &'a [f32],
    blocks: &'a [Floats],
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

    fn width(&self) -> usize {
        self.norm.width()
    }

    /// Reads every row of the batch.
    fn read(&self, cx: &mut Context, stream: ResidualStream, out: &mut [f32]) {
        let (backend, out) = (cx.engine.backend(), &mut out[..cx.tokens * self.width()]);
        cx.engine.for_rows(out, self.width(), |row, out| self.read_row(backend, stream, row, out));
    }

    /// Reads these `rows` of the batch after the last layer.
    pub fn read_rows(&self, cx: &mut Context, rows: &[usize], s: &mut Scratch) {
        let (backend, stream) =
            (cx.engine.backend(), ResidualStream { x: &s.x, blocks: &s.blocks });
        cx.engine.for_rows(
            &mut s.input[..rows.len() * self.width()],
            self.width(),
            |place, out| {
                self.read_row(backend, stream, rows[place], out);
            },
        );
    }

    /// `rms(Σ aᵢ·vᵢ)` with `a = softmax(scorer · rms(vᵢ))`, over the blocks and then the stream.
    fn read_row(&self, backend: Backend, stream: ResidualStream, row: usize, out: &mut [f32]) {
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
