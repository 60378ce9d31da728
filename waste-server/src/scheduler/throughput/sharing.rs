//! Computing a prefix once for all lines of a batch that share it.
//!
//! The first such prompt to start *leads*: its pass ends where the others branch off, and its session
//! is saved there. So state that cannot rewind needs no special care. The others wait for that, and then
//! go to the front of the queue, so that the checkpoint is soon free again.

use std::cmp::Reverse;

use waste_model::{Logits, PrefixKey};

use super::prompts::shareable;
use crate::scheduler::Scheduler;
use crate::scheduler::job::Job;
use crate::scheduler::submission::ReplyHandle;

/// Fewer tokens than this are not worth waiting a pass for.
const MIN_SHARED_TOKENS: usize = 16;
/// The checkpoints that are kept although no waiting prompt needs them, for lines yet to be read.
const MAX_IDLE_PREFIXES: usize = 4;
/// Those may take an eighth of the memory for state, and all checkpoints a half.
const IDLE_SHARE: u64 = 8;
const CHECKPOINT_SHARE: u64 = 2;
/// The passes for which no prompt leads after a checkpoint has found no room.
const UNSHARED_PASSES: u64 = 16;
/// What a checkpoint may lose by rounding its entries up to whole pages: in all, and for each position.
const ROUNDING_BYTES: u64 = 16 << 10;
const POSITION_ROUNDING_BYTES: u64 = 16;

/// A prefix whose checkpoint is kept.
pub(super) struct SharedPrefix {
    key: PrefixKey,
    /// The same prefix as waiting prompts are [compared](shareable) with it.
    tokens: Vec<u32>,
    /// The most memory that the checkpoint takes.
    bytes: u64,
    /// The number of the last pass before which a waiting prompt started with it.
    last_needed: u64,
}

impl Job<'_> {
    /// Whether it is computing a prefix of the prompt of `other`.
    pub(super) fn leads(&self, other: &ReplyHandle) -> bool {
        let prefix = self.shared_end.map(|end| &shareable(&self.choice.handle)[..end]);
        prefix.is_some_and(|prefix| shareable(other).starts_with(prefix))
    }
}

impl Scheduler<'_> {
    /// Where the next prefix ends that a prompt should save for waiting ones. The prefix cache has its
    /// first `saved` tokens, and its session has `seen` so many.
    pub(super) fn next_shared_end(
        &self,
        handle: &ReplyHandle,
        saved: usize,
        seen: usize,
    ) -> Option<usize> {
        let least = (saved + MIN_SHARED_TOKENS).max(seen + 1);
        let end = self.throughput.prompts.shared_len(shareable(handle), least)?;
        let fits = self.checkpoint_bytes(end) <= self.memory.capacity / CHECKPOINT_SHARE;
        (fits && self.passes >= self.throughput.unshared_until).then_some(end)
    }

    /// The most memory that the checkpoint of so many `positions` takes.
    pub(super) fn checkpoint_bytes(&self, positions: usize) -> u64 {
        let plan = self.shared.model.plan();
        let rows = positions as u64 * (plan.position_bytes + POSITION_ROUNDING_BYTES);
        rows + plan.recurrent_bytes + 4 * self.shared.vocab() as u64 + ROUNDING_BYTES
    }

    /// The memory that the checkpoints of a batch may take.
    pub(in crate::scheduler) fn shared_prefix_bytes(&self) -> u64 {
        let bytes: u64 = self.throughput.shared_prefixes.iter().map(|prefix| prefix.bytes).sum();
        bytes.min(self.memory.capacity / CHECKPOINT_SHARE)
    }

    /// Saves a job that has reached the end of a shared prefix.
    pub(in crate::scheduler) fn save_if_shared(&mut self, index: usize) {
        let job = &mut self.jobs[index];
        let seen = job.session.tokens().len();
        let Some(end) = job.shared_end.take_if(|end| *end == seen) else { return };
        job.reusable = end;
        let (key, tokens) =
            (job.choice.key.prefix(end), shareable(&job.choice.handle)[..end].to_vec());
        let shares = |handle: &ReplyHandle| shareable(handle).starts_with(&tokens);
        self.waiting.make_contiguous().sort_by_cached_key(|waiting| !shares(&waiting.handle));

        let (bytes, last_needed) = (self.checkpoint_bytes(end), self.passes);
        self.throughput.shared_prefixes.push(SharedPrefix { key, tokens, bytes, last_needed });
        self.make_room(0);
        if !self.save(index, Logits::Last) {
            self.throughput.shared_prefixes.pop();
            self.throughput.unshared_until = self.passes + UNSHARED_PASSES;
        }
    }

    /// Gives up the checkpoints that no waiting prompt needs, except for the few that were needed last.
    pub(super) fn expire_shared_prefixes(&mut self) {
        let (kept, now) = (&mut self.throughput.shared_prefixes, self.passes);
        for prefix in kept.iter_mut() {
            if !self.throughput.prompts.starting_with(&prefix.tokens).is_empty() {
                prefix.last_needed = now;
            }
        }
        kept.sort_by_key(|prefix| Reverse(prefix.last_needed));
        let (before, mut places) = (kept.len(), MAX_IDLE_PREFIXES);
        let mut room = self.memory.capacity / IDLE_SHARE;
        kept.retain(|prefix| {
            let is_needed = prefix.last_needed == now;
            let has_room = !is_needed && places > 0 && prefix.bytes <= room;
            if has_room {
                (places, room) = (places - 1, room - prefix.bytes);
            }
            is_needed || has_room
        });
        if kept.len() < before {
            // The prefix cache evicts what was used least recently.
            kept.iter().rev().for_each(|prefix| self.prefixes.touch(&prefix.key));
            self.make_room(0);
        }
    }

    /// Whether the session of a job that ends may be of use. An unfinished reply can go on from a folder
    /// of checkpoints. A session that is too large to be copied can be rewound for a waiting prompt.
    pub(in crate::scheduler) fn is_worth_keeping(&self, job: &Job) -> bool {
        let (tokens, seen) = (shareable(&job.choice.handle), job.session.tokens().len());
        let is_large = self.checkpoint_bytes(seen) > self.memory.capacity / CHECKPOINT_SHARE;
        let can_rewind = self.shared.model.plan().recurrent_bytes == 0;
        let is_shared = || self.throughput.prompts.shared_len(tokens, seen.div_ceil(2)).is_some();
        (job.choice.reason.is_none() && self.shared.settings.state_dir.is_some())
            || (is_large && can_rewind && is_shared())
    }
}
