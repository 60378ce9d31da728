//! The thread that runs the model for all requests.

mod admit;
mod choice;
mod job;
mod leftovers;
mod pass;
mod pool;
mod reader;

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::Receiver;

use axum::http::StatusCode;
use waste_model::{Drafter, Error, Logits, Prefixes};

use self::admit::Waiting;
use self::choice::Slot;
use self::job::Job;
use self::leftovers::{Leftovers, Parked};
use self::pool::{Claim, can_finish};
use crate::failure::Failure;
use crate::order::{Step, Ticket};
use crate::server::Shared;

/// A long reply is saved this often, since its client's copy may part from it anywhere.
const REPLY_INTERVAL: usize = 512;

pub(crate) struct Scheduler<'a> {
    shared: &'a Shared,
    waiting: VecDeque<Waiting>,
    /// From the oldest on.
    jobs: Vec<Job<'a>>,
    prefixes: Prefixes,
    leftovers: Leftovers,
    /// The bytes that those three share.
    capacity: u64,
    /// For a reply that runs alone. Replies that share a pass already share its reads.
    drafter: Option<Drafter>,
    arrivals: u64,
    passes: u64,
    /// The seconds that long prompts have had more than the other replies.
    lead: f64,
}

impl<'a> Scheduler<'a> {
    pub fn new(shared: &'a Shared, prefixes: Prefixes, capacity: u64) -> Self {
        let (waiting, jobs, leftovers) = Default::default();
        Self {
            shared,
            waiting,
            jobs,
            prefixes,
            leftovers,
            capacity,
            drafter: Drafter::new(&shared.model).ok(),
            arrivals: 0,
            passes: 0,
            lead: 0.0,
        }
    }

    pub fn run(mut self, inbox: Receiver<Option<Ticket>>) {
        while !self.shared.is_stopping.load(SeqCst) {
            self.publish();
            let is_idle = self.jobs.is_empty() && self.waiting.is_empty();
            let first = if is_idle { inbox.recv().ok() } else { None };
            self.shared.has_news.store(false, SeqCst);
            for ticket in first.into_iter().chain(inbox.try_iter()).flatten().map(Rc::new) {
                let slots =
                    (0..ticket.order.choices).map(|index| Slot { ticket: ticket.clone(), index });
                self.arrivals += 1;
                self.waiting.extend(slots.map(|slot| Waiting {
                    slot,
                    arrival: self.arrivals,
                    key: None,
                }));
            }
            self.drop_abandoned();
            self.admit();
            self.publish();
            self.step();
        }
        drop(inbox);
        let slots = self.jobs.iter().map(|job| &job.choice.slot);
        let slots = slots.chain(self.waiting.iter().map(|waiting| &waiting.slot));
        slots.for_each(|slot| slot.send(Err(Failure::stopping())));
        (0..self.jobs.len()).rev().for_each(|index| self.retire(index));
    }

    fn drop_abandoned(&mut self) {
        let before = self.waiting.len() + self.jobs.len();
        self.waiting.retain(|waiting| !waiting.slot.is_abandoned());
        while let Some(index) = self.jobs.iter().position(|job| job.choice.slot.is_abandoned()) {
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
            self.prefixes.save(&mut job.session, &job.choice.key, logits);
        }
        job.is_new &= !is_ready;
        if let Some(reason) = job.choice.reason {
            // A client that has its reply can count on the checkpoint being on disk.
            let (slot, cached) = (job.choice.slot.clone(), job.cached);
            self.retire(index);
            self.publish();
            slot.send(Ok(Step::End { reason, tokens, cached }));
        }
    }

    fn fail(&mut self, index: usize, error: &Error) {
        self.report(&self.jobs[index].choice.slot, error);
        self.retire(index);
    }

    fn report(&self, slot: &Slot, error: &Error) {
        tracing::warn!("a request failed: {error}");
        self.shared.metrics.failed.add(1);
        slot.send(Err(match error {
            // A retry would fail in the same way.
            Error::Grammar { .. } => Failure::new(StatusCode::BAD_REQUEST, error),
            _ => Failure::engine(error),
        }));
    }

    /// Ends a job, and keeps what it has computed.
    fn retire(&mut self, index: usize) {
        let Job { choice, mut session, inherited, held, .. } = self.jobs.remove(index);
        if choice.reason.is_none() {
            self.leftovers.remember(&choice.slot, &choice.key, choice.reply());
        }
        let is_saved = self.prefixes.save(&mut session, &choice.key, Logits::None);
        if !is_saved || session.paused().is_some() {
            let positions = inherited.max(choice.key.tokens().len());
            self.leftovers.park(Parked {
                session,
                key: choice.key,
                positions,
                bytes: held,
                age: 0,
            });
        }
        self.make_room(0);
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
        let wanted = self.jobs[index].claim();
        let may_grow = || {
            let mut claims = self.claims();
            claims[index] = wanted;
            index == 0 || can_finish(&claims, self.capacity)
        };
        let is_granted = wanted.now <= self.jobs[index].held || may_grow();
        if is_granted {
            self.jobs[index].held = wanted.now;
        }
        is_granted
    }

    /// Leaves to earlier work what the jobs and `more` bytes do not take.
    fn make_room(&mut self, more: u64) {
        let free = self.capacity.saturating_sub(self.held() + more);
        self.leftovers.shrink(free);
        self.prefixes.set_memory(free - self.leftovers.bytes());
    }

    fn publish(&self) {
        let metrics = &self.shared.metrics;
        metrics.running.set(self.jobs.len() as u64);
        metrics.waiting.set(self.waiting.len() as u64);
        metrics.state_bytes.set(self.held() + self.leftovers.bytes());
        metrics.checkpoint_bytes.set(self.prefixes.memory_bytes());
        metrics.checkpoint_disk_bytes.set(self.prefixes.disk_bytes());
    }
}
