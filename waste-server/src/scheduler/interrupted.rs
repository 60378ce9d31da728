//! Work that the prefix cache cannot hold, kept in case a client sends its request again.

use std::collections::VecDeque;

use sha2::{Digest, Sha256};
use waste_model::{PrefixKey, Session};

use super::submission::ReplyHandle;

const MAX_SESSIONS: usize = 4;
const MAX_REPLIES: usize = 16;

/// A session whose prompt was paused between layers, or for whose checkpoint there was no room.
pub(super) struct ParkedSession {
    pub session: Session,
    pub key: PrefixKey,
    /// The most positions that it has held.
    pub positions: usize,
    /// The memory that it holds.
    pub bytes: u64,
    /// The tokens that other replies have computed while it took up the room for their checkpoints.
    pub age: usize,
}

/// The sessions and the tokens of recent replies that did not finish. Both lists end with the newest.
#[derive(Default)]
pub(super) struct InterruptedWork {
    sessions: VecDeque<ParkedSession>,
    /// The tokens of replies that were cut off, each under the [`digest`] of its request.
    replies: VecDeque<([u8; 32], Vec<u32>)>,
}

/// How many tokens a session has computed. Those of a paused pass count in proportion to the layers that
/// they have been through.
pub(super) fn computed_tokens(session: &Session, layers: usize) -> usize {
    let share = |(tokens, layer): (&[u32], usize)| {
        (tokens.len() * layer).div_ceil(layers).min(tokens.len() - 1)
    };
    session.tokens().len() + session.paused().map_or(0, share)
}

impl ParkedSession {
    /// How many tokens of `key` it has [computed](computed_tokens).
    fn progress(&self, key: &PrefixKey, layers: usize, can_rewind: bool) -> usize {
        let (common, seen) = (self.key.common(key), self.session.tokens().len());
        let whole = key.tokens().len();
        match self.session.paused() {
            Some((tokens, _)) if seen + tokens.len() <= common => {
                computed_tokens(&self.session, layers)
            }
            // Another request must not take what its own client is likely to come back for.
            Some(_) => 0,
            None if seen <= common && seen < whole => seen,
            None if can_rewind && 2 * common >= seen => common.min(seen).min(whole - 1),
            None => 0,
        }
    }
}

impl InterruptedWork {
    pub fn bytes(&self) -> u64 {
        self.sessions.iter().map(|parked| parked.bytes).sum()
    }

    /// The most positions that each session has held.
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.sessions.iter().map(|parked| parked.positions)
    }

    /// Keeps a session. If it is not paused, it replaces any other that is not paused, except those
    /// that are too large for the `checkpoint_bytes` that the prefix cache can count on.
    pub fn park(&mut self, parked: ParkedSession, checkpoint_bytes: u64) {
        let is_paused = |parked: &ParkedSession| parked.session.paused().is_some();
        self.sessions.retain(|older| {
            is_paused(older) || is_paused(&parked) || older.bytes > checkpoint_bytes
        });
        self.sessions.push_back(parked);
        self.sessions.drain(..self.sessions.len().saturating_sub(MAX_SESSIONS));
    }

    /// Drops the sessions that may have cost others more tokens than they would save.
    pub fn age(&mut self, tokens: usize, layers: usize) {
        self.sessions.retain_mut(|parked| {
            parked.age += tokens;
            parked.age <= parked.progress(&parked.key, layers, false)
        });
    }

    /// Drops the oldest sessions until the rest fit in `bytes`.
    pub fn shrink(&mut self, bytes: u64) {
        while self.bytes() > bytes {
            self.sessions.pop_front();
        }
    }

    /// The index of the session that has computed the most tokens of `key`, and how many those are.
    pub fn best(&self, key: &PrefixKey, layers: usize, can_rewind: bool) -> Option<(usize, usize)> {
        let each = self.sessions.iter().map(|parked| parked.progress(key, layers, can_rewind));
        each.enumerate().max_by_key(|&(_, progress)| progress)
    }

    pub fn get(&self, index: usize) -> &ParkedSession {
        &self.sessions[index]
    }

    pub fn take(&mut self, index: usize) -> ParkedSession {
        self.sessions.remove(index).expect("an index from `best`")
    }

    /// Keeps the tokens of a reply that was cut off, if a retry would generate the same ones.
    pub fn remember(&mut self, handle: &ReplyHandle, key: &PrefixKey, reply: &[u32]) {
        if let Some(digest) = digest(handle, key).filter(|_| !reply.is_empty()) {
            self.replies.retain(|(other, _)| *other != digest);
            self.replies.push_back((digest, reply.to_vec()));
            self.replies.drain(..self.replies.len().saturating_sub(MAX_REPLIES));
        }
    }

    /// The tokens that an earlier try at the same reply had generated.
    pub fn recall(&self, handle: &ReplyHandle, key: &PrefixKey) -> &[u32] {
        let digest = (!self.replies.is_empty()).then(|| digest(handle, key)).flatten();
        let found = self.replies.iter().find(|(other, _)| Some(*other) == digest);
        found.map_or(&[], |(_, reply)| &reply[..reply.len().min(handle.prompt().max_tokens)])
    }
}

/// A digest of all that decides a reply's tokens. There is none for a reply that is meant to differ
/// each time, or whose log probabilities would need the logits again.
fn digest(handle: &ReplyHandle, key: &PrefixKey) -> Option<[u8; 32]> {
    let (request, index) = (handle.request(), handle.choice_index());
    let is_repeatable = request.sampling.temperature == 0.0 || request.sampling.seed.is_some();
    (is_repeatable && request.logprobs.is_none()).then(|| {
        let prompt = key.digest(handle.prompt().tokens.len());
        Sha256::digest(format!("{:?}", (prompt, index, &request.sampling, &request.grammar))).into()
    })
}
