//! Hyper-connections in the Sinkhorn form.
//!
//! A site ends with `Xⱼ ← postⱼ · y + Σᵢ C[i, j] · Xᵢ`. The sum does not depend on the block's output
//! `y`, so it is taken as the block reads its input. The streams are in the cache then, and a guess
//! that is made while the block runs sees them mixed.

use waste_format::{Tensor, model as spec};
use waste_kernels::{Backend, Method};

use super::streams::charge;
use super::{Distance, Site};
use crate::compute::{Context, Phase, ScratchSizes};
use crate::network::norm::RmsNorm;
use crate::network::scratch::{HEAD_ROWS, Scratch};
use crate::weights::trunk::{TrunkLoader, Weight};
use crate::{Error, Result};

pub(super) fn reserve(model: &spec::Model, sizes: &mut ScratchSizes) {
    let (n, rows) = (model.streams, sizes.tokens.min(HEAD_ROWS));
    sizes.arena([sizes.tokens * n * (n + 2)]);
    sizes.arena([rows * n * model.hidden, rows * n]);
}

/// Makes weights of a token's streams: `pre`, and at a site also `post` and the logits of `C`.
struct StreamWeights {
    proj: Weight,
    /// The factor and the offset of each logit.
    scale: Vec<f32>,
    base: Vec<f32>,
    streams: usize,
    norm_epsilon: f32,
    epsilon: f32,
}

impl StreamWeights {
    fn bind(
        model: &spec::Model,
        weights: &spec::StreamWeights,
        loader: &mut TrunkLoader,
    ) -> Result<Self> {
        let (parts, base) = (loader.vector(&weights.scale)?, loader.vector(&weights.base)?);
        Ok(Self {
            proj: loader.matrix(&weights.proj),
            scale: (0..base.len()).map(|logit| parts[(logit / model.streams).min(2)]).collect(),
            base,
            streams: model.streams,
            norm_epsilon: model.eps,
            epsilon: weights.eps,
        })
    }

    /// Multiplies every token's `streams` by the first rows of the projection, as many as fill `out`.
    fn project(&self, cx: &mut Context, method: Method, streams: &[f32], out: &mut [f32]) {
        let tokens = streams.len() / self.proj.cols();
        let matrix = cx.trunk.matrix(&self.proj).slice_rows(0..out.len() / tokens);
        cx.profiler.lap(Phase::Other);
        cx.profiler.count_product(Phase::Hyper, &matrix, tokens);
        cx.engine.matmul(method, streams, [(matrix, out)]);
    }

    /// Turns one token's products into logits, and the first of those into `pre`. The norm of the
    /// `streams` has no weight, so it can follow the product.
    fn finish(&self, backend: Backend, streams: &[f32], products: &mut [f32]) {
        let factor = backend.inverse_rms(streams, self.norm_epsilon);
        for ((product, scale), base) in products.iter_mut().zip(&self.scale).zip(&self.base) {
            *product = *product * factor * scale + base;
        }
        let pre = &mut products[..self.streams];
        backend.sigmoid(pre);
        pre.iter_mut().for_each(|pre| *pre += self.epsilon);
    }
}

/// The hyper-connection of one block.
struct Connection {
    weights: StreamWeights,
    norm: RmsNorm,
    iterations: usize,
    has_late_pre: bool,
}

/// The two hyper-connections of a layer, by [`Site`].
pub(crate) struct SinkhornLayer([Connection; 2]);

impl SinkhornLayer {
    pub fn bind(
        model: &spec::Model,
        layer: &spec::Layer,
        [attention, feed_forward]: [&spec::SinkhornConnection; 2],
        loader: &mut TrunkLoader,
    ) -> Result<Self> {
        let mut bind = |site: &spec::SinkhornConnection, norm: &Tensor| -> Result<_> {
            Ok(Connection {
                weights: StreamWeights::bind(model, &site.weights, loader)?,
                norm: RmsNorm::bind(norm, model.eps, loader)?,
                iterations: site.iterations,
                has_late_pre: site.has_late_pre,
            })
        };
        let attention = bind(attention, &layer.attention_norm)?;
        Ok(Self([attention, bind(feed_forward, &layer.feed_forward_norm)?]))
    }

    /// `input = rms(Σᵢ preᵢ · Xᵢ)`, and then `Xⱼ ← Σᵢ C[i, j] · Xᵢ`.
    pub fn read(&self, site: Site, cx: &mut Context, s: &mut Scratch) {
        let Connection { weights, norm, iterations, has_late_pre } = &self.0[site as usize];
        let (backend, n, width) = (cx.engine.backend(), weights.streams, weights.proj.cols());
        let streams = &mut s.carried.streams[..cx.tokens * width];
        let [logits] = s.arena.take([cx.tokens * weights.proj.rows()]);
        weights.project(cx, cx.method(), streams, logits);

        let inputs = streams.chunks_mut(width).zip(logits.chunks_mut(weights.proj.rows()));
        let factors = s.carried.pre.chunks_mut(n).zip(s.hyper.post.chunks_mut(n));
        let tokens = inputs.zip(factors).zip(s.input.chunks_mut(norm.width()));
        cx.engine.for_each(tokens, |_, (((streams, logits), (last_pre, post)), input)| {
            weights.finish(backend, streams, logits);
            let (pre, rest) = logits.split_at_mut(n);
            let (post_logits, matrix) = rest.split_at_mut(n);
            post.copy_from_slice(post_logits);
            backend.sigmoid(post);
            backend.scale(post, 2.0);
            backend.sinkhorn(matrix, *iterations, weights.epsilon);

            backend.sum_streams(streams, if *has_late_pre { last_pre } else { pre }, input);
            norm.apply(backend, input);
            last_pre.copy_from_slice(pre);
            backend.mix_streams(streams, matrix);
        });
        charge(cx, cx.tokens * width);
    }

    /// Reads the streams as they are now, with the `pre` that the feed-forward block would make of
    /// them. That takes only the first rows of a projection, and none if a late `pre` is known.
    pub fn guess(&self, distance: Distance, cx: &mut Context, s: &mut Scratch) {
        let [attention, Connection { weights, norm, has_late_pre, .. }] = &self.0;
        let (backend, n, width) = (cx.engine.backend(), weights.streams, weights.proj.cols());
        let weights = match (has_late_pre, distance) {
            (false, _) => Some(weights),
            (true, Distance::Far) => Some(&attention.weights),
            (true, Distance::Near) => None,
        };
        let streams = &s.carried.streams[..cx.tokens * width];
        let [pre] = s.arena.take([cx.tokens * n]);
        match weights {
            Some(weights) => weights.project(cx, Method::Vector, streams, pre),
            None => pre.copy_from_slice(&s.carried.pre[..pre.len()]),
        }
        let tokens = streams.chunks(width).zip(pre.chunks_mut(n));
        cx.engine.for_each(tokens.zip(s.output.chunks_mut(norm.width())), |_, (token, out)| {
            let (streams, pre) = token;
            weights.inspect(|weights| weights.finish(backend, streams, pre));
            backend.sum_streams(streams, pre, out);
            norm.apply(backend, out);
        });
        charge(cx, cx.tokens * width);
    }
}

/// Where the weights of the streams come from after the last layer.
enum FinalWeights {
    Equal,
    Own(Box<StreamWeights>),
    LatePre,
}

/// Makes the head's input of the streams.
pub(crate) struct SinkhornMerge {
    weights: FinalWeights,
    norm: RmsNorm,
}

impl SinkhornMerge {
    pub fn bind(
        model: &spec::Model,
        merge: &spec::StreamMerge,
        loader: &mut TrunkLoader,
    ) -> Result<Self> {
        let weights = match merge {
            spec::StreamMerge::Mean => FinalWeights::Equal,
            spec::StreamMerge::LatePre => FinalWeights::LatePre,
            spec::StreamMerge::Weighted(weights) => {
                FinalWeights::Own(StreamWeights::bind(model, weights, loader)?.into())
            }
            other => return Err(Error::unsupported("merge of streams", other)),
        };
        Ok(Self { weights, norm: RmsNorm::bind(&model.final_norm, model.eps, loader)? })
    }

    /// `input = rms(Σᵢ preᵢ · Xᵢ)`, for these `rows` of the batch.
    pub fn read_rows(&self, cx: &mut Context, method: Method, rows: &[usize], s: &mut Scratch) {
        let (backend, width) = (cx.engine.backend(), s.carried.widths.streams);
        let (n, hidden) = (width / self.norm.width(), self.norm.width());
        let [streams, pre] = s.arena.take([rows.len() * width, rows.len() * n]);
        cx.profiler.lap(Phase::Other);
        gather(&s.carried.streams, rows, streams);
        match &self.weights {
            FinalWeights::Equal => pre.fill(1.0 / n as f32),
            FinalWeights::Own(weights) => weights.project(cx, method, streams, pre),
            FinalWeights::LatePre => gather(&s.carried.pre, rows, pre),
        }
        let tokens = streams.chunks(width).zip(pre.chunks_mut(n));
        cx.engine.for_each(tokens.zip(s.input.chunks_mut(hidden)), |_, ((streams, pre), input)| {
            if let FinalWeights::Own(weights) = &self.weights {
                weights.finish(backend, streams, pre);
            }
            backend.sum_streams(streams, pre, input);
            self.norm.apply(backend, input);
        });
        charge(cx, rows.len() * width);
    }
}

/// Fills `out` with these `rows` of `all`.
fn gather(all: &[f32], rows: &[usize], out: &mut [f32]) {
    let width = out.len() / rows.len();
    for (out, row) in out.chunks_mut(width).zip(rows) {
        out.copy_from_slice(&all[row * width..][..width]);
    }
}
