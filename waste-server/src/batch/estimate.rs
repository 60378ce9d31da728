//! Estimating the time left, from tokens and not from lines.
//!
//! The replies of a wave end together, perhaps after hours, so a count of lines says nothing until
//! then. Instead the tokens of prompts and of replies that are still to come are estimated, and each
//! kind is priced at what it has cost so far.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::Status;
use crate::prepare::{PreparedRequest, TokenLog};

/// What one line asks of the model.
#[derive(Clone)]
pub(super) struct Work {
    /// The tokens of the prompts of all its replies.
    prompt_tokens: usize,
    replies: usize,
    /// The most tokens in all of those together.
    limit: usize,
    /// The tokens that they have from an earlier run.
    resumed: usize,
    log: Arc<TokenLog>,
}

impl Work {
    pub fn of(request: &PreparedRequest, log: Arc<TokenLog>) -> Self {
        let limit: usize = request.prompts.iter().map(|prompt| prompt.max_tokens).sum();
        Self {
            prompt_tokens: request.choices * request.prompt_tokens(),
            replies: request.replies(),
            limit: request.choices * limit,
            resumed: log.tokens(),
            log,
        }
    }
}

/// The tokens of one kind that have been computed, and the time that they took.
#[derive(Clone, Copy, Default)]
struct Spent {
    tokens: f64,
    seconds: f64,
}

impl Spent {
    fn per_token(self) -> Option<f64> {
        (self.tokens > 0.0).then(|| self.seconds / self.tokens)
    }
}

/// Follows one run.
#[derive(Default)]
pub(super) struct Estimator {
    /// The lines that the scheduler has, by their numbers.
    queued: BTreeMap<u64, Work>,
    /// The number of lines that it has been given. The next four are sums over those.
    begun: usize,
    prompt_tokens: usize,
    replies: usize,
    limit: usize,
    resumed: usize,
    /// The tokens of the replies that are over.
    ended_tokens: usize,
    /// The replies that have ended before their limit.
    early_ends: usize,
    prefill: Spent,
    decode: Spent,
    /// When the counts of tokens last changed.
    changed: Duration,
}

impl Estimator {
    pub fn begin(&mut self, line: u64, work: Work) {
        self.begun += 1;
        self.prompt_tokens += work.prompt_tokens;
        self.replies += work.replies;
        self.limit += work.limit;
        self.resumed += work.resumed;
        self.queued.insert(line, work);
    }

    /// Records that a line is over, and how many of its replies ended before their limit.
    pub fn end(&mut self, line: u64, early_ends: usize) {
        self.ended_tokens += self.queued.remove(&line).map_or(0, |work| work.log.tokens());
        self.early_ends += early_ends;
    }

    /// Fills in the estimates and the replies' tokens in a `status` that is otherwise up to date.
    /// `pass_tokens` have been through the model.
    pub fn update(&mut self, status: &mut Status, pass_tokens: u64) {
        let lengths: Vec<_> = self.queued.values().map(|work| work.log.tokens()).collect();
        let tokens = self.ended_tokens + lengths.iter().sum::<usize>();
        status.reply_tokens = (tokens - self.resumed) as u64;
        status.resumed_tokens = self.resumed as u64;
        status.assumes_limits = self.early_ends == 0;
        self.account(pass_tokens as f64, status.reply_tokens as f64, status.elapsed);
        let Some(prefill_cost) = self.prefill.per_token().or(self.decode.per_token()) else {
            return;
        };
        let decode_cost = self.decode.per_token().unwrap_or(prefill_cost);

        // Short replies end first, so the mean of those that have ended is too low. The chance of
        // ending at each token has no such bias, since it counts the unfinished ones too.
        let chance = self.early_ends as f64 / tokens.max(1) as f64;
        let expected = |limit: usize, replies: usize| match chance > 0.0 {
            true => replies as f64 * -(-chance * limit as f64 / replies as f64).exp_m1() / chance,
            false => limit as f64,
        };
        let left =
            |(work, &len): (&Work, &usize)| expected(work.limit.saturating_sub(len), work.replies);
        // The lines that have not been read are taken to be like the others.
        let unread = status.remaining().saturating_sub(status.failed + lengths.len() as u64);
        let unread = unread as f64 / self.begun.max(1) as f64;
        let to_decode = self.queued.values().zip(&lengths).map(left).sum::<f64>()
            + unread * expected(self.limit, self.replies.max(1));
        let not_begun = (1.0 + unread) * self.prompt_tokens as f64 - status.prompt_tokens as f64;
        let computed = (status.prompt_tokens.saturating_sub(status.cached_tokens)) as f64;
        let unshared = computed / status.prompt_tokens.max(1) as f64;
        // The last token of a prompt is counted as that of a reply, which it gives.
        let begun_left = computed + self.resumed as f64 - self.prefill.tokens - self.begun as f64;
        let to_prefill = not_begun.max(0.0) * unshared + begun_left.max(0.0);

        let seconds = to_prefill * prefill_cost + to_decode * decode_cost;
        let spent = self.changed.as_secs_f64();
        status.fraction = status.fraction_with(spent / (spent + seconds).max(f64::MIN_POSITIVE));
        status.time_left = Duration::try_from_secs_f64(seconds).ok();
    }

    /// Divides the time since the counts last changed between the tokens that have come since.
    fn account(&mut self, pass_tokens: f64, reply_tokens: f64, elapsed: Duration) {
        let decoded = reply_tokens - self.decode.tokens;
        let prefilled = (pass_tokens - reply_tokens - self.prefill.tokens).max(0.0);
        if decoded + prefilled > 0.0 {
            let per_token = (elapsed - self.changed).as_secs_f64() / (decoded + prefilled);
            for (spent, tokens) in [(&mut self.prefill, prefilled), (&mut self.decode, decoded)] {
                spent.tokens += tokens;
                spent.seconds += tokens * per_token;
            }
            self.changed = elapsed;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Four waves of 100 replies. Their prompts take a minute, and each of their 50 tokens ten seconds.
    #[test]
    fn the_time_left_is_known_long_before_the_first_wave_ends() {
        let mut status = Status { lines: 400, prompt_tokens: 3000, ..Status::default() };
        let mut estimator = Estimator::default();
        let logs = [(); 100].map(|()| Arc::new(TokenLog::new(vec![Vec::new()])));
        for (line, log) in (1..).zip(logs.clone()) {
            let work = Work { prompt_tokens: 30, replies: 1, limit: 50, resumed: 0, log };
            estimator.begin(line, work);
        }
        estimator.update(&mut status, 0);
        assert_eq!(status.time_left, None);
        for tokens in 1..=10 {
            logs.iter().for_each(|log| log.update(0, &vec![7; tokens as usize]));
            status.elapsed = Duration::from_secs(60 + 10 * (tokens - 1));
            estimator.update(&mut status, 3000 + 100 * (tokens - 1));
        }
        let (whole, left) = (4.0 * (60.0 + 490.0), status.time_left.unwrap().as_secs_f64());
        assert!((left / (whole - 150.0) - 1.0).abs() < 0.1, "{left}");
        assert!((status.fraction - 150.0 / whole).abs() < 0.01 && status.assumes_limits);

        // Half of the replies end here, so the others are unlikely to reach their limit.
        (1..=50).for_each(|line| estimator.end(line, 1));
        status.answered = 50;
        estimator.update(&mut status, 3900);
        assert!(status.time_left.unwrap().as_secs_f64() < left / 2.0 && !status.assumes_limits);
    }
}
