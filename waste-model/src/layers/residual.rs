//! Reading the residual stream, with or without attention residuals.

use waste_format::{Tensor, model as spec};
use waste_kernels::{Backend, Floats, math::exp};

use crate::Result;
use crate::batch::Context;
use crate::trunk::Binder;

/// The residual stream of a batch, and its earlier blocks.
#[derive(Clone, Copy)]
pub(crate) struct Stream<'a> {
    pub x: &'a [f32],
    pub blocks: &'a [Floats],
}

/// A place where the stream is read: an optional mix with its earlier blocks, then a norm.
pub(crate) struct Tap {
    /// The mixer's projection times its norm's weight, which scores a normalised block.
    scorer: Option<Vec<f32>>,
    norm: Vec<f32>,
    epsilon: f32,
}

impl Tap {
    pub fn bind(
        model: &spec::Model,
        mixer: &Option<spec::Mixer>,
        norm: &Tensor,
        binder: &Binder,
    ) -> Result<Self> {
        let scorer = |mixer: &spec::Mixer| -> Result<_> {
            let (norm, projection) = (binder.vector(&mixer.norm)?, binder.vector(&mixer.proj)?);
            Ok(norm.iter().zip(projection).map(|(norm, projection)| norm * projection).collect())
        };
        let scorer = mixer.as_ref().map(scorer).transpose()?;
        Ok(Self { scorer, norm: binder.vector(norm)?, epsilon: model.eps })
    }

    pub fn width(&self) -> usize {
        self.norm.len()
    }

    /// Reads every row of the batch.
    pub fn read(&self, cx: &mut Context, stream: Stream, out: &mut [f32]) {
        let backend = cx.engine.backend();
        cx.engine.for_rows(out, self.width(), |row, out| self.read_row(backend, stream, row, out));
    }

    /// `rms(Σ aᵢ·vᵢ)` with `a = softmax(scorer · rms(vᵢ))`, over the blocks and then the stream.
    pub fn read_row(&self, backend: Backend, stream: Stream, row: usize, out: &mut [f32]) {
        let cols = row * self.width()..(row + 1) * self.width();
        out.copy_from_slice(&stream.x[cols.clone()]);
        if let Some(scorer) = self.scorer.as_ref().filter(|_| !stream.blocks.is_empty()) {
            let score = |v: &[f32]| backend.dot(scorer, v) * backend.inverse_rms(v, self.epsilon);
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
        backend.rms_norm(out, &self.norm, self.epsilon);
    }
}
