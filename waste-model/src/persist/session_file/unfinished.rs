//! Reading the work on a prompt that a file of version 2 holds beside its turn.

use std::fs::File;
use std::io;
use std::path::Path;

use serde_json::Value;

use super::contents::holds;
use super::layout::{Rounding, Stored, Unfinished, damaged};
use super::lock::SaveLock;
use super::turn::{check_sizes, extend, read_tokens};
use super::{require_regular, resolve};
use crate::KvBits;
use crate::state::{ImagePlace, Session};

/// What the work on a prompt was done for, which tells how much of it another prompt can use.
#[derive(Clone, Copy)]
pub(crate) struct Outline<'a> {
    /// The prompt's tokens that have been through every layer.
    pub done: &'a [u32],
    /// Those of the paused batch.
    pub paused: &'a [u32],
    pub has_logits: bool,
    pub images: &'a [ImagePlace],
    pub rounding: Rounding,
}

/// A file with unfinished work. Nobody saves to it while this lives.
pub(crate) struct SavedWork {
    stored: Stored,
    work: Unfinished,
    done: Vec<u32>,
    images: Vec<ImagePlace>,
    /// Whether it goes on from the session. If not, its outline lists no finished token.
    pub suits: bool,
    _lock: Option<SaveLock>,
}

impl SavedWork {
    /// The work in the file at `path`, if that can be read and has any. It is of use only if it goes on
    /// from the very rows that `session` has for its first `start` positions.
    pub fn find(
        path: &Path,
        fingerprint: &[u8; 32],
        session: &Session,
        start: usize,
    ) -> Option<Self> {
        let (mut stored, _lock) = open(path, fingerprint)?;
        let work = stored.index.unfinished.take()?;
        let record = &work.record;
        let (before, after) =
            record.runs.split_at(record.runs.partition_point(|run| run.positions.end <= start));
        let suits = (work.start, record.bits) == (start, session.kv_bits())
            && before.last().map_or(0, |run| run.positions.end) == start
            && record.seen() <= session.context
            && check_sizes(record, start, session).is_ok()
            && before.iter().all(|run| holds(session, run));
        let mut done = Vec::new();
        for run in after.iter().filter(|_| suits) {
            done.extend(read_tokens(run, &mut stored.peek(&run.blob)).ok()?);
        }
        let images = record.images.iter().map(|(place, _)| *place).collect();
        Some(Self { stored, work, done, images, suits, _lock })
    }

    /// The note of the work in the file at `path`, if that can be read and has any.
    pub fn note(path: &Path, fingerprint: &[u8; 32]) -> Option<Value> {
        let (stored, _lock) = open(path, fingerprint)?;
        stored.read_note(&stored.index.unfinished.as_ref()?.record.note).ok()
    }

    /// How many of its tokens have been through every layer.
    pub fn finished(&self) -> usize {
        self.work.record.seen().saturating_sub(self.work.start)
    }

    pub fn bits(&self) -> KvBits {
        self.work.record.bits
    }

    pub fn outline(&self) -> Outline<'_> {
        let Unfinished { record, rounding, .. } = &self.work;
        let (done, paused, images) = (&self.done[..], &record.pending[..], &self.images[..]);
        Outline { done, paused, has_logits: record.has_logits, images, rounding: *rounding }
    }

    /// Adds the first `count` tokens of the work to `session`, which is at its start. A failure leaves
    /// the session to be taken back there.
    pub fn load_rows(&self, count: usize, session: &mut Session) -> io::Result<()> {
        extend(&self.stored, &self.work.record, &self.done[..count], session)
    }

    /// Gives the paused batch to a session that has all the rows. After a failure it has no such batch.
    /// Its activations stay on disk if there is a file to put them `beside`.
    pub fn load_pause(&self, session: &mut Session, beside: Option<&Path>) -> io::Result<()> {
        let Unfinished { record, pause, .. } = &self.work;
        let read = self.stored.read_blob(pause, |source| {
            session.read_pause(record.bits, beside, source)?;
            let is_listed = session.paused().is_none_or(|(tokens, _)| tokens == record.pending);
            is_listed.then_some(()).ok_or_else(damaged)
        });
        read.inspect_err(|_| session.abandon_pass())
    }
}

fn open(path: &Path, fingerprint: &[u8; 32]) -> Option<(Stored, Option<SaveLock>)> {
    let file = require_regular(path).and_then(|()| File::open(path)).ok()?;
    let lock = SaveLock::take(&resolve(path)).ok();
    Some((Stored::read(file, fingerprint).ok()?, lock))
}
