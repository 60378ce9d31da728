//! Watching and stopping long work.

use std::ops::ControlFlow;

use crate::{Error, Result};

/// Hears about work as it happens, on the calling thread. `()` ignores everything.
///
/// The model is busy while it calls an observer, which must not call the model back.
pub trait Observer {
    /// Called at least once per layer. Breaking makes the work fail with [`Error::Cancelled`].
    fn progress(&mut self, progress: Progress) -> ControlFlow<()> {
        let _ = progress;
        ControlFlow::Continue(())
    }

    /// Called before a [`Generator`](crate::Generator) or a [`Conversation`](crate::Conversation) runs a
    /// prompt. The progress that follows is that of the whole prompt, and starts past what is resumed.
    fn prefill(&mut self, prefill: Prefill) {
        let _ = prefill;
    }

    /// Called when a conversation [drops its oldest turns](crate::Conversation::drop_old_turns), before it
    /// computes the others again.
    fn dropping(&mut self, dropped: DroppedTurns) {
        let _ = dropped;
    }

    /// The logits after each token of a segment that asks for [`Logits::All`](crate::Logits::All),
    /// in order. `position` counts from the start of the session.
    fn logits(&mut self, segment: usize, position: usize, logits: &[f32]) {
        let _ = (segment, position, logits);
    }

    /// The experts that one position chose in one layer. With [drafts](crate::Options::drafts), a
    /// position whose token was guessed wrongly comes again.
    fn route(&mut self, route: &Route) {
        let _ = route;
    }
}

impl Observer for () {}

/// How far one stage of work has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The work, which gives the unit.
    pub stage: Stage,
    /// The units done.
    pub done: u64,
    /// The units in all.
    pub total: u64,
}

impl Progress {
    /// For work outside this crate that reports to the same [`Observer`].
    pub fn new(stage: Stage, done: u64, total: u64) -> Self {
        Self { stage, done, total }
    }
}

/// A prompt that is about to go through the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Prefill {
    /// The position of its first token.
    pub position: usize,
    /// Its tokens, with any earlier ones that have not been through the model.
    pub tokens: usize,
    /// How many of those an earlier call or process has [computed](crate::Generator::resumable).
    pub resumed: usize,
    /// How many layers of the next batch it has computed too.
    pub resumed_layers: usize,
    /// Whether those tokens were computed for another prompt, which only starts the same way.
    pub is_from_other_prompt: bool,
}

impl Prefill {
    pub(crate) fn new(position: usize, tokens: usize) -> Self {
        Self { position, tokens, resumed: 0, resumed_layers: 0, is_from_other_prompt: false }
    }
}

/// The oldest turns of a conversation, which the model will no longer see.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DroppedTurns {
    /// How many there are. A turn is a message with its reply.
    pub turns: usize,
    /// The positions that they leave free.
    pub positions: usize,
    /// The size of the context that was full.
    pub context: usize,
    /// Whether a reply is under way, and goes on afterwards.
    pub in_reply: bool,
}

/// A kind of long work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// Reading the trunk or the vision tower, in bytes.
    Trunk,
    /// Reading the hotlist's experts, in experts.
    Warming,
    /// A forward pass, in tokens times layers.
    Forward,
    /// Reading a container that has no checksums, to tie saved state to its weights. It has no unit.
    Identifying,
    /// Encoding an image, in blocks of the vision tower.
    Image,
    /// Measuring the machine for a [`Forecast`](crate::Forecast). It has no unit.
    Measuring,
}

/// What a router chose.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Route<'a> {
    /// The segment of the pass.
    pub segment: usize,
    /// The position in that segment's session.
    pub position: usize,
    /// The layer, from 0.
    pub layer: usize,
    /// The experts, best first after any [bonus](crate::Options::prefer_cached). A hash router gives them
    /// in the order of its table.
    pub experts: &'a [u32],
    /// The weight of each.
    pub weights: &'a [f32],
    /// What lookahead guessed for this layer, best first. Empty if it made no guess.
    pub predicted: &'a [u32],
}

/// Tells `observer`, and fails if it asks to stop.
pub(crate) fn report(
    observer: &mut dyn Observer,
    stage: Stage,
    done: usize,
    total: usize,
) -> Result<()> {
    match observer.progress(Progress { stage, done: done as u64, total: total as u64 }) {
        ControlFlow::Continue(()) => Ok(()),
        ControlFlow::Break(()) => Err(Error::Cancelled),
    }
}
