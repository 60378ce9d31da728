//! The scores of recent prompts.
//!
//! The prefix cache holds no logits of the tokens inside a prompt. So a prompt that is scored can
//! start from a checkpoint only as far as its scores are known. A benchmark sends the same question
//! with each of its choices, and the same examples before each question.

use std::collections::HashMap;

use waste_model::{PrefixKey, ScoredToken};

/// The scores of tokens, each under the digest of the prompt up to and including it.
type Scores = HashMap<[u8; 16], ScoredToken>;

/// Keeps the scores that were used last, in two generations. When the newer is full, the older goes.
pub(super) struct ScoreCache {
    newer: Scores,
    older: Scores,
    newer_bytes: usize,
    limit: usize,
}

impl ScoreCache {
    /// An empty cache that takes at most `limit` bytes.
    pub fn new(limit: usize) -> Self {
        Self { newer: Scores::new(), older: Scores::new(), newer_bytes: 0, limit }
    }

    /// Lets it take up to `limit` bytes, which are no fewer than before.
    pub fn raise_limit(&mut self, limit: usize) {
        self.limit = limit;
    }

    /// Keeps the score of the token at `position` of `key`.
    pub fn insert(&mut self, key: &PrefixKey, position: usize, score: ScoredToken) {
        // A table that has just grown has more than two slots for each entry.
        let bytes = 144 + 8 * score.top.len();
        if self.newer_bytes + bytes > self.limit / 2 {
            (self.older, self.newer_bytes) = (std::mem::take(&mut self.newer), 0);
        }
        self.newer_bytes += bytes;
        self.newer.insert(key.digest(position + 1), score);
    }

    /// The scores of as many tokens as are known with so many `alternatives`, from the second token of
    /// `key` on.
    pub fn recall(&mut self, key: &PrefixKey, alternatives: usize) -> Vec<ScoredToken> {
        let find = |position: usize| {
            let digest = key.digest(position + 1);
            let found = [&self.newer, &self.older].into_iter().filter_map(|all| all.get(&digest));
            let mut score = found.max_by_key(|score| score.top.len())?.clone();
            let has_enough = score.top.len() >= alternatives;
            score.top.truncate(alternatives);
            score.top.shrink_to_fit();
            has_enough.then_some(score)
        };
        let scores: Vec<_> = (1..key.tokens().len()).map_while(find).collect();
        for (position, score) in (1..).zip(&scores) {
            if !self.newer.contains_key(&key.digest(position + 1)) {
                self.insert(key, position, score.clone());
            }
        }
        scores
    }
}
