//! One layer: attention, then a feed-forward block, each added to the residual stream.

use waste_cache::ExpertCache;

use super::architecture::Architecture;
use super::attention::{Attention, AttentionScratch};
use super::batch::Batch;
use super::feed_forward::FeedForward;
use super::moe::Routed;
use super::residual::{BlockInput, ResidualStream};
use super::scratch::Scratch;
use crate::compute::Context;
use crate::weights::banks::Banks;
use crate::weights::formats::ExpertViewer;
use crate::weights::trunk::TrunkLoader;
use crate::{Observer, Result};

/// A layer, bound to its weights.
pub(crate) struct Layer {
    pub(super) number: usize,
    /// The residual blocks before this layer, and whether it starts another.
    pub(super) blocks: usize,
    starts_block: bool,
    residual_multiplier: f32,
    attention_input: BlockInput,
    pub attention: Attention,
    pub(super) feed_forward_input: BlockInput,
    pub(super) feed_forward: FeedForward,
}

impl Layer {
    /// `viewer` is called only if the layer has experts.
    pub fn bind(
        architecture: &Architecture,
        number: usize,
        loader: &mut TrunkLoader,
        viewer: impl FnOnce() -> ExpertViewer,
    ) -> Result<Self> {
        let Architecture { model, residual, .. } = architecture;
        let (layer, kinds) = (&model.layers[number], &architecture.layers[number]);
        let input = |mixer, norm| BlockInput::bind(model, mixer, norm, loader);
        Ok(Self {
            number,
            blocks: residual.blocks_before(number),
            starts_block: residual.starts_block(number),
            residual_multiplier: model.residual_multiplier,
            attention_input: input(&layer.attention_mixer, &layer.attention_norm)?,
            feed_forward_input: input(&layer.feed_forward_mixer, &layer.feed_forward_norm)?,
            attention: kinds.attention.bind(model, loader)?,
            feed_forward: kinds.feed_forward.bind(architecture, number, loader, viewer)?,
        })
    }

    /// `x += attention(norm(x))`, then `x += feed_forward(norm(x))`.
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
                if batch.has_sessions() {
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
        self.attention_input.read(
            cx,
            ResidualStream { x: &s.x, blocks: &s.blocks[..self.blocks] },
            input,
        );
        if self.starts_block {
            std::mem::swap(&mut s.x, &mut s.blocks[self.blocks]);
            s.x[..size].fill(0.0);
        }
        let scratch = AttentionScratch { arena: &mut s.arena, choice: &mut s.carried.choice };
        self.attention.forward(cx, batch, self.number, input, scratch, output);
        cx.add(&mut s.x[..size], self.residual_multiplier, output);

        let blocks = &s.blocks[..self.blocks + usize::from(self.starts_block)];
        self.feed_forward_input.read(cx, ResidualStream { x: &s.x, blocks }, input);
        size
    }
}
