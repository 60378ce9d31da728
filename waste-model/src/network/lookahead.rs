//! Keeping the disk at work on a layer's experts before its router has chosen.
//!
//! Each step changes the residual stream only a little, so a router that is shown the stream early
//! names most of the experts that it later picks. A guess changes when an expert is read, never
//! which experts run. The experts of a hash router need no guess, since the tokens decide them.

use waste_cache::ExpertCache;

use super::batch::Batch;
use super::feed_forward::FeedForward;
use super::layer::Layer;
use super::moe::{ExpertReads, Moe, request_kind};
use super::residual::Distance;
use super::scratch::Scratch;
use crate::compute::{Context, MAX_DECODE_TOKENS};
use crate::weights::banks::Banks;

/// Starts reading the experts that hash routers in `layers` will give to the tokens of `batch`.
pub(super) fn announce_hashed(
    layers: &[Layer],
    batch: &Batch,
    top_k: usize,
    cache: &mut ExpertCache<Banks>,
) {
    let tables = layers.iter().filter_map(|layer| Some((layer.number, layer.moe()?.table()?)));
    let mut tables = tables.peekable();
    if tables.peek().is_some() {
        let experts = tables.flat_map(|(layer, table)| {
            let rows = batch.histories().flat_map(move |token| table.experts(token.id(), top_k));
            rows.map(move |&expert| (layer, expert))
        });
        cache.announce(experts, request_kind(batch.tokens()));
    }
}

impl Layer {
    /// Starts reading the experts that this layer is likely to choose, while its attention runs.
    pub(super) fn look_ahead(
        &self,
        cx: &mut Context,
        cache: &mut ExpertCache<Banks>,
        s: &mut Scratch,
    ) {
        s.moe.forget_guesses();
        let Some(moe) = self.guessed_moe().filter(|_| cache.wants_prediction(self.number)) else {
            return;
        };
        if cx.tokens <= MAX_DECODE_TOKENS {
            let count = cache.lookahead().min(cx.tokens * s.moe.top_k);
            s.moe.preference.look(self.number, |cached| cache.mark_cached(self.number, cached));
            cache.predict(self.number, self.guess(moe, Distance::Near, cx, count, s));
        } else if s.moe.reads_every_expert(cx.tokens) {
            cache.read_ahead(self.number);
        }
    }

    /// If the disk has time to spare, starts on this layer's experts while those of the previous layer
    /// run. The stream still lacks their outputs, so only the likelier half of the choice is guessed.
    pub(super) fn look_far_ahead(
        &self,
        cx: &mut Context,
        previous: &mut ExpertReads,
        s: &mut Scratch,
    ) {
        let wanted =
            cx.tokens <= MAX_DECODE_TOKENS && previous.reads.wants_early_prediction(self.number);
        if let Some(moe) = self.guessed_moe().filter(|_| wanted) {
            let count = previous.lookahead.min((cx.tokens * s.moe.top_k).div_ceil(2));
            let mark = |cached: &mut [bool]| previous.reads.mark_cached(self.number, cached);
            s.moe.preference.look(self.number, mark);
            previous.reads.predict(self.number, self.guess(moe, Distance::Far, cx, count, s));
        }
    }

    fn moe(&self) -> Option<&Moe> {
        match &self.feed_forward {
            FeedForward::Moe(moe) => Some(moe),
            FeedForward::Dense(_) => None,
        }
    }

    /// The layer's experts, unless a hash router chooses them.
    fn guessed_moe(&self) -> Option<&Moe> {
        self.moe().filter(|moe| moe.table().is_none())
    }

    fn guess<'s>(
        &self,
        moe: &Moe,
        distance: Distance,
        cx: &mut Context,
        count: usize,
        s: &'s mut Scratch,
    ) -> &'s [u32] {
        self.residual.guess(distance, cx, s);
        let input = &s.output[..cx.tokens * self.hidden];
        moe.guess(cx, input, count, &mut s.arena, &mut s.moe)
    }
}
