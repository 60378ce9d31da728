//! Sharing memory between the replies under way.
//!
//! A session takes memory only as it grows, and most replies end long before their limit. So each
//! reply is granted what it needs now, but only while every older reply could still reach its limit.
//! A reply that is refused keeps its state and waits. The oldest reply waits only for memory from
//! which a checkpoint is being written.

use super::submission::ReplyHandle;
use crate::memory::reply_bytes;
use crate::shared::Shared;

/// The bytes that a reply needs.
#[derive(Clone, Copy, Debug)]
pub(super) struct MemoryClaim {
    /// What it needs for its next pass.
    pub now: u64,
    /// What it needs if it reaches its limit of tokens.
    pub peak: u64,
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
        let longest = positions.max(prompt.tokens.len() + prompt.max_tokens);
        let paused = if is_prefilling { positions.min(plan.batch_tokens) as u64 } else { 0 };
        let sessions =
            Self { now: plan.session_bytes(positions), peak: plan.session_bytes(longest) };
        let grammar = request.grammar.as_ref().map_or(0, |_| shared.limits.constraint_bytes);
        let own = reply_bytes(plan, shared.vocab()) + grammar;
        let images: usize = prompt.images.iter().map(|(_, picture)| picture.positions()).sum();
        let embeddings = (4 * images * model.manifest().model().hidden) as u64;
        sessions.plus(own + embeddings + paused * plan.paused_token_bytes)
    }

    pub fn plus(self, bytes: u64) -> Self {
        Self { now: self.now + bytes, peak: self.peak + bytes }
    }
}

/// Whether each reply could finish once the older ones have. `claims` starts with the oldest.
pub(super) fn can_finish(claims: &[MemoryClaim], capacity: u64) -> bool {
    let mut younger = 0;
    claims.iter().rev().all(|claim| {
        younger += claim.now;
        claim.peak + (younger - claim.now) <= capacity
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn newer_replies_share_what_older_ones_can_spare() {
        let claims =
            |sizes: &[u64]| Vec::from_iter(sizes.iter().map(|&now| MemoryClaim { now, peak: 60 }));
        assert!(can_finish(&claims(&[10, 20, 20]), 100));
        assert!(can_finish(&claims(&[60, 20, 20]), 100));
        assert!(!can_finish(&claims(&[10, 21, 20]), 100));
    }
}
