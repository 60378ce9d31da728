//! Saving what replies have computed, and ending them once that is on disk.
//!
//! A save copies the session into the prefix cache, and a writer thread takes it from there while
//! the reply goes on. If there is no room for the copy, the writer borrows the session itself, and
//! that one reply waits.
//!
//! A long prompt is saved after each batch. It waits until that is on disk, so that a kill costs it
//! no more than one batch.

use waste_model::{Logits, PendingSave, PrefixKey, Prefixes};

use super::Scheduler;
use super::choice::Choice;
use super::interrupted::{ParkedSession, computed_tokens};
use super::job::Job;
use super::submission::ReplyHandle;
use super::writers::{LendableSession, Write, Writers};
use crate::api::ReplyEvent;

/// A long prompt keeps a state about this often, for later prompts that branch off in mid-message.
const STATE_INTERVAL_TOKENS: usize = 2048;

/// A job that has ended, and whose session waits for a writer.
pub(super) struct RetiredJob {
    id: u64,
    session: LendableSession,
    pub key: PrefixKey,
    /// The most positions that the session has held.
    pub positions: usize,
    /// The memory that the job was granted.
    granted: u64,
    /// Whether it ended before all of its prompt was computed.
    is_prefilling: bool,
    /// Whether the prefix cache took the whole session. It is `None` until the last save has begun.
    is_saved: Option<bool>,
}

/// The last event of a reply, which is held back until the job's checkpoints are on disk.
pub(super) struct PendingFinish {
    pub job: u64,
    pub handle: ReplyHandle,
    pub event: ReplyEvent,
}

impl<'a> Scheduler<'a> {
    /// Saves the session of a job that keeps running, and says whether all of it has found room.
    pub(super) fn save(&mut self, index: usize, logits: Logits) -> bool {
        let Job { id, session, choice, .. } = &mut self.jobs[index];
        let save = self.prefixes.start_save(session, &choice.key, logits);
        let (is_whole, lent) = (save.is_whole(), save.needs_session().then_some(&*session));
        write(&mut self.prefixes, &mut self.writers, *id, save, lent);
        is_whole
    }

    /// Saves a job between two batches of its prompt. It lends its session, and so waits for the write.
    pub(super) fn save_progress(&mut self, index: usize) {
        let is_lasting = self.is_state_lasting(&self.jobs[index]);
        let Job { id, session, choice, .. } = &mut self.jobs[index];
        let save = match is_lasting {
            true => self.prefixes.start_save(session, &choice.key, Logits::None),
            false => self.prefixes.start_progress_save(session, &choice.key),
        };
        write(&mut self.prefixes, &mut self.writers, *id, save, Some(&*session));
    }

    /// Whether a job's state must outlast its next one. That is so at intervals, and if a queued prompt
    /// branches off within the next batch, since this state is then the last that can serve it.
    fn is_state_lasting(&self, job: &Job) -> bool {
        let seen = job.session.tokens().len();
        let batch = seen..seen + job.chunk(self.shared.model.plan());
        let mut keys = self.waiting.iter().filter_map(|waiting| waiting.key.as_ref());
        batch.contains(&seen.next_multiple_of(STATE_INTERVAL_TOKENS))
            || keys.any(|key| batch.contains(&key.common(&job.choice.key)))
    }

    /// Gives the newest job the layers of its next batch that were saved when it was interrupted.
    pub(super) fn resume_newest(&mut self) {
        let Some(job) = self.jobs.last_mut() else { return };
        if job.choice.reason.is_some() || job.session.paused().is_some() {
            return;
        }
        self.prefixes.resume(&mut job.session, &job.choice.key);
        let cached =
            computed_tokens(&job.session, self.shared.layers()).min(job.choice.prompt_len());
        job.cached = job.cached.max(cached);
    }

    /// Ends a job, and keeps what it has computed.
    pub(super) fn retire(&mut self, index: usize) {
        let choice = self.end_job(index, 0);
        // No line of a batch is sent again or follows from a reply, and room is made once for each pass.
        if !self.is_batch() {
            self.keep_tokens(&choice);
            self.make_room(0);
        }
    }

    /// Takes a job's reply, which holds `kept` bytes of its memory, and saves and frees its session.
    pub(super) fn end_job(&mut self, index: usize, kept: u64) -> Choice<'a> {
        let positions = self.jobs[index].positions();
        if self.is_batch()
            && !self.jobs[index].session.is_lent()
            && !self.is_worth_keeping(&self.jobs[index])
        {
            return self.jobs.remove(index).choice;
        }
        let Job { id, choice, session, granted, is_prefilling, .. } = self.jobs.remove(index);
        let (key, granted) = (choice.key.clone(), granted.saturating_sub(kept));
        self.release(RetiredJob {
            id,
            session,
            key,
            positions,
            granted,
            is_prefilling,
            is_saved: None,
        });
        choice
    }

    /// Keeps the tokens of a reply that has ended, for a retry and for the prompts that follow it.
    pub(super) fn keep_tokens(&mut self, choice: &Choice) {
        if choice.reason.is_none() {
            self.interrupted.remember(&choice.handle, &choice.key, choice.reply());
        }
        choice.remember();
    }

    /// Saves a retired session for the last time, and then frees or parks it. If a writer has the
    /// session, this is called again when that write ends.
    fn release(&mut self, mut retired: RetiredJob) {
        if retired.is_saved.is_none() && !retired.session.is_lent() {
            let RetiredJob { id, session, key, is_prefilling, is_saved, .. } = &mut retired;
            let save = match is_prefilling {
                true => self.prefixes.start_progress_save(session, key),
                false => self.prefixes.start_save(session, key, Logits::None),
            };
            *is_saved = Some(save.is_whole());
            let lent = save.needs_session().then_some(&*session);
            write(&mut self.prefixes, &mut self.writers, *id, save, lent);
        }
        if retired.session.is_lent() {
            self.retired.push(retired);
        } else if retired.is_saved == Some(false) || retired.session.paused().is_some() {
            let RetiredJob { session, key, positions, granted, .. } = retired;
            let session = session.into_inner();
            let parked = ParkedSession { session, key, positions, bytes: granted, age: 0 };
            self.interrupted.park(parked, self.memory.checkpoints);
        }
    }

    /// Handles a write that has ended.
    pub(super) fn finish_write(&mut self, mut write: Write) {
        let is_whole = self.prefixes.finish_save(std::mem::take(&mut write.save));
        let (id, was_lent) = (write.job, write.has_session());
        let lender = self.retired.iter().position(|retired| was_lent && retired.id == id);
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
        writing > 0 && self.granted_bytes() + writing + more > self.memory.capacity
    }
}

/// Hands a job's save to the writers, unless it has nothing for them to do.
fn write(
    prefixes: &mut Prefixes,
    writers: &mut Writers,
    job: u64,
    save: PendingSave,
    lent: Option<&LendableSession>,
) {
    match save.is_empty() {
        true => drop(prefixes.finish_save(save)),
        false => writers.start(job, save, lent),
    }
}
