//! Saving what replies have computed, and ending them once that is on disk.
//!
//! A save copies the session into the prefix cache, and a writer thread takes it from there while
//! the reply goes on. If there is no room for the copy, the writer borrows the session itself, and
//! that one reply waits.

use waste_model::{Logits, PrefixKey};

use super::Scheduler;
use super::interrupted::ParkedSession;
use super::job::Job;
use super::submission::ReplyHandle;
use super::writers::{LendableSession, Write};
use crate::api::ReplyEvent;

/// A job that has ended, and whose session waits for a writer.
pub(super) struct RetiredJob {
    id: u64,
    session: LendableSession,
    pub key: PrefixKey,
    /// The most positions that the session has held.
    positions: usize,
    /// The memory that the job was granted.
    granted: u64,
    /// Whether the prefix cache took the whole session. It is `None` until the last save has begun.
    is_saved: Option<bool>,
}

/// The last event of a reply, which is held back until the job's checkpoints are on disk.
pub(super) struct PendingFinish {
    pub job: u64,
    pub handle: ReplyHandle,
    pub event: ReplyEvent,
}

impl Scheduler<'_> {
    /// Saves the session of a job that keeps running.
    pub(super) fn save(&mut self, index: usize, logits: Logits) {
        let job = &mut self.jobs[index];
        let save = self.prefixes.start_save(&mut job.session, &job.choice.key, logits);
        match save.is_empty() {
            true => drop(self.prefixes.finish_save(save)),
            false => self.writers.start(job.id, save, &job.session),
        }
    }

    /// Ends a job, and keeps what it has computed.
    pub(super) fn retire(&mut self, index: usize) {
        let Job { id, choice, session, inherited_positions, granted, .. } = self.jobs.remove(index);
        if choice.reason.is_none() {
            self.interrupted.remember(&choice.handle, &choice.key, choice.reply());
        }
        choice.remember();
        let positions = inherited_positions.max(choice.key.tokens().len());
        self.release(RetiredJob {
            id,
            session,
            key: choice.key,
            positions,
            granted,
            is_saved: None,
        });
        self.make_room(0);
    }

    /// Saves a retired session for the last time, and then frees or parks it. If a writer has the
    /// session, this is called again when that write ends.
    fn release(&mut self, mut retired: RetiredJob) {
        if retired.is_saved.is_none() && !retired.session.is_lent() {
            let save = self.prefixes.start_save(&mut retired.session, &retired.key, Logits::None);
            retired.is_saved = Some(save.is_whole());
            match save.is_empty() {
                true => drop(self.prefixes.finish_save(save)),
                false => self.writers.start(retired.id, save, &retired.session),
            }
        }
        if retired.session.is_lent() {
            self.retired.push(retired);
        } else if retired.is_saved == Some(false) || retired.session.paused().is_some() {
            let RetiredJob { session, key, positions, granted, .. } = retired;
            let session = session.into_inner();
            self.interrupted.park(ParkedSession {
                session,
                key,
                positions,
                bytes: granted,
                age: 0,
            });
        }
    }

    /// Handles a write that has ended.
    pub(super) fn finish_write(&mut self, mut write: Write) {
        let is_whole = self.prefixes.finish_save(std::mem::take(&mut write.save));
        let is_lender = |retired: &RetiredJob| write.has_session() && retired.id == write.job;
        let lender = self.retired.iter().position(is_lender);
        drop(write);
        if let Some(mut retired) = lender.map(|index| self.retired.remove(index)) {
            retired.is_saved = retired.is_saved.and(Some(is_whole));
            self.release(retired);
        }
        self.make_room(0);
        self.send_finishes();
    }

    /// Sends the last event of each reply whose checkpoints are all on disk. A client may rely on
    /// them being there once its reply has ended.
    pub(super) fn send_finishes(&mut self) {
        self.update_metrics();
        let is_due = |finish: &mut PendingFinish| !self.writers.is_writing_for(finish.job);
        for PendingFinish { handle, event, .. } in self.pending_finishes.extract_if(.., is_due) {
            handle.send(Ok(event));
        }
    }

    /// The memory of the sessions whose jobs have ended.
    pub(super) fn retired_bytes(&self) -> u64 {
        self.retired.iter().map(|retired| retired.granted).sum()
    }

    /// The memory that no job can have until the writers are done with it.
    pub(super) fn writing_bytes(&self) -> u64 {
        self.retired_bytes() + self.prefixes.pinned_bytes()
    }

    /// Whether the jobs cannot have `more` bytes until a write has ended.
    pub(super) fn must_wait_for_writes(&self, more: u64) -> bool {
        let writing = self.writing_bytes();
        writing > 0 && self.granted_bytes() + writing + more > self.capacity
    }
}
