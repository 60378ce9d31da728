//! Finding the prefixes that waiting prompts share.

use std::rc::Rc;

use crate::scheduler::submission::ReplyHandle;

/// The waiting replies in the order of their prompts' tokens, so that those with a common start are
/// neighbours.
#[derive(Default)]
pub(in crate::scheduler) struct WaitingPrompts(Vec<ReplyHandle>);

/// What is compared of a prompt: its tokens, which differ here where its images do.
pub(super) fn shareable(handle: &ReplyHandle) -> &[u32] {
    handle.prompt().outline()
}

/// What the list is sorted by. No two replies have the same.
fn rank(handle: &ReplyHandle) -> impl Ord {
    (shareable(handle), Rc::as_ptr(&handle.submission), handle.index)
}

impl WaitingPrompts {
    pub fn insert(&mut self, handle: &ReplyHandle) {
        let place = self.0.partition_point(|other| rank(other) < rank(handle));
        self.0.insert(place, handle.clone());
    }

    pub fn remove(&mut self, handle: &ReplyHandle) {
        if let Ok(place) = self.0.binary_search_by(|other| rank(other).cmp(&rank(handle))) {
            self.0.remove(place);
        }
    }

    pub fn drop_abandoned(&mut self) {
        self.0.retain(|handle| !handle.is_abandoned());
    }

    /// The replies whose prompts start with `prefix`.
    pub fn starting_with(&self, prefix: &[u32]) -> &[ReplyHandle] {
        let rest = &self.0[self.0.partition_point(|other| shareable(other) < prefix)..];
        &rest[..rest.partition_point(|other| shareable(other).starts_with(prefix))]
    }

    /// How many of `tokens` are shared by all prompts that share at least `least`, if any do.
    pub fn shared_len(&self, tokens: &[u32], least: usize) -> Option<usize> {
        let sharing = self.starting_with(tokens.get(..least)?);
        let common = |other: &ReplyHandle| {
            tokens.iter().zip(shareable(other)).take_while(|(own, other)| own == other).count()
        };
        // In a sorted list, the first and the last differ from any prompt between them the soonest.
        Some(common(sharing.first()?).min(common(sharing.last()?)))
    }
}
