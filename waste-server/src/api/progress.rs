//! How far a reply has come, for a client that shows its user more than the text.

use std::time::Duration;

/// The scheduler's latest word on a reply.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ReplyProgress {
    pub stage: ReplyStage,
    /// The tokens of the reply so far.
    pub tokens: usize,
    /// Those of them that were computed for this request, and not recalled from an earlier try.
    pub timed_tokens: usize,
    /// The time from the first of those to the last.
    pub time: Duration,
}

/// What a reply is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReplyStage {
    /// It is in the queue, behind so many others. Replies that are running do not count.
    Queued { ahead: usize },
    /// Its prompt is being computed. `done` includes the `cached` tokens, and counts those of a batch
    /// in proportion to the layers that they have been through.
    Prefill { done: usize, total: usize, cached: usize, time_left: Option<Duration> },
    /// Its tokens are being generated.
    Generating,
}

impl ReplyProgress {
    pub fn queued(ahead: usize) -> Self {
        let stage = ReplyStage::Queued { ahead };
        Self { stage, tokens: 0, timed_tokens: 0, time: Duration::ZERO }
    }

    /// The rate of generation, which is 0 until the second token.
    pub fn tokens_per_second(&self) -> f64 {
        match self.timed_tokens {
            tokens @ 2.. if !self.time.is_zero() => (tokens - 1) as f64 / self.time.as_secs_f64(),
            _ => 0.0,
        }
    }
}
