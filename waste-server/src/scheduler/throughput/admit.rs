//! Starting as many replies of a batch as memory can see through to their end.

use std::collections::VecDeque;

use crate::scheduler::Scheduler;
use crate::scheduler::admit::WaitingReply;
use crate::scheduler::claims::{MemoryClaim, heap_bytes};
use crate::scheduler::submission::ReplyHandle;

/// What is spoken for in the next pass and in memory. It is summed once for each pass, and then kept
/// up to date, so that starting a reply takes no longer beside many others.
struct Commitments {
    /// The length that is expected of a reply.
    reply_tokens: usize,
    /// The tokens that the running replies want in the next pass.
    pass_tokens: usize,
    /// The memory of the checkpoints, and of the replies at the lengths that are expected of them.
    expected: u64,
    /// The part of that which is free heap memory, and so serves a new reply.
    idle_heap: u64,
    /// The memory that the replies would keep if all were set aside.
    kept: u64,
    /// The most that any one of them needs beyond that to reach its limit.
    largest_growth: u64,
    /// The indices of the jobs that are computing a prefix for others.
    leaders: Vec<usize>,
}

/// The memory of one reply.
struct Need {
    claim: MemoryClaim,
    /// What it takes at the length that is expected of it, with the checkpoint that it is to save.
    expected: u64,
    heap: u64,
}

impl Commitments {
    fn add(&mut self, need: &Need) {
        self.expected += need.expected;
        self.kept += need.claim.kept;
        self.largest_growth = self.largest_growth.max(need.claim.peak - need.claim.kept);
    }
}

impl Scheduler<'_> {
    /// Starts replies until the next pass or the memory is full. Those that were set aside go first,
    /// and a reply is overtaken only while it waits for another to compute its prefix.
    pub(super) fn admit_to_batch(&mut self) {
        let mut taken = self.commitments();
        while let Some(reply) = self.set_aside.front() {
            let (handle, positions) = (&reply.choice.handle, reply.choice.key.tokens().len());
            let (need, held) = (self.need(handle, positions, None, &taken), reply.bytes);
            // It has been counted with the memory that it holds.
            (taken.expected, taken.kept) = (taken.expected - held, taken.kept - held);
            if self.writers.is_writing_for(reply.job) || !self.fits(&need, &taken) {
                return;
            }
            let (reply, running) = (self.set_aside.pop_front(), self.jobs.len());
            self.resume(reply.expect("the reply in front"), need.claim);
            self.commit(running, &mut taken);
        }

        let mut overtaken = VecDeque::new();
        while let Some(reply) = self.waiting.pop_front() {
            if taken.leaders.iter().any(|&index| self.jobs[index].leads(&reply.handle)) {
                overtaken.push_back(reply);
            } else if !self.try_start(&reply, &mut taken) {
                self.waiting.push_front(reply);
                break;
            }
        }
        overtaken.into_iter().rev().for_each(|reply| self.waiting.push_front(reply));
    }

    /// Starts a waiting reply if there is room for it, and says whether it has left the queue.
    fn try_start(
        &mut self,
        WaitingReply { handle, .. }: &WaitingReply,
        taken: &mut Commitments,
    ) -> bool {
        let resumed = handle.request().token_log.as_ref().map(|log| log.reply(handle.index).len());
        let positions = handle.prompt().tokens.len() + resumed.unwrap_or(0);
        if !self.fits(&self.need(handle, positions, None, taken), taken) {
            return false;
        }
        let key = handle.prompt().key(self.prefixes.key());
        let reusable = self.prefixes.reusable(&key);
        self.throughput.prompts.remove(handle);
        let need = self.need(handle, positions, self.next_shared_end(handle, reusable, 0), taken);
        if !self.fits(&need, taken) {
            self.throughput.prompts.insert(handle);
            return false;
        }
        // Its session borrows for itself, and this covers the rest until the loan is next settled.
        self.loan.resize(self.loan.bytes() + need.claim.kept);
        let running = self.jobs.len();
        match self.start(handle, key, &[], need.claim) {
            Ok(()) => {
                self.jobs[running].reusable = reusable;
                self.sample(running);
            }
            Err(error) => self.report(handle, &error),
        }
        self.commit(running, taken);
        true
    }

    /// Counts the job that has just started at `index`, unless it has ended at once.
    fn commit(&mut self, index: usize, taken: &mut Commitments) {
        if index < self.jobs.len() {
            let reused = self.count_job(index, taken).heap.min(taken.idle_heap);
            (taken.expected, taken.idle_heap) = (taken.expected - reused, taken.idle_heap - reused);
        }
    }

    /// Decides how far a job wants to get in the next pass, and adds what it needs to what is `taken`.
    fn count_job(&mut self, index: usize, taken: &mut Commitments) -> Need {
        let job = &self.jobs[index];
        let (handle, seen) = (&job.choice.handle, job.session.tokens().len());
        let end = job.is_prefilling.then(|| self.next_shared_end(handle, job.reusable, seen));
        self.jobs[index].shared_end = end.flatten();
        let job = &self.jobs[index];
        taken.pass_tokens += job.wanted_tokens();
        taken.leaders.extend(job.shared_end.map(|_| index));
        let need = self.need(&job.choice.handle, job.positions(), job.shared_end, taken);
        taken.add(&need);
        need
    }

    fn commitments(&mut self) -> Commitments {
        let generated = self.jobs.iter().map(|job| job.choice.reply().len());
        let idle_heap = self.throughput.most_heap.saturating_sub(self.heap_in_use());
        let kept = self.set_aside_bytes();
        let mut taken = Commitments {
            reply_tokens: self.throughput.lengths.expected(generated),
            pass_tokens: 0,
            expected: kept + idle_heap + self.retired_bytes() + self.prefixes.memory_bytes(),
            idle_heap,
            kept,
            largest_growth: 0,
            leaders: Vec::new(),
        };
        for index in 0..self.jobs.len() {
            self.count_job(index, &mut taken);
        }
        taken
    }

    /// What a reply of so many `positions` needs, if it is to save the prefix up to `shared_end`.
    fn need(
        &self,
        handle: &ReplyHandle,
        positions: usize,
        shared_end: Option<usize>,
        taken: &Commitments,
    ) -> Need {
        let (prompt, claim) =
            (handle.prompt(), |at| MemoryClaim::of(self.shared, handle, at, false));
        // A reply that is longer than most is still expected to go on for a while.
        let end =
            (prompt.tokens.len() + taken.reply_tokens).max(positions + taken.reply_tokens / 4);
        let end = end.min(prompt.tokens.len() + prompt.max_tokens).max(positions);
        Need {
            claim: claim(positions),
            expected: claim(end).now + shared_end.map_or(0, |end| self.checkpoint_bytes(end)),
            heap: heap_bytes(self.shared, handle.request()),
        }
    }

    /// Whether the next pass and the memory have room for one more reply. Each reply must also be able
    /// to reach its limit if the others were set aside, so that the oldest always ends.
    fn fits(&self, need: &Need, taken: &Commitments) -> bool {
        if self.jobs.is_empty() {
            return !self.must_wait_for_writes(need.claim.now);
        }
        let plan = self.shared.model.plan();
        let most = self.shared.settings.parallel.min(plan.batch_tokens).min(plan.max_sessions());
        let growth = taken.largest_growth.max(need.claim.peak - need.claim.kept);
        self.jobs.len() < most
            && taken.pass_tokens < plan.batch_tokens
            && taken.expected + need.expected - need.heap.min(taken.idle_heap)
                <= self.memory.ordinary
            && taken.kept + need.claim.kept + growth <= self.memory.capacity
    }
}
