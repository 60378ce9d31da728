//! The thread that runs the model for all requests, with continuous batching.
//!
//! Each turn of its loop takes in new requests, starts the replies that there is room for (`admit`),
//! and runs one forward pass (`pass`). It knows nothing of HTTP or of wire protocols.
//! A batch has rules of its own for both (`throughput`).

mod admit;
mod choice;
mod claims;
mod echo;
mod events;
mod handle;
mod interrupted;
mod job;
mod pass;
mod progress;
mod room;
mod saving;
mod score_cache;
mod set_aside;
mod submission;
mod throughput;
mod writers;

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;

use crossbeam_channel::{Receiver, Select};
use waste_model::{Drafter, Error, Loan, Logits, Prefixes};

use self::admit::WaitingReply;
pub(crate) use self::events::EventStream;
pub(crate) use self::handle::{RequestQueue, spawn};
use self::interrupted::InterruptedWork;
use self::job::Job;
use self::saving::{PendingFinish, RetiredJob};
use self::score_cache::ScoreCache;
use self::set_aside::SetAsideReply;
use self::submission::{ReplyHandle, Submission};
use self::throughput::Throughput;
use self::writers::Writers;
use crate::api::{ApiError, ErrorKind, FinishReason, ReplyEvent};
use crate::memory::{Purpose, StateMemory};
use crate::shared::Shared;

/// A long reply is saved this often, since the copy that its client sends back may differ anywhere.
const SAVE_INTERVAL_TOKENS: usize = 512;

/// The queued and running replies, and the state that is kept for reuse.
struct Scheduler<'a> {
    shared: &'a Shared,
    waiting: VecDeque<WaitingReply>,
    /// The running replies, starting with the oldest.
    jobs: Vec<Job<'a>>,
    /// The replies that have given up their sessions, starting with the oldest. All are newer than `jobs`.
    set_aside: VecDeque<SetAsideReply<'a>>,
    prefixes: Prefixes,
    scores: ScoreCache,
    interrupted: InterruptedWork,
    retired: Vec<RetiredJob>,
    /// What `jobs`, `set_aside`, `prefixes`, `interrupted` and `retired` share.
    memory: StateMemory,
    /// What the replies have borrowed besides their sessions.
    loan: Loan,
    /// For how many more tokens of other replies the checkpoints of a long prompt may exceed their share.
    long_prompt_credit: usize,
    writers: Writers,
    pending_finishes: Vec<PendingFinish>,
    /// Drafts tokens for a reply that runs alone. Replies in a shared pass already share their reads.
    drafter: Option<Drafter>,
    arrivals: u64,
    jobs_started: u64,
    passes: u64,
    /// Whether an image, rather than a long prompt, is next when both are ready.
    is_image_next: bool,
    /// How many more seconds prefill has had than decoding.
    prefill_lead: f64,
    /// Only a batch uses this.
    throughput: Throughput,
}

impl<'a> Scheduler<'a> {
    fn new(shared: &'a Shared, prefixes: Prefixes, memory: StateMemory, writers: Writers) -> Self {
        let (waiting, jobs, interrupted) = Default::default();
        Self {
            shared,
            waiting,
            jobs,
            set_aside: VecDeque::new(),
            prefixes,
            scores: ScoreCache::new(shared.request_memory.covered(Purpose::Scores)),
            interrupted,
            retired: Vec::new(),
            memory,
            loan: shared.model.borrow(0),
            long_prompt_credit: 0,
            writers,
            pending_finishes: Vec::new(),
            drafter: Drafter::new(&shared.model).ok(),
            arrivals: 0,
            jobs_started: 0,
            passes: 0,
            is_image_next: true,
            prefill_lead: 0.0,
            throughput: Throughput::default(),
        }
    }

    /// Serves the requests from `inbox` until the server stops, and then saves what was computed.
    fn run(mut self, inbox: Receiver<Submission>, stop: &Receiver<()>) {
        let mut has_worked = false;
        while !self.shared.is_stopping.load(SeqCst) {
            self.shared.request_memory.cover(Purpose::Replies, self.shared.replies.bytes());
            self.update_metrics();
            let is_idle =
                self.jobs.is_empty() && self.set_aside.is_empty() && self.waiting.is_empty();
            let awaits_write = !has_worked && !self.writers.is_idle();
            if is_idle || awaits_write {
                self.wait(&inbox, stop);
            }
            self.shared.has_new_work.store(false, SeqCst);
            let arrivals = self.arrivals;
            inbox.try_iter().for_each(|submission| self.enqueue(submission));
            if self.is_batch() && self.arrivals > arrivals {
                self.gather(&inbox);
            }
            while let Some(write) = self.writers.try_take() {
                self.finish_write(write);
            }
            self.drop_abandoned();
            has_worked = if self.is_batch() {
                self.advance_batch()
            } else {
                self.admit();
                self.update_metrics();
                self.report_stages();
                self.step()
            };
        }
        drop(inbox);
        let handles = self.jobs.iter().map(|job| &job.choice.handle);
        let handles = handles.chain(self.set_aside.iter().map(|reply| &reply.choice.handle));
        let handles = handles.chain(self.waiting.iter().map(|waiting| &waiting.handle));
        handles.for_each(|handle| handle.send(Err(ApiError::stopping())));
        self.drop_set_aside(true);
        (0..self.jobs.len()).rev().for_each(|index| self.retire(index));
        while let Some(write) = self.writers.take() {
            self.finish_write(write);
        }
    }

    fn is_batch(&self) -> bool {
        self.shared.settings.is_batch
    }

    /// Puts the replies to a request at the end of the queue.
    fn enqueue(&mut self, submission: Submission) {
        let submission = Rc::new(submission);
        self.arrivals += 1;
        for index in 0..submission.request.replies() {
            let handle = ReplyHandle { submission: submission.clone(), index };
            if self.is_batch() {
                self.throughput.prompts.insert(&handle);
            }
            self.waiting.push_back(WaitingReply { handle, arrival: self.arrivals, key: None });
        }
    }

    /// Sleeps until a request arrives, a write ends or the server stops.
    fn wait(&self, inbox: &Receiver<Submission>, stop: &Receiver<()>) {
        let mut select = Select::new();
        select.recv(inbox);
        select.recv(stop);
        if !self.writers.is_idle() {
            select.recv(self.writers.finished());
        }
        select.ready();
    }

    /// Removes the replies whose clients have left.
    fn drop_abandoned(&mut self) {
        let before = self.waiting.len() + self.jobs.len();
        self.waiting.retain(|waiting| !waiting.handle.is_abandoned());
        self.throughput.prompts.drop_abandoned();
        let mut index = 0;
        while let Some(job) = self.jobs.get(index) {
            match job.choice.handle.is_abandoned() {
                true => self.retire(index),
                false => index += 1,
            }
        }
        let left = before - self.waiting.len() - self.jobs.len() + self.drop_set_aside(false);
        self.shared.metrics.abandoned.add(left);
    }

    /// Samples a job's next token, if its session has the logits for that. The job may end.
    fn sample(&mut self, index: usize) {
        let job = &mut self.jobs[index];
        let (before, is_ready) = (job.choice.reply().len(), job.uncomputed() == 0);
        if let Some(logits) =
            job.session.logits().filter(|_| is_ready && job.choice.reason.is_none())
            && let Err(error) = job.choice.advance(logits)
        {
            return self.fail(index, &error);
        }
        self.save_or_finish(index, before, is_ready);
    }

    /// Saves a job if that is due, and ends it if its reply is over. The reply had `before` tokens,
    /// and `is_ready` says that the model had computed all of them and the prompt.
    fn save_or_finish(&mut self, index: usize, before: usize, is_ready: bool) {
        let job = &self.jobs[index];
        let tokens = job.choice.reply().len();
        let is_save_due = before / SAVE_INTERVAL_TOKENS != tokens / SAVE_INTERVAL_TOKENS;
        if self.is_batch() {
            self.save_if_shared(index);
        } else if job.is_prefilling && !is_ready && job.last_pass > 0 {
            self.save_progress(index);
        } else if (job.is_prefilling && is_ready) || is_save_due {
            let logits = if job.is_prefilling { Logits::Last } else { Logits::None };
            self.save(index, logits);
        }
        let job = &mut self.jobs[index];
        job.is_prefilling &= !is_ready;
        if let Some(reason) = job.choice.reason {
            let event = ReplyEvent::Finished {
                reason,
                stop_text: job.choice.stop_text().map(str::to_owned),
                completion_tokens: tokens,
                reasoning_tokens: job.choice.thoughts.tokens,
                cached_tokens: job.cached,
            };
            self.pending_finishes.push(PendingFinish {
                job: job.id,
                handle: job.choice.handle.clone(),
                event,
            });
            self.retire(index);
            // Many replies of a batch may end in one pass, and their last events go out together.
            match self.is_batch() {
                true => self.throughput.lengths.record(tokens, reason == FinishReason::Length),
                false => self.send_finishes(),
            }
        }
    }

    fn fail(&mut self, index: usize, error: &Error) {
        self.report(&self.jobs[index].choice.handle, error);
        self.retire(index);
    }

    /// Tells a client that its reply has failed.
    fn report(&self, handle: &ReplyHandle, error: &Error) {
        tracing::warn!("a request failed: {error}");
        self.shared.metrics.failed.add(1);
        handle.send(Err(match error {
            // A retry would fail in the same way.
            Error::Grammar { .. } => ApiError::new(ErrorKind::InvalidRequest, error),
            _ => ApiError::engine(error),
        }));
    }

    fn update_metrics(&self) {
        let metrics = &self.shared.metrics;
        metrics.running.set(self.jobs.len() as u64);
        metrics.waiting.set((self.waiting.len() + self.set_aside.len()) as u64);
        metrics
            .state_bytes
            .set(self.granted_bytes() + self.retired_bytes() + self.interrupted.bytes());
        metrics.checkpoint_bytes.set(self.prefixes.memory_bytes());
        metrics.checkpoint_disk_bytes.set(self.prefixes.disk_bytes());
    }
}
