//! The thread that runs the model for all requests.

mod admit;
mod choice;
mod claims;
mod interrupted;
mod job;
mod pass;
mod reader;
mod saving;
mod submission;
mod writers;

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::Receiver;

use axum::http::StatusCode;
use waste_model::{Drafter, Error, Logits, Prefixes};

use self::admit::Waiting;
use self::claims::{Claim, can_finish};
use self::interrupted::Leftovers;
use self::job::Job;
use self::saving::{Ending, Retired};
use self::submission::ReplyHandle;
pub(crate) use self::submission::Submission;
pub(crate) use self::writers::Writers;
use crate::api::{ApiError, ReplyEvent};
use crate::shared::Shared;

/// A long reply is saved this often, since its client's copy may part from it anywhere.
const REPLY_INTERVAL: usize = 512;

pub(crate) struct Scheduler<'a> {
    shared: &'a Shared,
    waiting: VecDeque<Waiting>,
    /// From the oldest on.
    jobs: Vec<Job<'a>>,
    prefixes: Prefixes,
    leftovers: Leftovers,
    retired: Vec<Retired>,
    /// The bytes that those four share.
    capacity: u64,
    writers: Writers,
    endings: Vec<Ending>,
    /// For a reply that runs alone. Replies that share a pass already share its reads.
    drafter: Option<Drafter>,
    arrivals: u64,
    jobs_started: u64,
    passes: u64,
    /// Whether an image, rather than a long prompt, is next when both are ready.
    is_image_next: bool,
    /// The seconds that long prompts have had more than the other replies.
    lead: f64,
}

impl<'a> Scheduler<'a> {
    pub fn new(shared: &'a Shared, prefixes: Prefixes, capacity: u64, writers: Writers) -> Self {
        let (waiting, jobs, leftovers) = Default::default();
        Self {
            shared,
            waiting,
            jobs,
            prefixes,
            leftovers,
            retired: Vec::new(),
            capacity,
            writers,
            endings: Vec::new(),
            drafter: Drafter::new(&shared.model).ok(),
            arrivals: 0,
            jobs_started: 0,
            passes: 0,
            is_image_next: true,
            lead: 0.0,
        }
    }

    pub fn run(mut self, inbox: Receiver<Option<Submission>>) {
        let mut has_worked = false;
        while !self.shared.is_stopping.load(SeqCst) {
            self.publish();
            let is_idle = self.jobs.is_empty() && self.waiting.is_empty();
            let awaits_write = !has_worked && !self.writers.is_idle();
            let first = if is_idle || awaits_write { inbox.recv().ok() } else { None };
            self.shared.has_news.store(false, SeqCst);
            for submission in first.into_iter().chain(inbox.try_iter()).flatten().map(Rc::new) {
                let handles = (0..submission.request.choices)
                    .map(|index| ReplyHandle { submission: submission.clone(), index });
                self.arrivals += 1;
                self.waiting.extend(handles.map(|handle| Waiting {
                    handle,
                    arrival: self.arrivals,
                    key: None,
                }));
            }
            while let Some(write) = self.writers.try_take() {
                self.finish_write(write);
            }
            self.drop_abandoned();
            self.admit();
            self.publish();
            has_worked = self.step();
        }
        drop(inbox);
        let handles = self.jobs.iter().map(|job| &job.choice.handle);
        let handles = handles.chain(self.waiting.iter().map(|waiting| &waiting.handle));
        handles.for_each(|handle| handle.send(Err(ApiError::stopping())));
        (0..self.jobs.len()).rev().for_each(|index| self.retire(index));
        while let Some(write) = self.writers.take() {
            self.finish_write(write);
        }
    }

    fn drop_abandoned(&mut self) {
        let before = self.waiting.len() + self.jobs.len();
        self.waiting.retain(|waiting| !waiting.handle.is_abandoned());
        while let Some(index) = self.jobs.iter().position(|job| job.choice.handle.is_abandoned()) {
            self.retire(index);
        }
        self.shared.metrics.abandoned.add(before - self.waiting.len() - self.jobs.len());
    }

    /// Takes a job as far as it can go without another pass. It may end.
    fn settle(&mut self, index: usize) {
        let job = &mut self.jobs[index];
        let (before, is_ready) = (job.choice.reply().len(), job.unseen() == 0);
        if let Some(logits) =
            job.session.logits().filter(|_| is_ready && job.choice.reason.is_none())
            && let Err(error) = job.choice.advance(logits)
        {
            return self.fail(index, &error);
        }
        self.conclude(index, before, is_ready);
    }

    /// Saves a job whose reply has grown from `before` tokens if that is due, and ends it if it is over.
    fn conclude(&mut self, index: usize, before: usize, is_ready: bool) {
        let job = &mut self.jobs[index];
        let tokens = job.choice.reply().len();
        let is_landmark = before / REPLY_INTERVAL != tokens / REPLY_INTERVAL;
        if (job.is_new && (is_ready || job.served > 0)) || is_landmark {
            let logits = if job.is_new { Logits::Last } else { Logits::None };
            self.save(index, logits);
        }
        let job = &mut self.jobs[index];
        job.is_new &= !is_ready;
        if let Some(reason) = job.choice.reason {
            let step = ReplyEvent::Finished {
                reason,
                completion_tokens: tokens,
                cached_tokens: job.cached,
            };
            self.endings.push(Ending { job: job.id, handle: job.choice.handle.clone(), step });
            self.retire(index);
            self.send_endings();
        }
    }

    fn fail(&mut self, index: usize, error: &Error) {
        self.report(&self.jobs[index].choice.handle, error);
        self.retire(index);
    }

    fn report(&self, handle: &ReplyHandle, error: &Error) {
        tracing::warn!("a request failed: {error}");
        self.shared.metrics.failed.add(1);
        handle.send(Err(match error {
            // A retry would fail in the same way.
            Error::Grammar { .. } => ApiError::new(StatusCode::BAD_REQUEST, error),
            _ => ApiError::engine(error),
        }));
    }

    fn held(&self) -> u64 {
        self.jobs.iter().map(|job| job.held).sum()
    }

    /// What each job has now, and may come to need.
    fn claims(&self) -> Vec<Claim> {
        let claim = |job: &Job| Claim { now: job.held, ..job.claim() };
        self.jobs.iter().map(claim).collect()
    }

    /// Gives a job the memory for its next pass, if it may have it.
    fn grant(&mut self, index: usize) -> bool {
        if self.jobs[index].session.is_lent() {
            return false;
        }
        let (wanted, held) = (self.jobs[index].claim(), self.jobs[index].held);
        let may_grow = || {
            let mut claims = self.claims();
            claims[index] = wanted;
            (index == 0 || can_finish(&claims, self.capacity))
                && !self.must_wait_for_writes(wanted.now - held)
        };
        let is_granted = wanted.now <= held || may_grow();
        if is_granted {
            self.jobs[index].held = wanted.now;
        }
        is_granted
    }

    /// Leaves to earlier work what the jobs and `more` bytes do not take.
    fn make_room(&mut self, more: u64) {
        let free = self.capacity.saturating_sub(self.held() + self.retired_bytes() + more);
        self.leftovers.shrink(free.saturating_sub(self.prefixes.pinned_bytes()));
        self.prefixes.set_memory(free - self.leftovers.bytes());
    }

    fn publish(&self) {
        let metrics = &self.shared.metrics;
        metrics.running.set(self.jobs.len() as u64);
        metrics.waiting.set(self.waiting.len() as u64);
        metrics.state_bytes.set(self.held() + self.retired_bytes() + self.leftovers.bytes());
        metrics.checkpoint_bytes.set(self.prefixes.memory_bytes());
        metrics.checkpoint_disk_bytes.set(self.prefixes.disk_bytes());
    }
}
