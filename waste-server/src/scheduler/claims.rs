//! Sharing memory between the replies under way.
//!
//! A session takes memory only as it grows, and most replies end long before their limit. So each
//! reply is granted what it needs now, but only while every older reply could still reach the length
//! that is expected of it. A reply that is refused keeps its state and waits. The oldest reply waits
//! only for memory from which a checkpoint is being written.
//!
//! With a fixed context, a reply is expected to reach its limit. Where the context grows, that limit
//! may be all of the memory, and no two replies would run together. Less is expected then, and if the
//! oldest reply goes on beyond that, the newest are [set aside](super::set_aside).

use waste_model::Sampler;

use super::submission::ReplyHandle;
use crate::memory::{embedding_bytes, reply_bytes};
use crate::prepare::PreparedRequest;
use crate::shared::Shared;

/// The positions by which a long reply is expected to grow from wherever it is.
const EXPECTED_GROWTH: usize = 1024;
/// What a reply of a batch holds besides its sampler and the contents of its session: in all, for each
/// layer, for each position, and for each token of its own, whose event may wait until it ends.
const REPLY_BYTES: u64 = 16 << 10;
const LAYER_BYTES: u64 = 2 << 10;
const POSITION_BYTES: u64 = 64;
const EVENT_BYTES: u64 = 192;

/// The bytes that a reply needs.
#[derive(Clone, Copy, Debug)]
pub(super) struct MemoryClaim {
    /// What it needs for its next pass.
    pub now: u64,
    /// What it needs at the length that is expected of it.
    pub expected: u64,
    /// What it needs if it reaches its limit of tokens.
    pub peak: u64,
    /// What it keeps if it is set aside: its tokens, its sampler and its grammar.
    pub kept: u64,
}

impl MemoryClaim {
    /// The claim of a reply whose session holds `positions`. While it `is_prefilling`, it also needs
    /// room for the activations of a pass that is paused between layers.
    pub fn of(
        shared: &Shared,
        handle: &ReplyHandle,
        positions: usize,
        is_prefilling: bool,
    ) -> Self {
        let (model, plan) = (&shared.model, shared.model.plan());
        let (request, prompt) = (handle.request(), handle.prompt());
        let reserved = shared.request_memory.reserved.context;
        let longest = positions.max(prompt.tokens.len() + prompt.max_tokens);
        let expected = longest.min(reserved.max(positions + EXPECTED_GROWTH));
        let grammar = request.grammar.as_ref().map_or(0, |_| shared.limits.constraint_bytes);
        let is_batch = shared.settings.is_batch;
        let own = |positions: usize| match is_batch {
            // A server can afford the worst case for each of its few replies, and a batch cannot.
            true => {
                let events = EVENT_BYTES * positions.saturating_sub(prompt.tokens.len()) as u64;
                fixed_bytes(shared, request) + POSITION_BYTES * positions as u64 + events + grammar
            }
            false => reply_bytes(positions.max(reserved), shared.vocab()) + grammar,
        };
        let images = prompt.images.iter().map(|(_, picture)| picture.positions()).sum();
        let paused =
            if is_prefilling && !is_batch { positions.min(plan.batch_tokens) as u64 } else { 0 };
        let passing = embedding_bytes(model.manifest(), images) + paused * plan.paused_token_bytes;
        let at = |positions| plan.session_bytes(positions) + own(positions) + passing;
        Self { now: at(positions), expected: at(expected), peak: at(longest), kept: own(positions) }
    }

    /// The claim with `bytes` more for its session.
    pub fn plus(self, bytes: u64) -> Self {
        let Self { now, expected, peak, kept } = self;
        Self { now: now + bytes, expected: expected + bytes, peak: peak + bytes, kept }
    }
}

/// What a reply of a batch holds at any length, besides its session.
fn fixed_bytes(shared: &Shared, request: &PreparedRequest) -> u64 {
    let sampler = Sampler::memory_for(&request.sampling, shared.vocab(), request.grammar.is_some());
    sampler + REPLY_BYTES + LAYER_BYTES * shared.layers() as u64
}

/// The part of a reply's claim that is on the heap. It includes the two lists of logits in its session.
pub(super) fn heap_bytes(shared: &Shared, request: &PreparedRequest) -> u64 {
    fixed_bytes(shared, request) + 8 * shared.vocab() as u64
}

/// Whether each reply, once the older ones have ended, could reach its expected length beside the
/// newer ones, and its limit if those were set aside. `claims` starts with the oldest.
pub(super) fn can_finish(claims: &[MemoryClaim], capacity: u64) -> bool {
    let (mut newer_now, mut newer_kept) = (0, 0);
    claims.iter().rev().all(|claim| {
        let most = (claim.expected + newer_now).max(claim.peak + newer_kept);
        (newer_now, newer_kept) = (newer_now + claim.now, newer_kept + claim.kept);
        most <= capacity
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claims(sizes: &[u64], peak: u64) -> Vec<MemoryClaim> {
        sizes.iter().map(|&now| MemoryClaim { now, expected: 60, peak, kept: 5 }).collect()
    }

    #[test]
    fn newer_replies_share_what_older_ones_can_spare() {
        assert!(can_finish(&claims(&[10, 20, 20], 60), 100));
        assert!(can_finish(&claims(&[60, 20, 20], 60), 100));
        assert!(!can_finish(&claims(&[10, 21, 20], 60), 100));
    }

    #[test]
    fn a_distant_limit_needs_room_only_beside_what_the_newer_ones_would_keep() {
        assert!(can_finish(&claims(&[10, 20, 20], 90), 100));
        assert!(!can_finish(&claims(&[10, 10, 10, 10], 90), 100));
    }
}
