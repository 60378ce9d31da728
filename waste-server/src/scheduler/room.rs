//! Dividing the scheduler's memory between running replies and what is kept for later ones.
//!
//! Running replies come first, then parked sessions, and checkpoints have the rest. Where the context
//! grows, all of that is borrowed from the expert cache. What is kept for later then has a share of
//! its own, and a long conversation may exceed that only for a while.

use super::Scheduler;
use super::claims::{MemoryClaim, can_finish};
use super::job::Job;
use crate::memory::StateMemory;

/// A pass reads nearly every expert from about this many tokens on, whatever the size of the cache.
/// So a smaller cache costs a longer pass no more.
const MAX_CACHED_PASS_TOKENS: usize = 16;
/// The checkpoints that a long prompt has room for, besides a copy of its session.
const LONG_PROMPT_CHECKPOINTS: u64 = 4;
/// The memory of a key of the prefix cache, for each token.
const KEY_TOKEN_BYTES: u64 = 20;

impl Scheduler<'_> {
    /// The memory of the replies that have begun.
    pub(super) fn granted_bytes(&self) -> u64 {
        self.jobs.iter().map(|job| job.granted).sum::<u64>() + self.set_aside_bytes()
    }

    /// The memory that each job has now, and may come to need.
    pub(super) fn claims(&self) -> Vec<MemoryClaim> {
        let claim = |job: &Job| MemoryClaim { now: job.granted, ..job.claim() };
        self.jobs.iter().map(claim).collect()
    }

    /// Whether replies with these `claims` could all finish, beside those that are set aside.
    pub(super) fn can_finish(&self, claims: &[MemoryClaim]) -> bool {
        can_finish(claims, self.memory.capacity.saturating_sub(self.set_aside_bytes()))
    }

    /// Gives a job the memory for its next pass, if it may have it.
    pub(super) fn grant(&mut self, index: usize) -> bool {
        if self.jobs[index].session.is_lent() {
            return false;
        }
        let (wanted, granted) = (self.jobs[index].claim(), self.jobs[index].granted);
        let may_grow = || {
            let mut claims = self.claims();
            claims[index] = wanted;
            (index == 0 || self.can_finish(&claims))
                && !self.must_wait_for_writes(wanted.now - granted)
        };
        let is_granted = wanted.now <= granted || may_grow();
        if is_granted {
            self.jobs[index].granted = wanted.now;
        }
        is_granted
    }

    /// Evicts checkpoints and parked sessions until the jobs, and `more` bytes besides, fit.
    pub(super) fn make_room(&mut self, more: u64) {
        let used = self.granted_bytes() + self.retired_bytes() + self.throughput.idle_heap;
        let free = self.memory.capacity.saturating_sub(used + more);
        self.interrupted.shrink(free.saturating_sub(self.prefixes.pinned_bytes()));
        let parked = self.interrupted.bytes();
        self.prefixes.set_memory(self.checkpoint_limit(used + parked, free - parked));
        self.settle_loan(used + parked);
    }

    /// What checkpoints may take of the memory that is `free`, while sessions have `used` some.
    fn checkpoint_limit(&self, used: u64, free: u64) -> u64 {
        if self.is_batch() {
            return self.shared_prefix_bytes().min(free);
        }
        let StateMemory { capacity, ordinary, checkpoints } = self.memory;
        let limits = [
            ordinary.saturating_sub(used),
            // The expert cache keeps at least half of what long sessions leave.
            checkpoints.min(free / 2),
            self.shared.settings.state_memory.unwrap_or(0),
            if self.long_prompt_credit > 0 { capacity / 2 } else { 0 },
        ];
        limits.into_iter().fold(0, u64::max).min(free)
    }

    /// Lets the checkpoints exceed their share for a while, if a prompt of so many `positions` needs
    /// that. A session that cannot rewind is of no use parked to a prompt that branches off.
    pub(super) fn make_room_for_checkpoints(&mut self, positions: usize) {
        let plan = self.shared.model.plan();
        let needed = plan.session_bytes(positions) + LONG_PROMPT_CHECKPOINTS * plan.recurrent_bytes;
        let is_long = positions > self.shared.request_memory.reserved.context;
        if plan.recurrent_bytes > 0 && is_long && 2 * needed > self.memory.checkpoints {
            self.long_prompt_credit = self.long_prompt_credit.max(positions);
        }
    }

    /// Borrows the memory that replies have `used`, except that of their sessions, which borrow for
    /// themselves, and the keys of those that wait. A server with a fixed context reserves it all.
    fn settle_loan(&mut self, used: u64) {
        let plan = self.shared.model.plan();
        if !plan.grows && !self.is_batch() {
            return;
        }
        let positions = self.jobs.iter().map(Job::positions);
        let positions = positions.chain(self.retired.iter().map(|retired| retired.positions));
        let positions = positions.chain(self.interrupted.positions());
        let sessions: u64 = positions.map(|positions| plan.session_bytes(positions)).sum();
        let keys = self.waiting.iter().filter_map(|waiting| waiting.key.as_ref());
        let keys: u64 = keys.map(|key| KEY_TOKEN_BYTES * key.tokens().len() as u64).sum();
        self.loan.resize(used.saturating_sub(sessions) + keys);
    }

    /// Counts a pass of so many `tokens` against what is kept for later at the expense of others. That
    /// goes once it may have cost them more tokens than it would save.
    pub(super) fn age_kept_state(&mut self, tokens: usize) {
        let (parked, memory) = (self.interrupted.bytes(), self.memory);
        let slowed = tokens.min(MAX_CACHED_PASS_TOKENS);
        let cost = if parked + (memory.ordinary - memory.ordinary / 4) > memory.capacity {
            // The parked sessions take the room for checkpoints of these tokens.
            tokens
        } else if parked + self.prefixes.memory_bytes() > memory.ordinary {
            slowed
        } else {
            0
        };
        self.long_prompt_credit = self.long_prompt_credit.saturating_sub(slowed);
        for index in 0..self.jobs.len() {
            self.make_room_for_checkpoints(self.jobs[index].positions());
        }
        if cost > 0 {
            self.interrupted.age(cost, self.shared.layers());
            self.make_room(0);
        }
    }
}
