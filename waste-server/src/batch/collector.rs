//! Collecting the replies of a run: their rows are written, and the unfinished ones are saved.

use std::ops::ControlFlow;
use std::panic::resume_unwind;
use std::time::{Duration, Instant};

use tokio::sync::mpsc::Receiver;
use tokio::task::{JoinError, JoinSet};
use tokio::time::{MissedTickBehavior, interval};

use super::estimate::Estimator;
use super::feeder::{Fed, Queued, Setback, Share};
use super::output::Output;
use super::partial::PartialReplies;
use super::row::{self, Fault};
use super::spool::Entry;
use super::stamp::Stamper;
use super::{Error, Status};
use crate::api::{self, FinishReason, Reply};
use crate::protocols::JsonParts;
use crate::scheduler::EventStream;
use crate::shared::Shared;

/// How often the caller is told the status, and asked whether to stop.
const WATCH_INTERVAL: Duration = Duration::from_millis(100);
/// How often new rows are synced, and the least time between two saves of the unfinished replies.
const SYNC_INTERVAL: Duration = Duration::from_secs(1);
/// The next save waits one more interval for so many saved tokens, which spares the disk.
const TOKENS_PER_INTERVAL: usize = 16 << 10;
/// So many bad lines, and so many failures, are named in the log.
const NAMED_LINES: u64 = 10;
/// A run gives up when the engine has failed on so many lines in a row, as when a drive is gone.
const MAX_FAILURES_IN_A_ROW: u64 = 1000;
/// The replies of so many failed lines are kept for the next run.
const MAX_KEPT_FAILURES: u64 = 1000;

/// A line whose replies have ended, or failed.
type Ended = (Box<Queued>, EventStream, api::Result<Vec<Reply>>);

/// The part of a run that is on the caller's thread.
pub(super) struct Collector<'a> {
    shared: &'a Shared,
    output: &'a mut Output,
    partial: &'a PartialReplies,
    stamper: &'a Stamper,
    shares: crossbeam_channel::Sender<Share>,
    status: Status,
    estimator: Estimator,
    /// A task for each line that the scheduler has.
    tasks: JoinSet<Ended>,
    started: Instant,
    synced: Instant,
    /// The lines whose rows have been written since then.
    unsynced: Vec<u64>,
    next_save: Instant,
    /// The tokens that this run had generated when the unfinished replies were last saved.
    saved_tokens: u64,
    has_save_failed: bool,
    named_refusals: u64,
    failures_in_a_row: u64,
}

impl<'a> Collector<'a> {
    /// The `shares` of the lines that are over go back to the feeder.
    pub fn new(
        shared: &'a Shared,
        output: &'a mut Output,
        partial: &'a PartialReplies,
        stamper: &'a Stamper,
        shares: crossbeam_channel::Sender<Share>,
        status: Status,
    ) -> Self {
        Self {
            shared,
            output,
            partial,
            stamper,
            shares,
            status,
            estimator: Estimator::default(),
            tasks: JoinSet::new(),
            started: Instant::now(),
            synced: Instant::now(),
            unsynced: Vec::new(),
            next_save: Instant::now() + SYNC_INTERVAL,
            saved_tokens: 0,
            has_save_failed: false,
            named_refusals: 0,
            failures_in_a_row: 0,
        }
    }

    /// Takes lines from the feeder until all are over, `watch` breaks, or too many have failed.
    pub async fn collect(
        &mut self,
        mut inbox: Receiver<Fed>,
        watch: &mut dyn FnMut(&Status) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let (mut clock, mut is_feeding) = (interval(WATCH_INTERVAL), true);
        clock.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while (is_feeding || !self.tasks.is_empty())
            && self.failures_in_a_row < MAX_FAILURES_IN_A_ROW
        {
            tokio::select! {
                biased;
                _ = clock.tick() => {
                    self.tick()?;
                    if watch(&self.status).is_break() {
                        break;
                    }
                }
                Some(ended) = self.tasks.join_next() => self.end(ended)?,
                fed = inbox.recv(), if is_feeding => match fed {
                    Some(Fed::Queued(queued, events)) => self.begin(queued, events),
                    Some(Fed::NotQueued(entry, setback)) => self.set_back(&entry, setback)?,
                    None => is_feeding = false,
                },
            }
        }
        Ok(())
    }

    /// Writes the rows of the replies that ended before the scheduler stopped.
    pub async fn drain(&mut self) -> Result<(), Error> {
        while let Some(ended) = self.tasks.join_next().await {
            self.end(ended)?;
        }
        self.sync()
    }

    /// How far the run has come, once the scheduler has ended.
    pub fn into_status(mut self) -> Status {
        self.update_status();
        Status { running: 0, time_left: None, ..self.status }
    }

    fn begin(&mut self, queued: Box<Queued>, mut events: EventStream) {
        self.estimator.begin(queued.entry.line, queued.work.clone());
        self.tasks.spawn(async move {
            let replies = events.collect().await;
            (queued, events, replies)
        });
    }

    fn end(&mut self, ended: Result<Ended, JoinError>) -> Result<(), Error> {
        let (queued, events, replies) =
            ended.unwrap_or_else(|error| resume_unwind(error.into_panic()));
        let Queued { entry, encoder, conventions, share, .. } = *queued;
        let is_early = |reply: &&Reply| reply.finish_reason != Some(FinishReason::Length);
        self.estimator.end(entry.line, replies.iter().flatten().filter(is_early).count());
        match replies {
            Ok(replies) => {
                self.write(&entry, Ok(encoder(events.state(), replies)))?;
                self.status.answered += 1;
                self.failures_in_a_row = 0;
            }
            Err(error) => self.set_back(&entry, Setback::of(error, conventions))?,
        }
        // The feeder is gone once it has queued the last line.
        let _ = self.shares.send(share);
        Ok(())
    }

    fn set_back(&mut self, entry: &Entry, setback: Setback) -> Result<(), Error> {
        let line = entry.line;
        match setback {
            Setback::Refused(fault) => {
                if self.named_refusals < NAMED_LINES {
                    self.named_refusals += 1;
                    tracing::warn!("line {line}: {}", fault.message);
                }
                self.write(entry, Err(fault))?;
                self.status.refused += 1;
            }
            Setback::Failed(reason) => {
                if self.status.failed < NAMED_LINES {
                    tracing::warn!("line {line} is left for the next run: {reason}");
                } else if self.status.failed >= MAX_KEPT_FAILURES {
                    self.partial.forget(line);
                }
                self.status.failed += 1;
                self.failures_in_a_row += 1;
            }
            Setback::Stopped => {}
        }
        Ok(())
    }

    fn write(&mut self, entry: &Entry, body: Result<JsonParts, Fault>) -> Result<(), Error> {
        self.output.append(|file| row::write(file, self.stamper, entry, body))?;
        if entry.fault.is_none() {
            self.unsynced.push(entry.line);
        }
        Ok(())
    }

    fn tick(&mut self) -> Result<(), Error> {
        self.update_status();
        if self.synced.elapsed() >= SYNC_INTERVAL {
            self.sync()?;
        }
        if Instant::now() >= self.next_save && self.status.reply_tokens > self.saved_tokens {
            self.save();
        }
        Ok(())
    }

    /// Puts the new rows on the disk. Only then are the tokens of their replies no longer needed.
    fn sync(&mut self) -> Result<(), Error> {
        self.output.sync()?;
        self.unsynced.drain(..).for_each(|line| self.partial.forget(line));
        self.synced = Instant::now();
        Ok(())
    }

    /// Saves the unfinished replies. If that fails, the rows may still fit, so the batch goes on.
    pub fn save(&mut self) {
        let tokens = self.partial.save(self.stamper).unwrap_or_else(|error| {
            if !std::mem::replace(&mut self.has_save_failed, true) {
                tracing::warn!("the unfinished replies cannot be saved: {error}");
            }
            0
        });
        self.saved_tokens = self.status.reply_tokens;
        self.next_save = Instant::now() + SYNC_INTERVAL * (1 + tokens / TOKENS_PER_INTERVAL) as u32;
    }

    fn update_status(&mut self) {
        let (status, metrics) = (&mut self.status, &self.shared.metrics);
        status.running = metrics.running.get();
        status.cached_tokens = metrics.cached_tokens.get();
        status.prompt_tokens = metrics.prompt_tokens.get();
        status.elapsed = self.started.elapsed();
        let pass_tokens = metrics.pass_tokens.get();
        status.fraction = status.fraction_with(0.0);
        self.estimator.update(status, pass_tokens);
    }
}
