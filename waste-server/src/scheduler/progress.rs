//! Telling the log, and the clients that watch, how far each reply has come and how long its prompt has
//! yet to go.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};

use waste_model::{PrefillCost, TimeLeft};

use super::Scheduler;
use super::submission::ReplyHandle;
use crate::api::{ReplyProgress, ReplyStage};
use crate::shared::Shared;

/// The time between two lines about one prompt.
const INTERVAL: Duration = Duration::from_secs(30);

/// The progress of one prompt.
pub(super) struct PrefillProgress {
    tokens: usize,
    /// The time of the last line or of the start, and the tokens that were done then.
    last: Cell<(Instant, f64)>,
    /// The tokens times layers that were done at the last report of a pass, and the time when they were.
    reached: Cell<Option<(usize, Instant)>>,
    /// It is kept only for a client that watches.
    time_left: RefCell<Option<TimeLeft>>,
}

impl PrefillProgress {
    /// Starts on a prompt of so many `tokens`, of which `done` need no computing.
    pub fn start(tokens: usize, done: usize, now: Instant) -> Self {
        let last = Cell::new((now, done as f64));
        Self { tokens, last, reached: Cell::default(), time_left: RefCell::default() }
    }

    /// The line that is due, if any is. The time left follows from the rate since the last line, as a
    /// prompt slows down while it grows.
    fn line(&self, done: f64, now: Instant) -> Option<String> {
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

/// The part of a prompt that is in a pass.
pub(super) struct PromptChunk {
    pub handle: ReplyHandle,
    pub progress: Rc<PrefillProgress>,
    pub positions: Range<usize>,
}

impl PromptChunk {
    /// Reports that the chunk has been through so many layers.
    pub fn reach_layer(&self, shared: &Shared, layer: usize) {
        let Self { handle, progress, positions } = self;
        let (layers, now) = (shared.layers(), Instant::now());
        let units = positions.start * layers + positions.len() * layer;
        if shared.settings.log
            && let Some(line) = progress.line(units as f64 / layers as f64, now)
        {
            tracing::info!("{line}");
        }

        // A layer's time includes that of the other work since the last one, as the client's wait does.
        let layer_time = match progress.reached.get() {
            Some((before, _)) if before == units => return,
            Some((before, since)) if before + positions.len() == units => Some(now - since),
            // This is the first pass, or one that starts again after a failure.
            _ => None,
        };
        progress.reached.set(Some((units, now)));
        if layer_time.is_some() {
            shared.metrics.prompt_token_layers.add(positions.len());
        }
        handle.report(|ReplyProgress { stage, .. }| {
            let mut estimate = progress.time_left.borrow_mut();
            if let Some((estimate, time)) = estimate.as_mut().zip(layer_time) {
                estimate.add_layer(positions.len() as u64, time);
            } else {
                let rest = positions.start..progress.tokens;
                *estimate = Some(TimeLeft::new(PrefillCost::of(&shared.model), rest, layer));
            }
            if let ReplyStage::Prefill { done, cached, time_left, .. } = stage {
                *done = (units / layers).max(*cached);
                *time_left = estimate.as_ref().and_then(TimeLeft::estimate);
            }
        });
    }
}

impl ReplyHandle {
    /// Changes what a client that watches knows of the reply. It is woken only by a new stage.
    fn report(&self, change: impl FnOnce(&mut ReplyProgress)) {
        if let Some(sender) = &self.submission.progress {
            sender.send_if_modified(|progress| {
                let before = progress.stage;
                change(progress);
                progress.stage != before
            });
        }
    }

    /// Reports one more token of the reply.
    pub fn report_token(&self) {
        self.report(|progress| {
            (progress.stage, progress.tokens) = (ReplyStage::Generating, progress.tokens + 1);
            if let Some(first) = self.submission.first_token.get() {
                (progress.timed_tokens, progress.time) =
                    (progress.timed_tokens + 1, first.elapsed());
            }
        });
    }
}

impl Scheduler<'_> {
    /// Reports the place of each reply in the queue, and the start of each prompt.
    pub(super) fn report_stages(&self) {
        let set_aside = self.set_aside.iter().map(|reply| &reply.choice.handle);
        let queue = set_aside.chain(self.waiting.iter().map(|waiting| &waiting.handle));
        for (ahead, handle) in queue.enumerate() {
            handle.report(|progress| progress.stage = ReplyStage::Queued { ahead });
        }
        for job in self.jobs.iter().filter(|job| job.is_prefilling) {
            job.choice.handle.report(|ReplyProgress { stage, .. }| {
                if !matches!(stage, ReplyStage::Prefill { .. }) {
                    let (total, cached) = (job.progress.tokens, job.cached);
                    *stage = ReplyStage::Prefill { done: cached, total, cached, time_left: None };
                }
            });
        }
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
