//! One layer: attention, then a feed-forward block, each joined to the residual.

use waste_cache::ExpertCache;

use super::architecture::Architecture;
use super::attention::{Attention, AttentionScratch};
use super::batch::Batch;
use super::feed_forward::FeedForward;
use super::moe::Routed;
use super::ngram::Ngram;
use super::residual::{Residual, Site};
use super::scratch::Scratch;
use crate::compute::Context;
use crate::weights::banks::Banks;
use crate::weights::formats::ExpertViewer;
use crate::weights::trunk::TrunkLoader;
use crate::{Observer, Result};

/// A layer, bound to its weights.
pub(crate) struct Layer {
    pub(super) number: usize,
    pub(super) hidden: usize,
    pub(super) residual: Residual,
    ngram: Option<Ngram>,
    pub attention: Attention,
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
        let (model, kinds) = (architecture.model, &architecture.layers[number]);
        Ok(Self {
            number,
            hidden: model.hidden,
            residual: Residual::bind(model, number, loader)?,
            ngram: kinds.ngram.map(|ngram| ngram.bind(loader)).transpose()?,
            attention: kinds.attention.bind(model, loader)?,
            feed_forward: kinds.feed_forward.bind(architecture, number, loader, viewer)?,
        })
    }

    /// `x += attention(norm(x))`, then `x += feed_forward(norm(x))`, or their like over streams.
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
        self.enter(cx, batch, s)?;
        self.look_ahead(cx, cache, s);
        let size = self.attend(cx, batch, s);
        match &self.feed_forward {
            FeedForward::Dense(mlp) => {
                mlp.forward(cx, &s.input[..size], &mut s.arena, &mut s.output[..size]);
            }
            FeedForward::Moe(moe) => {
                let mut reads =
                    moe.request(cx, batch, &s.input[..size], cache, &mut s.arena, &mut s.moe);
                if batch.has_sessions() {
                    s.moe.report(self.number, batch, observer);
                }
                next.inspect(|next| next.look_far_ahead(cx, &mut reads, s));
                let (input, output) = (&s.input[..size], &mut s.output[..size]);
                let result = moe.forward(cx, input, reads, &mut s.arena, &mut s.moe, output);
                result.map_err(|error| cache.source().explain(error))?;
            }
        }
        self.residual.write(Site::FeedForward, cx, s);
        Ok(())
    }

    /// Runs as far as the routed experts, and adds what they would be given to `routed`.
    pub fn preview(
        &self,
        cx: &mut Context,
        batch: &mut Batch,
        s: &mut Scratch,
        routed: &mut Routed,
    ) -> Result<()> {
        self.enter(cx, batch, s)?;
        let size = self.attend(cx, batch, s);
        if let FeedForward::Moe(moe) = &self.feed_forward {
            moe.preview(cx, batch, &s.input[..size], &mut s.arena, &mut s.moe, routed);
        }
        Ok(())
    }

    /// Does all that comes before attention, and leaves attention's input in `s`.
    fn enter(&self, cx: &mut Context, batch: &mut Batch, s: &mut Scratch) -> Result<()> {
        if self.number == 0 {
            self.residual.start(cx, s);
        }
        if let Some(ngram) = &self.ngram {
            ngram.forward(cx, batch, self.number, s)?;
        }
        self.residual.read(Site::Attention, cx, s);
        Ok(())
    }

    /// Runs attention. It leaves the feed-forward block's input in `s`, and returns its length.
    fn attend(&self, cx: &mut Context, batch: &mut Batch, s: &mut Scratch) -> usize {
        let size = cx.tokens * self.hidden;
        let (input, output) = (&s.input[..size], &mut s.output[..size]);
        let scratch = AttentionScratch { arena: &mut s.arena, choice: &mut s.carried.choice };
        self.attention.forward(cx, batch, self.number, input, scratch, output);
        self.residual.write(Site::Attention, cx, s);
        self.residual.read(Site::FeedForward, cx, s);
        size
    }
}
