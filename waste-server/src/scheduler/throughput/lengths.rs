//! Learning how long the replies of a batch are.
//!
//! Most requests set a limit far above what they use, or none. Memory for every limit would let few
//! replies run together, and memory for too little would have many computed twice.

/// What is expected before any reply has ended.
const FIRST_GUESS: usize = 256;
/// After this many replies, all earlier ones count half, since a file may change its kind of line.
const HALF_LIFE: usize = 1024;

/// The lengths of the replies that have ended.
#[derive(Default)]
pub(in crate::scheduler) struct ReplyLengths {
    replies: usize,
    tokens: usize,
    /// How many of them ended before their limit.
    complete: usize,
    longest: usize,
}

impl ReplyLengths {
    /// Counts a reply that has ended. One that `was_cut` by its limit would have been longer.
    pub fn record(&mut self, tokens: usize, was_cut: bool) {
        self.replies += 1;
        self.tokens += tokens;
        self.complete += usize::from(!was_cut);
        self.longest = self.longest.max(tokens);
        if self.replies.is_multiple_of(HALF_LIFE) {
            (self.tokens, self.complete) = (self.tokens / 2, self.complete / 2);
        }
    }

    /// The mean length of a reply without a limit, given the lengths of those that are `running`.
    ///
    /// Short replies end first, so their own mean would be too low. This is the number of tokens that
    /// have been generated for each ending, which allows for replies that are unfinished or cut.
    pub fn expected(&self, running: impl Iterator<Item = usize>) -> usize {
        let (tokens, longest) = running
            .fold((self.tokens, self.longest), |(sum, longest), len| (sum + len, longest.max(len)));
        let mean = (tokens + FIRST_GUESS) / (self.complete + 1);
        mean.min(FIRST_GUESS.max(2 * longest))
    }
}

#[cfg(test)]
mod tests {
    use std::iter::{empty, repeat_n};

    use super::*;

    #[test]
    fn the_guess_follows_the_replies_and_allows_for_unfinished_ones() {
        let mut lengths = ReplyLengths::default();
        assert_eq!(lengths.expected(repeat_n(10, 100)), FIRST_GUESS);
        assert_eq!(lengths.expected(repeat_n(1000, 100)), 2000);
        (0..255).for_each(|_| lengths.record(20, false));
        assert_eq!(lengths.expected(empty()), 20);
        assert_eq!(lengths.expected(repeat_n(256, 80)), 100);
        (0..255).for_each(|_| lengths.record(20, true));
        assert_eq!(lengths.expected(empty()), 40);
        (0..8 * HALF_LIFE).for_each(|_| lengths.record(500, false));
        assert!((490..=510).contains(&lengths.expected(empty())));
    }
}
