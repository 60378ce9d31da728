//! Work that checkpoints cannot hold, kept for a request that comes again.

use std::collections::VecDeque;

use sha2::{Digest, Sha256};
use waste_model::{PrefixKey, Session};

use super::submission::ReplyHandle;

const SESSIONS: usize = 4;
const REPLIES: usize = 16;

/// A session whose prompt was paused between layers, or for whose checkpoint there was no room.
pub(super) struct Parked {
    pub session: Session,
    pub key: PrefixKey,
    /// The most positions that it has held, and the memory that it has now.
    pub positions: usize,
    pub bytes: u64,
    /// The tokens that others have computed while it was in the way of their checkpoints.
    pub age: usize,
}

/// Both lists have the newest last.
#[derive(Default)]
pub(super) struct Leftovers {
    sessions: VecDeque<Parked>,
    /// Replies that were cut off, each with the digest of what decides it.
    replies: VecDeque<([u8; 32], Vec<u32>)>,
}

impl Parked {
    /// How much of `key` it has computed, where a paused token counts by its share of the layers.
    fn progress(&self, key: &PrefixKey, layers: usize, can_rewind: bool) -> usize {
        let (common, seen) = (self.key.common(key), self.session.tokens().len());
        let whole = key.tokens().len();
        match self.session.paused() {
            Some((tokens, layer)) if seen + tokens.len() <= common => {
                seen + (tokens.len() * layer).div_ceil(layers).min(tokens.len() - 1)
            }
            // Another request must not take what its own client is likely to come back for.
            Some(_) => 0,
            None if seen <= common && seen < whole => seen,
            None if can_rewind && 2 * common >= seen => common.min(seen).min(whole - 1),
            None => 0,
        }
    }
}

impl Leftovers {
    pub fn bytes(&self) -> u64 {
        self.sessions.iter().map(|parked| parked.bytes).sum()
    }

    pub fn park(&mut self, parked: Parked) {
        let is_paused = |parked: &Parked| parked.session.paused().is_some();
        self.sessions.retain(|older| is_paused(older) || is_paused(&parked));
        self.sessions.push_back(parked);
        self.sessions.drain(..self.sessions.len().saturating_sub(SESSIONS));
    }

    /// Drops the sessions that may have cost others more tokens than they would save.
    pub fn age(&mut self, tokens: usize, layers: usize) {
        self.sessions.retain_mut(|parked| {
            parked.age += tokens;
            parked.age <= parked.progress(&parked.key, layers, false)
        });
    }

    /// Drops sessions until they fit.
    pub fn shrink(&mut self, bytes: u64) {
        while self.bytes() > bytes {
            self.sessions.pop_front();
        }
    }

    /// The session that has come furthest with `key`, and how far.
    pub fn best(&self, key: &PrefixKey, layers: usize, can_rewind: bool) -> Option<(usize, usize)> {
        let each = self.sessions.iter().map(|parked| parked.progress(key, layers, can_rewind));
        each.enumerate().max_by_key(|&(_, progress)| progress)
    }

    pub fn get(&self, index: usize) -> &Parked {
        &self.sessions[index]
    }

    pub fn take(&mut self, index: usize) -> Parked {
        self.sessions.remove(index).expect("an index from `best`")
    }

    pub fn remember(&mut self, handle: &ReplyHandle, key: &PrefixKey, reply: &[u32]) {
        if let Some(digest) = digest(handle, key).filter(|_| !reply.is_empty()) {
            self.replies.retain(|(other, _)| *other != digest);
            self.replies.push_back((digest, reply.to_vec()));
            self.replies.drain(..self.replies.len().saturating_sub(REPLIES));
        }
    }

    /// The tokens that an earlier try at this very reply got to.
    pub fn recall(&self, handle: &ReplyHandle, key: &PrefixKey) -> &[u32] {
        let digest = (!self.replies.is_empty()).then(|| digest(handle, key)).flatten();
        let found = self.replies.iter().find(|(other, _)| Some(*other) == digest);
        found.map_or(&[], |(_, reply)| &reply[..reply.len().min(handle.request().max_tokens)])
    }
}

/// There is none for a reply that is meant to differ each time, or that needs its logits again.
fn digest(ReplyHandle { submission, index }: &ReplyHandle, key: &PrefixKey) -> Option<[u8; 32]> {
    let request = &submission.request;
    let is_repeatable = request.sampling.temperature == 0.0 || request.sampling.seed.is_some();
    (is_repeatable && request.logprobs.is_none()).then(|| {
        let prompt = key.digest(request.prompt.len());
        Sha256::digest(format!("{:?}", (prompt, index, &request.sampling, &request.grammar))).into()
    })
}
