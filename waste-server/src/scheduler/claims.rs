//! Sharing memory between the replies under way.
//!
//! A session takes memory only as it grows, and most replies end long before their limit. So each is
//! granted what it needs now, but only while every older one could still reach its limit. A reply
//! that is refused waits with its state whole, and the oldest waits only for memory that a checkpoint
//! is being written from.

use crate::memory::reply_bytes;
use crate::prepare::PreparedRequest;
use crate::shared::Shared;

/// The bytes that a reply needs.
#[derive(Clone, Copy, Debug)]
pub(super) struct Claim {
    pub now: u64,
    pub most: u64,
}

impl Claim {
    /// For a session of `positions`. A prompt that `is_new` may be paused.
    pub fn of(shared: &Shared, request: &PreparedRequest, positions: usize, is_new: bool) -> Self {
        let (model, plan) = (&shared.model, shared.model.plan());
        let longest = positions.max(request.prompt.len() + request.max_tokens);
        let paused = if is_new { positions.min(plan.batch_tokens) as u64 } else { 0 };
        let sessions =
            Self { now: plan.session_bytes(positions), most: plan.session_bytes(longest) };
        let grammar = request.grammar.as_ref().map_or(0, |_| shared.intake.constraint_bytes);
        let own = reply_bytes(plan, shared.vocab()) + grammar;
        let images: usize = request.images.iter().map(|(_, picture)| picture.positions()).sum();
        let embeddings = (4 * images * model.manifest().model().hidden) as u64;
        sessions.plus(own + embeddings + paused * plan.paused_token_bytes)
    }

    pub fn plus(self, bytes: u64) -> Self {
        Self { now: self.now + bytes, most: self.most + bytes }
    }
}

/// Whether, with `claims` from the oldest on, each could finish once those before it have.
pub(super) fn can_finish(claims: &[Claim], capacity: u64) -> bool {
    let mut younger = 0;
    claims.iter().rev().all(|claim| {
        younger += claim.now;
        claim.most + (younger - claim.now) <= capacity
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_young_share_what_the_old_can_spare() {
        let claims =
            |sizes: &[u64]| Vec::from_iter(sizes.iter().map(|&now| Claim { now, most: 60 }));
        assert!(can_finish(&claims(&[10, 20, 20]), 100));
        assert!(can_finish(&claims(&[60, 20, 20]), 100));
        assert!(!can_finish(&claims(&[10, 21, 20]), 100));
    }
}
