//! The model's recent replies, of which the least recently used are forgotten first.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use sha2::{Digest as _, Sha256};

use super::journal::Journal;
use super::{Context, Digest, Origin, PromptHasher, Reply};

/// The memory of a reply besides its tokens, with its entries in both maps.
const REPLY_BYTES: usize = 384;
/// The most replies to one prompt that a turn is compared with.
const MAX_CANDIDATES: usize = 128;

/// The replies that the server remembers. All of its threads share it.
pub(crate) struct ReplyStore {
    /// It stands for the weights, so that no reply of another model is ever found.
    seed: [u8; 16],
    replies: Mutex<Replies>,
    journal: Option<Mutex<Journal>>,
}

#[derive(Default)]
struct Replies {
    /// Each reply, under the digest of its prompt and the time of its last use.
    by_prompt: BTreeMap<(Digest, u64), Arc<Reply>>,
    by_time: BTreeMap<u64, Digest>,
    time: u64,
    bytes: usize,
    capacity: usize,
}

impl ReplyStore {
    /// A store of up to `capacity` bytes. With a `folder`, its replies outlast a restart.
    pub fn open(seed: [u8; 16], capacity: usize, folder: Option<&Path>) -> Self {
        let mut replies = Replies { capacity, ..Replies::default() };
        let journal = folder.map(|folder| Journal::new(folder, capacity));
        for reply in journal.iter().flat_map(Journal::read) {
            replies.insert(reply.into());
        }
        Self { seed, replies: replies.into(), journal: journal.map(Mutex::new) }
    }

    /// Keeps the `tokens` that the model has written after a prompt.
    pub fn remember(&self, origin: &Origin, tokens: &[u32]) {
        let reply = Arc::new(Reply { origin: origin.clone(), tokens: tokens.into() });
        if lock(&self.replies).insert(reply.clone())
            && let Some(journal) = &self.journal
        {
            lock(journal).append(&reply, || lock(&self.replies).oldest_first());
        }
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.replies).by_time.is_empty()
    }

    /// The memory that the replies take.
    pub fn bytes(&self) -> usize {
        lock(&self.replies).bytes
    }

    pub(super) fn hasher(&self) -> PromptHasher {
        PromptHasher(Sha256::new_with_prefix(self.seed))
    }

    /// The replies to a prompt, starting with the most recently used.
    pub(super) fn find(&self, prompt: Digest, context: &Context) -> Vec<Arc<Reply>> {
        let replies = lock(&self.replies);
        let all = replies.to_prompt(prompt).rev().map(|(_, reply)| reply);
        all.filter(|reply| context.admits(&reply.origin)).take(MAX_CANDIDATES).cloned().collect()
    }

    /// Marks a reply as just used.
    pub(super) fn touch(&self, reply: Arc<Reply>) {
        lock(&self.replies).insert(reply);
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn bytes(reply: &Reply) -> usize {
    REPLY_BYTES + reply.origin.bytes() + 4 * reply.tokens.len()
}

impl Replies {
    fn to_prompt(&self, prompt: Digest) -> impl DoubleEndedIterator<Item = (u64, &Arc<Reply>)> {
        let found = self.by_prompt.range((prompt, 0)..=(prompt, u64::MAX));
        found.map(|(&(_, time), reply)| (time, reply))
    }

    /// Makes a reply the most recently used, and says whether it is new.
    fn insert(&mut self, reply: Arc<Reply>) -> bool {
        let prompt = reply.origin.prompt;
        let known =
            self.to_prompt(prompt).rfind(|(_, other)| **other == reply).map(|(time, _)| time);
        known.into_iter().for_each(|time| self.remove(time));
        (self.time, self.bytes) = (self.time + 1, self.bytes + bytes(&reply));
        self.by_time.insert(self.time, prompt);
        self.by_prompt.insert((prompt, self.time), reply);
        while self.bytes > self.capacity
            && let Some((&oldest, _)) = self.by_time.first_key_value()
        {
            self.remove(oldest);
        }
        known.is_none()
    }

    fn remove(&mut self, time: u64) {
        let prompt = self.by_time.remove(&time);
        let reply = prompt.and_then(|prompt| self.by_prompt.remove(&(prompt, time)));
        self.bytes -= reply.map_or(0, |reply| bytes(&reply));
    }

    fn oldest_first(&self) -> Vec<Arc<Reply>> {
        self.by_time
            .iter()
            .map(|(&time, &prompt)| self.by_prompt[&(prompt, time)].clone())
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const CAPACITY: usize = 3 * (REPLY_BYTES + 404);

    fn remember(store: &ReplyStore, number: u8) {
        let origin = Origin { prompt: [number; 32], opening: vec![7], images: 0, context: [0; 32] };
        store.remember(&origin, &[number.into(); 100]);
    }

    fn kept(store: &ReplyStore) -> Vec<u32> {
        lock(&store.replies).oldest_first().iter().map(|reply| reply.tokens[99]).collect()
    }

    #[test]
    fn the_least_recently_used_reply_is_forgotten() {
        let store = ReplyStore::open([0; 16], CAPACITY, None);
        [1, 2, 3, 1, 4].into_iter().for_each(|number| remember(&store, number));
        assert_eq!(kept(&store), [3, 1, 4]);
    }

    #[test]
    fn the_journal_is_bounded_and_outlasts_damage() {
        let folder = tempfile::tempdir().unwrap();
        let open = || ReplyStore::open([0; 16], CAPACITY, Some(folder.path()));
        let (store, path) = (open(), folder.path().join("replies.log"));
        for number in 1..=40 {
            remember(&store, number);
            assert!(fs::metadata(&path).unwrap().len() <= 2 * CAPACITY as u64);
        }
        assert_eq!(kept(&open()), [38, 39, 40]);

        let whole = fs::read(&path).unwrap();
        let mut flipped = whole.clone();
        flipped[whole.len() - 100] ^= 1;
        for damaged in [&whole[..whole.len() - 1], &flipped] {
            fs::write(&path, damaged).unwrap();
            remember(&open(), 41);
            assert!(kept(&open()).ends_with(&[38, 39, 41]));
        }
        fs::write(&path, [0xff; 100]).unwrap();
        assert!(open().is_empty());
    }
}
