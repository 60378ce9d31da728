//! The page's replies by id. Of the finished ones, the oldest is forgotten first.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::sync::{oneshot, watch};

use super::folder::Folder;
use super::transcript::Transcript;
use super::{Follower, Recorder, ReplyId};
use crate::api::Result;
use crate::memory::Purpose;
use crate::prepare::PreparedRequest;
use crate::scheduler::RequestQueue;
use crate::shared::Shared;

/// The most finished replies that are kept. The queue bounds the others.
pub(in crate::web) const MAX_KEPT_REPLIES: usize = 64;

/// The replies that are running, and those that have finished and wait for the page to fetch them.
pub(crate) struct KeptReplies {
    /// The finished ones are in the order in which they ended.
    entries: Mutex<Vec<Entry>>,
    /// The memory that the finished ones share.
    capacity: usize,
    folder: Option<Folder>,
}

struct Entry {
    id: ReplyId,
    transcript: watch::Sender<Transcript>,
    /// Dropping it stops the reply.
    stop: Option<oneshot::Sender<()>>,
}

impl Entry {
    /// Its memory, if it has finished.
    fn finished_bytes(&self) -> Option<usize> {
        let transcript = self.transcript.borrow();
        transcript.ending.is_some().then(|| transcript.bytes())
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.transcript.send_modify(Transcript::forget);
    }
}

impl KeptReplies {
    /// A store with the replies that an earlier server has left in the state folder, if there is one.
    pub fn open(shared: &Shared) -> Self {
        let capacity = shared.limits.bytes(Purpose::PageReplies);
        let folder = shared.settings.state_dir.as_deref().map(Folder::new);
        let store = Self { entries: Mutex::default(), capacity, folder };
        for (id, transcript) in store.folder.iter().flat_map(|folder| folder.read(capacity)) {
            store.lock().push(Entry { id, transcript: watch::Sender::new(transcript), stop: None });
            store.remove_files(&store.evict());
        }
        store
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Queues a request, behind about so many others `ahead`, unless there is a reply with this `id`.
    /// The caller must run the recorder, and then [`finish`](Self::finish) the reply.
    pub fn start(
        &self,
        id: ReplyId,
        queue: &RequestQueue,
        request: PreparedRequest,
        ahead: usize,
    ) -> Result<Option<Recorder>> {
        let mut entries = self.lock();
        if entries.iter().any(|entry| entry.id == id) {
            return Ok(None);
        }
        let (stop, stopped) = oneshot::channel();
        let recorder = Recorder::start(queue, request, ahead, self.capacity, stopped)?;
        entries.push(Entry { id, transcript: recorder.transcript.clone(), stop: Some(stop) });
        Ok(Some(recorder))
    }

    fn transcript(&self, id: ReplyId) -> Option<watch::Receiver<Transcript>> {
        self.lock().iter().find(|entry| entry.id == id).map(|entry| entry.transcript.subscribe())
    }

    /// A new reader of a reply, if that is known.
    pub fn follow(&self, id: ReplyId) -> Option<Follower> {
        self.transcript(id).map(Follower::new)
    }

    /// Stops a reply and waits for its end. It says whether the reply is known.
    pub async fn stop(&self, id: ReplyId) -> bool {
        if let Some(entry) = self.lock().iter_mut().find(|entry| entry.id == id) {
            entry.stop = None;
        }
        let Some(follower) = self.follow(id) else { return false };
        follower.ended().await;
        true
    }

    /// Waits until all replies that are running now have ended.
    pub async fn all_ended(&self) {
        let follow = |entry: &Entry| Follower::new(entry.transcript.subscribe());
        let followers: Vec<_> = self.lock().iter().map(follow).collect();
        for follower in followers {
            follower.ended().await;
        }
    }

    /// Ends a reply with the JSON of its last event, and returns the ids of those that make way for it.
    pub fn finish(&self, id: ReplyId, ending: String) -> Vec<ReplyId> {
        let mut entries = self.lock();
        if let Some(index) = entries.iter().position(|entry| entry.id == id) {
            entries[index].transcript.send_modify(|transcript| transcript.end(ending));
            entries[index..].rotate_left(1);
        }
        drop(entries);
        self.evict()
    }

    /// Forgets the oldest finished replies until the rest are within the bounds, and returns their ids.
    fn evict(&self) -> Vec<ReplyId> {
        let (mut entries, mut evicted) = (self.lock(), Vec::new());
        let sizes = || entries.iter().filter_map(Entry::finished_bytes);
        let (mut count, mut bytes) = (sizes().count(), sizes().sum::<usize>());
        entries.retain(|entry| match entry.finished_bytes() {
            Some(size) if count > MAX_KEPT_REPLIES || bytes > self.capacity => {
                (count, bytes) = (count - 1, bytes - size);
                evicted.push(entry.id);
                false
            }
            _ => true,
        });
        evicted
    }

    /// Forgets a reply if it has finished.
    pub fn forget(&self, id: ReplyId) {
        self.lock().retain(|entry| entry.id != id || entry.finished_bytes().is_none());
    }

    /// Whether finished replies are also kept in files.
    pub fn has_files(&self) -> bool {
        self.folder.is_some()
    }

    /// Writes the file of a reply that is about to be finished with `ending`. It waits for the disk.
    pub fn write_file(&self, id: ReplyId, ending: &str) {
        if let Some((folder, transcript)) = self.folder.as_ref().zip(self.transcript(id)) {
            folder.write(id, &transcript.borrow(), ending);
        }
    }

    /// Removes the files of replies that have been forgotten. It waits for the disk.
    pub fn remove_files(&self, ids: &[ReplyId]) {
        if let Some(folder) = &self.folder {
            ids.iter().for_each(|&id| folder.remove(id));
        }
    }
}
