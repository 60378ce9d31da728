//! How far a batch has come.

use std::time::Duration;

/// How far a batch has come. It counts only the lines of its shard, and no blank ones.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Status {
    /// All lines.
    pub lines: u64,
    /// The lines that have an answer, from this run or an earlier one.
    pub answered: u64,
    /// The lines that have an error row, from this run or an earlier one.
    pub refused: u64,
    /// The lines that had their row before this run.
    pub earlier: u64,
    /// The lines whose unfinished replies an earlier run has saved, and this one goes on from.
    pub resumed_lines: u64,
    /// The lines on which the engine has failed in this run. They have no row, so the next run tries
    /// them again.
    pub failed: u64,
    /// The replies that are being computed now.
    pub running: u64,
    /// The tokens in the prompts that this run has begun.
    pub prompt_tokens: u64,
    /// Those of `prompt_tokens` that were reused, as from a prefix that prompts share.
    pub cached_tokens: u64,
    /// The tokens that this run has generated.
    pub reply_tokens: u64,
    /// The tokens of unfinished replies that this run has taken over from an earlier one.
    pub resumed_tokens: u64,
    /// The time since this run started, without that of loading the model.
    pub elapsed: Duration,
    /// An estimate of the share of the work that is done, from 0 to 1. It counts unfinished replies.
    pub fraction: f64,
    /// An estimate of the time left, once a pass has been timed.
    pub time_left: Option<Duration>,
    /// Whether the estimates take every reply to reach its limit, since none has yet ended sooner.
    pub assumes_limits: bool,
}

impl Status {
    /// The lines that have no row.
    pub fn remaining(&self) -> u64 {
        self.lines - self.answered - self.refused
    }

    /// The share of all lines that is done, once this run has done a `share` of its own work.
    pub(super) fn fraction_with(&self, share: f64) -> f64 {
        let done = self.earlier as f64 + share * (self.lines - self.earlier) as f64;
        if self.remaining() == 0 { 1.0 } else { done / self.lines as f64 }
    }
}
