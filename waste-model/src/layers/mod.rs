//! The layers of a model, bound to their weights.

mod attention;
mod embedding;
mod experts;
mod lookahead;
mod mlp;
mod moe;
mod residual;
mod router;

pub(crate) use attention::{Attention, State};
pub(crate) use embedding::Embedding;
pub(crate) use mlp::activation;
pub(crate) use moe::MoeScratch;
pub(crate) use residual::{Stream, Tap};

use waste_cache::ExpertCache;
use waste_format::model as spec;

use self::mlp::Mlp;
use self::moe::Moe;
use crate::banks::{Banks, Decoder};
use crate::batch::{Batch, Context};
use crate::probe::Routed;
use crate::scratch::{Needs, Scratch};
use crate::supported::refused;
use crate::trunk::Binder;
use crate::{Observer, Result};

pub(crate) struct Layer {
    number: usize,
    /// The residual blocks before this layer, and whether it starts another.
    blocks: usize,
    starts_block: bool,
    residual_multiplier: f32,
    attention_input: Tap,
    pub attention: Attention,
    feed_forward_input: Tap,
    feed_forward: FeedForward,
}

enum FeedForward {
    Dense(Box<Mlp>),
    Moe(Box<Moe>),
}

impl Layer {
    pub fn needs(layer: &spec::Layer, needs: &mut Needs) {
        Attention::needs(&layer.attention, needs);
        match &layer.feed_forward {
            spec::FeedForward::Dense(mlp) => Mlp::needs(mlp, needs),
            spec::FeedForward::Moe(moe) => Moe::needs(moe, needs),
            other => refused(other),
        }
    }

    /// `decoder` is called if the layer has experts.
    pub fn bind(
        model: &spec::Model,
        number: usize,
        binder: &mut Binder,
        decoder: impl FnOnce() -> Decoder,
    ) -> Result<Self> {
        let layer = &model.layers[number];
        Ok(Self {
            number,
            blocks: model.attn_res_block.map_or(0, |size| number.div_ceil(size)),
            starts_block: model.attn_res_block.is_some_and(|size| number.is_multiple_of(size)),
            residual_multiplier: model.residual_multiplier,
            attention_input: Tap::bind(
                model,
                &layer.attention_mixer,
                &layer.attention_norm,
                binder,
            )?,
            attention: Attention::bind(model, &layer.attention, binder)?,
            feed_forward_input: Tap::bind(
                model,
                &layer.feed_forward_mixer,
                &layer.feed_forward_norm,
                binder,
            )?,
            feed_forward: match &layer.feed_forward {
                spec::FeedForward::Dense(mlp) => {
                    FeedForward::Dense(Box::new(Mlp::bind(model, mlp, binder)))
                }
                spec::FeedForward::Moe(moe) => {
                    FeedForward::Moe(Box::new(Moe::bind(model, number, moe, binder, decoder())?))
                }
                other => refused(other),
            },
        })
    }

    /// `x += attention(tap(x))`, then `x += feed_forward(tap(x))`.
    ///
    /// `next` is the following layer, whose experts the disk may start on.
    pub fn forward(
        &self,
        next: Option<&Self>,
        cx: &mut Context,
        batch: &mut Batch,
        cache: &mut ExpertCache<Banks>,
        s: &mut Scratch,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        self.look_ahead(cx, cache, s);
        let size = self.attend(cx, batch, s);
        match &self.feed_forward {
            FeedForward::Dense(mlp) => {
                mlp.forward(cx, &s.input[..size], &mut s.arena, &mut s.output[..size]);
            }
            FeedForward::Moe(moe) => {
                let mut reads = moe.request(cx, &s.input[..size], cache, &mut s.arena, &mut s.moe);
                if batch.blank.is_none() {
                    s.moe.report(self.number, batch, observer);
                }
                next.inspect(|next| next.look_far_ahead(cx, &mut reads, s));
                let (input, output) = (&s.input[..size], &mut s.output[..size]);
                let result = moe.forward(cx, input, reads, &mut s.arena, &mut s.moe, output);
                result.map_err(|error| cache.source().explain(error))?;
            }
        }
        cx.add(&mut s.x[..size], self.residual_multiplier, &s.output[..size]);
        Ok(())
    }

    /// Runs as far as the routed experts, and adds what they would be given to `routed`.
    pub fn preview(
        &self,
        cx: &mut Context,
        batch: &mut Batch,
        s: &mut Scratch,
        routed: &mut Routed,
    ) {
        let size = self.attend(cx, batch, s);
        if let FeedForward::Moe(moe) = &self.feed_forward {
            moe.preview(cx, &s.input[..size], &mut s.arena, &mut s.moe, routed);
        }
    }

    /// The first half of the layer. It leaves the second half's input in `s`, and returns its length.
    fn attend(&self, cx: &mut Context, batch: &mut Batch, s: &mut Scratch) -> usize {
        let size = cx.tokens * self.attention_input.width();
        let (input, output) = (&mut s.input[..size], &mut s.output[..size]);
        self.attention_input.read(cx, Stream { x: &s.x, blocks: &s.blocks[..self.blocks] }, input);
        if self.starts_block {
            std::mem::swap(&mut s.x, &mut s.blocks[self.blocks]);
            s.x[..size].fill(0.0);
        }
        self.attention.forward(cx, batch, self.number, input, &mut s.arena, output);
        cx.add(&mut s.x[..size], self.residual_multiplier, output);

        let blocks = &s.blocks[..self.blocks + usize::from(self.starts_block)];
        self.feed_forward_input.read(cx, Stream { x: &s.x, blocks }, input);
        size
    }
}
