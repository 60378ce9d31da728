//! What a save writes: a whole turn, or the work done on a prompt.

use std::io::{self, Seek, Write};

use serde_json::Value;

use super::backup::Backup;
use super::blobs::BlobWriter;
use super::layout::{Blob, Index, Record, Rounding, Run, Unfinished};
use crate::state::{Session, digest_of};

/// No run reaches across a multiple of this, so a rewind costs at most so many rows that were saved.
const RUN_POSITIONS: usize = 256;
const NOTE_PIECE_BYTES: usize = 64 << 10;

/// A sequence between two prompts.
pub(crate) struct Turn<'a> {
    pub session: &'a Session,
    /// How many of the session's tokens belong to it.
    pub seen: usize,
    /// The state after those. It is needed if the session has gone on, unless there are none.
    pub backup: Option<&'a Backup>,
    /// The tokens that have not been through the model.
    pub pending: &'a [u32],
    /// A conversation's settings, or null.
    pub note: &'a Value,
}

impl Turn<'_> {
    /// Whether it is the very turn that `old` holds.
    fn is(&self, old: &Record) -> bool {
        (self.seen, self.pending) == (old.seen(), &old.pending[..])
            && old.runs.iter().all(|run| holds(self.session, run))
    }

    /// Whether the work in `old` goes on from it. That is so if it is the file's turn, or if the work is
    /// on its pending tokens, as after a stop while the turns that a drop has left are computed again.
    fn keeps_work(&self, old: &Index) -> bool {
        let tokens = self.session.tokens();
        let is_on_pending = |Unfinished { record, start, .. }: &Unfinished| {
            let rest = self.pending.strip_prefix(&tokens[self.seen..]);
            (*start, record.seen()) == (self.seen, tokens.len())
                && rest.is_some_and(|rest| rest.starts_with(&record.pending))
                && record.runs.iter().all(|run| holds(self.session, run))
        };
        self.is(&old.turn) || old.unfinished.as_ref().is_some_and(is_on_pending)
    }

    /// Whether it goes on from what a file holds. Anything else goes to a new file, so that nothing of
    /// a forgotten sequence stays in the gaps.
    pub(super) fn continues(&self, old: &Index) -> bool {
        let first = old.records().find_map(|record| record.runs.first());
        let is_ours = |run: &Run| run.positions.end <= self.seen && holds(self.session, run);
        self.keeps_work(old) || first.is_some_and(is_ours)
    }

    pub(super) fn write(
        &self,
        old: Option<&Index>,
        out: &mut BlobWriter<impl Write + Seek>,
    ) -> io::Result<Index> {
        let (session, seen) = (self.session, self.seen);
        let has_logits = seen > 0 && self.backup.map_or(session.has_logits, |own| own.has_logits);
        // The state goes first, and so takes the very place of the last but one.
        let state = out.add(|out| match self.backup {
            _ if seen == 0 => Ok(()),
            Some(backup) => backup.state.copy_to(out),
            None => session.write_state(has_logits, out),
        })?;
        let runs = write_runs(session, &[seen], old, out)?;
        let mut images = Vec::new();
        for (start, image) in &session.images {
            if start + image.positions() <= seen + self.pending.len() {
                let place = image.place(*start);
                images.push((
                    place,
                    out.keep_or_add(place.digest, |out| out.write_all(&image.0.rows))?,
                ));
            }
        }
        let (bits, pending, note) =
            (session.kv_bits(), self.pending.into(), write_note(self.note, out)?);
        let unfinished =
            old.filter(|old| self.keeps_work(old)).and_then(|old| old.unfinished.clone());
        Ok(Index {
            turn: Record { bits, has_logits, runs, pending, images, note, state },
            unfinished,
        })
    }
}

/// A session in the middle of a prompt.
pub(crate) struct Work<'a> {
    pub session: &'a Session,
    /// The positions that had been through the model before the prompt.
    pub start: usize,
    pub rounding: Rounding,
    /// Whether this call saves for the first time. Any work in the file is then an earlier call's.
    pub is_first: bool,
    pub note: &'a Value,
}

impl Work<'_> {
    /// Writes it beside the turn of `old`, in place of any earlier work.
    pub(super) fn write(
        &self,
        old: &Index,
        out: &mut BlobWriter<impl Write + Seek>,
    ) -> io::Result<Index> {
        let Self { session, start, rounding, note, .. } = *self;
        let seen = session.tokens().len();
        // Whoever goes on from here has the state at the start already.
        let has_logits = session.has_logits && seen > start;
        let state = out
            .add(|out| if seen > start { session.write_state(has_logits, out) } else { Ok(()) })?;
        let runs = write_runs(session, &[start, seen], Some(old), out)?;
        let places = session.image_places(start).into_iter();
        let record = Record {
            bits: session.kv_bits(),
            has_logits,
            runs,
            pending: session.paused().map_or(Vec::new(), |(tokens, _)| tokens.to_vec()),
            images: places.map(|at| (at, Blob { digest: at.digest, ..Blob::default() })).collect(),
            note: write_note(note, out)?,
            state,
        };
        let pause = out.add(|out| session.write_pause(out))?;
        let unfinished = Some(Unfinished { record, start, rounding, pause });
        Ok(Index { turn: old.turn.clone(), unfinished })
    }
}

/// Whether `run` has the session's very tokens and rows. The session must be that long.
pub(super) fn holds(session: &Session, run: &Run) -> bool {
    session.run_digest(run.positions.clone()) == run.blob.digest
}

/// The runs up to the last of `ends`, with one that ends at each. Those that `old` has are kept.
fn write_runs(
    session: &Session,
    ends: &[usize],
    old: Option<&Index>,
    out: &mut BlobWriter<impl Write + Seek>,
) -> io::Result<Vec<Run>> {
    let (mut runs, mut start) = (Vec::new(), 0);
    for &end in ends {
        while start < end {
            let mut stored = old.into_iter().flat_map(Index::records).filter_map(|record| {
                let found = record.runs.binary_search_by_key(&start, |run| run.positions.start);
                found.ok().map(|number| &record.runs[number])
            });
            let kept = stored.find(|run| run.positions.end <= end && holds(session, run));
            let positions = match kept {
                Some(run) => run.positions.clone(),
                None => start..end.min((start + 1).next_multiple_of(RUN_POSITIONS)),
            };
            let digest = session.run_digest(positions.clone());
            let blob = out.keep_or_add(digest, |out| session.write_run(positions.clone(), out))?;
            start = positions.end;
            runs.push(Run { positions, blob });
        }
    }
    Ok(runs)
}

/// Writes the pieces of `note` that the file lacks. Each member of an object starts a piece, so that a
/// long one is kept whatever happens to the others, and costs only its end if it grows there.
fn write_note(note: &Value, out: &mut BlobWriter<impl Write + Seek>) -> io::Result<Vec<Blob>> {
    let mut pieces = Vec::new();
    let mut add = |member: usize, text: String| {
        for (number, piece) in text.as_bytes().chunks(NOTE_PIECE_BYTES).enumerate() {
            let digest = digest_of(("note", [member, number]), |out| out.write_all(piece));
            pieces.push(out.keep_or_add(digest, |out| out.write_all(piece))?);
        }
        io::Result::Ok(())
    };
    match note.as_object().filter(|members| !members.is_empty()) {
        None => add(0, note.to_string())?,
        Some(members) => {
            for (number, (key, value)) in members.iter().enumerate() {
                let opening = if number == 0 { "{" } else { "," };
                let closing = if number + 1 == members.len() { "}" } else { "" };
                add(number, format!("{opening}{}:{value}{closing}", Value::from(key.as_str())))?;
            }
        }
    }
    Ok(pieces)
}
