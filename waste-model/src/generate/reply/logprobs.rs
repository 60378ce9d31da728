//! Delivering the log probability of each token together with its text.

use std::collections::VecDeque;

use crate::generate::output::ScoredToken;

/// Holds the scores of tokens until the text in which they begin is released. The scores of thoughts,
/// tool calls and markup are dropped.
#[derive(Default)]
pub(super) struct LogprobQueue {
    /// Tokens that have given no output yet, so that it is unknown what they belong to.
    unplaced: Vec<Unplaced>,
    /// Tokens of the text that has not been released.
    placed: VecDeque<Placed>,
    /// The length of the reply's text so far, including what is held back.
    text_len: usize,
}

struct Unplaced {
    score: ScoredToken,
    /// The number of bytes in the token.
    len: usize,
}

struct Placed {
    score: ScoredToken,
    /// The offset in the reply's text at which the token begins.
    start: usize,
}

impl LogprobQueue {
    /// Adds the score of a token that is `len` bytes long.
    pub fn push(&mut self, score: ScoredToken, len: usize) {
        self.unplaced.push(Unplaced { score, len });
    }

    /// Records that the unplaced tokens have become `len` more bytes of text.
    pub fn place_in_text(&mut self, len: usize) {
        let mut start = self.text_len;
        self.text_len += len;
        let last_byte = self.text_len.saturating_sub(1);
        for Unplaced { score, len } in self.unplaced.drain(..) {
            self.placed.push_back(Placed { score, start: start.min(last_byte) });
            start += len;
        }
    }

    /// Records that the unplaced tokens are not part of the text.
    pub fn drop_unplaced(&mut self) {
        self.unplaced.clear();
    }

    /// Removes the scores of the tokens that begin in the first `len` bytes of the text.
    pub fn release(&mut self, len: usize) -> impl Iterator<Item = ScoredToken> {
        let count = self.placed.partition_point(|token| token.start < len);
        self.placed.drain(..count).map(|token| token.score)
    }
}
