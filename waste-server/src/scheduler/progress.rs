//! Telling the log how far a long prompt has come, and how long it has yet to go.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// The time between two lines about one prompt.
const INTERVAL: Duration = Duration::from_secs(30);

/// The progress of one prompt.
pub(super) struct PrefillProgress {
    tokens: usize,
    /// The time of the last line or of the start, and the tokens that were done then.
    last: Cell<(Instant, f64)>,
}

impl PrefillProgress {
    /// Starts on a prompt of so many `tokens`, of which `done` need no computing.
    pub fn start(tokens: usize, done: usize, now: Instant) -> Self {
        Self { tokens, last: Cell::new((now, done as f64)) }
    }

    /// The line that is due, if any is. The time left follows from the rate since the last line, as a
    /// prompt slows down while it grows.
    pub fn line(&self, done: f64, now: Instant) -> Option<String> {
        let ((since, before), tokens) = (self.last.get(), self.tokens as f64);
        if now - since < INTERVAL || done <= before || done >= tokens {
            return None;
        }
        self.last.set((now, done));
        let rate = (done - before) / (now - since).as_secs_f64();
        let left = match ((tokens - done) / rate).ceil() as u64 {
            seconds @ ..100 => format!("{seconds} s"),
            seconds => format!("{} min", seconds.div_ceil(60)),
        };
        let percent = (100.0 * done / tokens) as u32;
        Some(format!("prompt {tokens}: {percent}% computed, {rate:.1} tokens/s, about {left} left"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_comes_now_and_then_with_the_time_left_at_the_latest_rate() {
        let start = Instant::now();
        let progress = PrefillProgress::start(20_000, 2000, start);
        let line = |done, seconds| progress.line(done, start + Duration::from_secs(seconds));
        assert_eq!(line(4000.0, 29), None);
        assert_eq!(
            line(5000.0, 30).unwrap(),
            "prompt 20000: 25% computed, 100.0 tokens/s, about 3 min left"
        );
        assert_eq!([line(6000.0, 40), line(5000.0, 70)], [None, None]);
        assert!(line(19_000.0, 310).unwrap().ends_with("50.0 tokens/s, about 20 s left"));
    }
}
