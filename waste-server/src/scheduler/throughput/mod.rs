//! Scheduling a batch, where only the time until the last reply counts.
//!
//! A pass over hundreds of tokens reads nearly every expert, however many more it has. So each pass
//! takes a token of every running reply, and is then filled up with prompts. No pass is paused. Replies
//! start while memory has room for them to finish (`admit`), and the only checkpoints are those of
//! prefixes that waiting prompts share (`sharing`).

mod admit;
mod lengths;
mod prompts;
mod sharing;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;

use self::lengths::ReplyLengths;
use self::prompts::WaitingPrompts;
use self::sharing::SharedPrefix;
use super::Scheduler;
use super::claims::heap_bytes;
use super::job::Job;
use super::submission::Submission;

/// How long the first pass waits for one more request.
const FIRST_PATIENCE: Duration = Duration::from_millis(100);
/// A later pass waits for this part of the time of the pass before it, and never longer than the first.
const PATIENCE_DIVISOR: u32 = 50;

/// What the scheduler keeps track of for a batch.
#[derive(Default)]
pub(super) struct Throughput {
    pub prompts: WaitingPrompts,
    pub lengths: ReplyLengths,
    /// The prefixes whose checkpoints are kept.
    shared_prefixes: Vec<SharedPrefix>,
    /// After a checkpoint has found no room, no prompt waits for another until this pass.
    unshared_until: u64,
    /// The most heap memory that replies have held together. An allocator may keep all of it resident.
    most_heap: u64,
    /// The part of that which no reply holds now.
    pub idle_heap: u64,
    last_pass_time: Option<Duration>,
}

impl Scheduler<'_> {
    /// Takes in further requests for as long as they follow each other closely. Otherwise a pass would
    /// start nearly empty, and without knowing which prefixes are shared.
    pub(super) fn gather(&mut self, inbox: &Receiver<Submission>) {
        let patience = self.throughput.last_pass_time.map(|time| time / PATIENCE_DIVISOR);
        let patience = patience.map_or(FIRST_PATIENCE, |time| time.min(FIRST_PATIENCE));
        let enough = match self.jobs.is_empty() {
            true => self.shared.limits.queue_slots,
            false => self.shared.settings.queue,
        };
        while self.waiting.len() < enough
            && let Ok(submission) = inbox.recv_timeout(patience)
        {
            self.enqueue(submission);
        }
    }

    /// Starts replies and runs a pass, and says whether any work was ready.
    pub(super) fn advance_batch(&mut self) -> bool {
        self.expire_shared_prefixes();
        self.admit_to_batch();
        self.update_metrics();
        let has_worked = self.grant_all() && self.run_full_pass();
        self.send_finishes();
        has_worked
    }

    /// Gives every job the memory for its next pass, unless that has to wait for a write. Where it does
    /// not suffice, the newest replies are set aside: one that only waited would keep its memory idle.
    fn grant_all(&mut self) -> bool {
        let heap = self.heap_in_use();
        let Throughput { most_heap, idle_heap, .. } = &mut self.throughput;
        *most_heap = heap.max(*most_heap);
        *idle_heap = *most_heap - heap;

        let mut claims: Vec<_> = self.jobs.iter().map(Job::claim).collect();
        let mut needed: u64 = claims.iter().map(|claim| claim.now).sum();
        needed += self.set_aside_bytes() + self.throughput.idle_heap;
        while needed > self.memory.capacity
            && let [_, .., newest] = claims[..]
        {
            needed -= newest.now - newest.kept;
            claims.pop();
            self.set_newest_aside();
        }
        let more = needed.saturating_sub(self.granted_bytes());
        if self.must_wait_for_writes(more) {
            return false;
        }
        self.jobs.iter_mut().zip(claims).for_each(|(job, claim)| job.granted = claim.now);
        self.make_room(0);
        true
    }

    /// The heap memory of the replies that have begun.
    fn heap_in_use(&self) -> u64 {
        let running = self.jobs.iter().map(|job| &job.choice);
        let choices = running.chain(self.set_aside.iter().map(|reply| &reply.choice));
        choices.map(|choice| heap_bytes(self.shared, choice.handle.request())).sum()
    }

    /// Runs the fullest pass that it can, or one block of an image that this pass needs first.
    fn run_full_pass(&mut self) -> bool {
        let (plan, members) = (self.shared.model.plan(), self.fill_pass());
        let begun = self.jobs.iter().position(|job| job.encoding.is_some());
        let lacks_image = |&index: &usize| self.jobs[index].next_image(plan).is_some();
        if let Some(index) = begun.or_else(|| members.iter().copied().find(lacks_image)) {
            self.encode_image(index);
            return true;
        } else if members.is_empty() {
            return false;
        }
        let started = Instant::now();
        self.unpaused_pass(&members);
        self.throughput.last_pass_time = Some(started.elapsed());
        true
    }

    /// Shares the tokens of the next pass among the jobs, and gives the indices of those that have any.
    fn fill_pass(&mut self) -> Vec<usize> {
        let is_ready = |job: &Job| !job.session.is_lent();
        let alone = self.jobs.iter().position(|job| is_ready(job) && job.must_run_alone);
        let jobs = self.jobs.iter_mut().enumerate();
        let jobs = jobs.filter(|(index, job)| is_ready(job) && alone.is_none_or(|it| it == *index));
        let jobs: Vec<_> = jobs.collect();

        let decoding = jobs.iter().filter(|(_, job)| !job.is_prefilling).count();
        let mut room = self.shared.model.plan().batch_tokens.saturating_sub(decoding);
        let mut members = Vec::new();
        for (index, job) in jobs {
            let certain = usize::from(!job.is_prefilling);
            let more = (job.wanted_tokens() - certain).min(room);
            room -= more;
            if certain + more > 0 {
                job.allotted = Some(certain + more);
                members.push(index);
            }
        }
        members
    }
}
