//! One session's part of a forward pass.

use std::ops::Range;
use std::path::Path;

use super::Session;

/// Which tokens of a [`Segment`] need logits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Logits {
    /// None of them.
    None,
    /// The last, which [`Session::logits`] then returns.
    #[default]
    Last,
    /// All, which go to [`Observer::logits`](crate::Observer::logits). The session keeps the last.
    All,
}

/// New tokens for one session, as part of a [forward pass](crate::Model::forward).
#[derive(Debug)]
#[must_use]
pub struct Segment<'a> {
    pub(crate) session: &'a mut Session,
    pub(crate) tokens: &'a [u32],
    pub(crate) logits: Logits,
    pub(crate) pausable: bool,
    /// If this names a file, a paused pass is kept in its folder and not in memory.
    pub(crate) pause_beside: Option<&'a Path>,
    /// The length of the prompt of which it is one batch, or 0. It gets the arithmetic of that prompt.
    pub(crate) prompt_tokens: usize,
    /// Only a draft has this, and it is alone in its pass. The pass records here the inputs of the
    /// recurrent layers, so that the tokens which stand can be replayed.
    pub(crate) replay_log: Option<&'a mut [f32]>,
}

impl<'a> Segment<'a> {
    /// Appends `tokens` to `session`, with logits for the last.
    pub fn new(session: &'a mut Session, tokens: &'a [u32]) -> Self {
        Self {
            session,
            tokens,
            logits: Logits::Last,
            pausable: false,
            pause_beside: None,
            prompt_tokens: 0,
            replay_log: None,
        }
    }

    /// Chooses which tokens get logits.
    pub fn logits(self, logits: Logits) -> Self {
        Self { logits, ..self }
    }

    /// Lets a cancelled pass keep the layers that it has done, if all its segments allow that and fit
    /// in one batch. It holds [`Plan::paused_token_bytes`](crate::Plan::paused_token_bytes) for
    /// each token meanwhile.
    ///
    /// A later pass goes on from there if each of its segments is pausable and repeats the tokens
    /// that its session has [paused](Session::paused), all at one layer. Any other starts over.
    pub fn pausable(self, pausable: bool) -> Self {
        Self { pausable, ..self }
    }

    /// The tokens that get logits.
    pub(crate) fn wanted(&self) -> Range<usize> {
        let end = self.tokens.len();
        match self.logits {
            Logits::None => end..end,
            Logits::Last => end - 1..end,
            Logits::All => 0..end,
        }
    }

    pub(crate) fn commit(&mut self) {
        self.session.commit(self.tokens, self.logits);
    }
}
