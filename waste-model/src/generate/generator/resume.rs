//! Computing a prompt so that what has been done outlasts a stop, a failure or the process.
//!
//! Each batch is committed as it ends, so the session runs ahead of the sequence. A backup of the state
//! that cannot rewind takes it back, but only once something other than this prompt needs it.

use std::ops::ControlFlow;

use serde_json::Value;

use super::reuse::{Prompt, Reuse};
use crate::compute::MAX_DECODE_TOKENS;
use crate::persist::session_file::backup::Backup;
use crate::persist::session_file::contents::{self, Turn};
use crate::persist::session_file::layout::Rounding;
use crate::persist::session_file::unfinished::{Outline, SavedWork};
use crate::state::ImagePlace;
use crate::{
    Error, Loan, Logits, Model, Observer, Prefill, Progress, Result, Route, Segment, Session,
    SessionFile,
};

/// What a resumable generator keeps besides its sequence.
#[derive(Default)]
pub(super) struct Resumer {
    pub file: Option<SessionFile>,
    /// Whether the sequence goes on from the file's turn.
    pub follows_file: bool,
    pub call: Call,
    work: Option<Work>,
    /// Whether the file's work is that of a prompt which this generator has computed to its end.
    has_finished: bool,
}

/// What is known of the call that is under way.
#[derive(Default)]
pub(super) struct Call {
    /// The note of the sequence as it was before the call, if it may be saved as a turn.
    pub turn_note: Option<Value>,
    /// How many tokens the call adds to those that were pending.
    pub added: usize,
    /// The note that stays with the work on its prompt.
    pub work_note: Value,
}

/// A prompt that has not ended. What has been done of it is in the session.
struct Work {
    start: usize,
    images: Vec<ImagePlace>,
    rounding: Rounding,
    note: Value,
    /// Without this the session goes past `start` only if that is 0.
    backup: Option<Backup>,
    /// The memory of a paused batch, unless that is on disk.
    pause_loan: Option<Loan>,
}

impl Work {
    fn outline<'a>(&'a self, session: &'a Session) -> Outline<'a> {
        Outline {
            done: &session.tokens()[self.start..],
            paused: session.paused().map_or(&[], |(tokens, _)| tokens),
            has_logits: session.has_logits,
            images: &self.images,
            rounding: self.rounding,
        }
    }

    fn can_go_back(&self) -> bool {
        self.start == 0 || self.backup.is_some()
    }

    /// Takes `session` back to the start. A failure leaves it without tokens.
    fn go_back(&self, session: &mut Session) -> std::io::Result<()> {
        match &self.backup {
            Some(backup) => return backup.restore(session),
            None if self.start == 0 => session.restart(),
            None => session.abandon_pass(),
        }
        Ok(())
    }
}

impl Resumer {
    /// Whether `tokens` are worth keeping. Fewer are one step of decoding.
    pub fn keeps(tokens: &[u32]) -> bool {
        tokens.len() > MAX_DECODE_TOKENS
    }

    /// Where the work that the session holds starts.
    pub fn start(&self) -> Option<usize> {
        self.work.as_ref().map(|work| work.start)
    }

    pub fn backup(&self) -> Option<&Backup> {
        self.work.as_ref()?.backup.as_ref()
    }

    /// The notes of the work in memory and of that in the file.
    pub fn notes(&self, model: &Model) -> impl Iterator<Item = Value> {
        let saved = self
            .file
            .iter()
            .filter_map(|file| SavedWork::note(file.path(), &model.fingerprint(&mut ()).ok()?));
        self.work.iter().map(|work| work.note.clone()).chain(saved)
    }

    /// For a session that has been emptied or replaced.
    pub fn forget_work(&mut self) {
        self.work = None;
    }

    /// Drops the work. If its backup cannot be read, the next call rebuilds the state.
    pub fn settle(&mut self, session: &mut Session) -> Result<()> {
        let outcome = self.work.take().map_or(Ok(()), |work| work.go_back(session));
        outcome.map_err(|cause| self.lost_backup(&cause))
    }

    fn lost_backup(&self, cause: &std::io::Error) -> Error {
        let path = self.file.as_ref().map(|file| file.path().into()).unwrap_or_default();
        Error::State { path, reason: format!("the copy of the last turn's state is lost: {cause}") }
    }

    /// Appends `tokens` to the sequence in `session`, and returns how many had been computed before.
    pub fn prefill(
        &mut self,
        model: &Model,
        session: &mut Session,
        tokens: &[u32],
        observer: &mut dyn Observer,
    ) -> Result<usize> {
        model.check_ids(tokens)?;
        let start = self.start().unwrap_or(session.tokens().len());
        let prompt = Prompt::new(model, session, start, tokens);
        let (saved, leaves_work) = self.find_saved(model, session, &prompt, observer)?;
        let mut earlier = self
            .work
            .iter()
            .map(|work| work.outline(session))
            .chain(saved.iter().map(SavedWork::outline));
        let is_same = earlier.any(|work| prompt.continues(work));
        drop(earlier);
        self.has_finished = false;
        let work = self.take_up(model, session, &prompt, saved);
        let work = work.map_err(|cause| self.lost_backup(&cause))?;
        let (resumed, can_go_back) = (session.tokens().len() - start, work.can_go_back());
        self.work = Some(work);
        let resumed_layers = session.paused().map_or(0, |(_, layers)| layers);
        let is_from_other_prompt = resumed > 0 && !is_same;
        let whole = Prefill::new(start, tokens.len());
        observer.prefill(Prefill { resumed, resumed_layers, is_from_other_prompt, ..whole });

        let (mut done, mut has_warned) = (resumed, false);
        while done < tokens.len() {
            let size = match session.paused() {
                Some((paused, _)) => paused.len(),
                None if can_go_back => prompt.next_batch(done),
                None => tokens.len(),
            };
            let outcome = self.run_batch(model, session, &prompt, done..done + size, observer);
            // A part of a first batch is not worth the work that it would replace.
            let saves_pause = session.paused().is_some() && !(leaves_work && done == resumed);
            if (outcome.is_ok() || saves_pause)
                && let Err(error) = self.save(model, session, &prompt, done == resumed)
                && !std::mem::replace(&mut has_warned, true)
            {
                tracing::warn!("the work on this prompt is not saved: {error}");
            }
            outcome?;
            done += size;
        }
        (self.work, self.has_finished) = (None, true);
        Ok(resumed)
    }

    /// Warns of work in the file before `tokens` that are too few to [keep](Self::keeps) are run.
    pub fn pass_over(
        &self,
        model: &Model,
        session: &Session,
        tokens: &[u32],
        observer: &mut dyn Observer,
    ) -> Result<()> {
        if self.call.added > 0 {
            let prompt = Prompt::new(model, session, session.tokens().len(), tokens);
            self.find_saved(model, session, &prompt, observer)?;
        }
        Ok(())
    }

    /// The file's work, if it goes on from the session, and whether `prompt` leaves any of the file's
    /// work unused. That gets a warning.
    fn find_saved(
        &self,
        model: &Model,
        session: &Session,
        prompt: &Prompt,
        observer: &mut dyn Observer,
    ) -> Result<(Option<SavedWork>, bool)> {
        let Some(path) = self.file.as_ref().map(SessionFile::path) else {
            return Ok((None, false));
        };
        let found = SavedWork::find(path, &model.fingerprint(observer)?, session, prompt.start);
        let Some(saved) = found else { return Ok((None, false)) };
        let is_usable = saved.suits && Self::keeps(prompt.tokens);
        let reuse = if is_usable { prompt.reuse(saved.outline()) } else { Reuse::default() };
        let unused = prompt.unused(&saved, reuse, session.kv_bits()).filter(|_| !self.has_finished);
        if let Some((tokens, cause)) = &unused {
            tracing::warn!(
                "{}: {tokens} tokens of unfinished work are not used, since they were computed \
                 {cause}; the file keeps them until this prompt has finished a batch or a turn",
                path.display(),
            );
        }
        Ok((is_usable.then_some(saved), unused.is_some()))
    }

    /// Starts the work on `prompt`, with as much as it can use of the work in the session or in the file.
    fn take_up(
        &mut self,
        model: &Model,
        session: &mut Session,
        prompt: &Prompt,
        saved: Option<SavedWork>,
    ) -> std::io::Result<Work> {
        let (start, earlier) = (prompt.start, self.work.take());
        let kept =
            earlier.as_ref().map_or(Reuse::default(), |work| prompt.reuse(work.outline(session)));
        let saved = saved.map(|saved| (prompt.reuse(saved.outline()), saved));
        let saved = saved.filter(|(reuse, _)| *reuse > kept);
        let (backup, pause_loan) = earlier.map(|work| (work.backup, work.pause_loan)).unzip();
        let mut work = Work {
            start,
            images: prompt.images.clone(),
            rounding: prompt.rounding,
            note: std::mem::take(&mut self.call.work_note),
            backup: backup.flatten(),
            pause_loan: pause_loan.flatten(),
        };
        if saved.is_some() || kept == Reuse::default() {
            work.go_back(session)?;
        } else if !kept.with_pause {
            session.cut_back(start + kept.tokens);
        }
        work.pause_loan.take_if(|_| session.paused().is_none());

        let (len, path) = (prompt.tokens.len(), self.file.as_ref().map(SessionFile::path));
        let loads_rows = saved.as_ref().is_some_and(|(reuse, _)| reuse.tokens > 0);
        let paused = match &saved {
            Some((reuse, saved)) => saved.outline().paused.len() * usize::from(reuse.with_pause),
            None => session.paused().map_or(0, |(tokens, _)| tokens.len()),
        };
        // The paused batch may be that of a shorter prompt, so that another one has to follow it.
        let has_several_batches = prompt.next_batch(0) < len || (1..len).contains(&paused);
        if !work.can_go_back() && (loads_rows || has_several_batches) {
            work.backup = Backup::take(model, session, start + len, path).unwrap_or_else(|cause| {
                tracing::warn!(
                    "the work on this prompt is not kept: no copy of the state: {cause}"
                );
                None
            });
            // The prompt is then one pass, which cannot go on from a pause.
            if work.backup.is_none() {
                session.abandon_pass();
                work.pause_loan = None;
                return Ok(work);
            }
        }
        if let (Some((reuse, saved)), Some(path)) = (saved, path) {
            let end = start + reuse.tokens + paused;
            let bytes = pause_bytes(model, paused);
            let has_room = paused > 0 && model.can_lend(bytes, session, end);
            work.pause_loan = has_room.then(|| model.borrow(bytes));
            let room = session.make_room(end).map_err(std::io::Error::other);
            if let Err(cause) = room.and_then(|()| saved.load_rows(reuse.tokens, session)) {
                tracing::warn!("{}: its unfinished prompt starts over: {cause}", path.display());
                work.go_back(session)?;
            } else if paused > 0
                && let Err(cause) = saved.load_pause(session, (!has_room).then_some(path))
            {
                tracing::warn!("{}: its unfinished batch starts over: {cause}", path.display());
            }
        }
        Ok(work)
    }

    fn run_batch(
        &mut self,
        model: &Model,
        session: &mut Session,
        prompt: &Prompt,
        batch: std::ops::Range<usize>,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        let loan = &mut self.work.as_mut().expect("the prompt has been taken up").pause_loan;
        let (bytes, len) = (pause_bytes(model, batch.len()), prompt.tokens.len());
        let has_room = loan.is_some() || model.can_lend(bytes, session, prompt.start + batch.end);
        let beside = self.file.as_ref().filter(|_| !has_room).map(SessionFile::path);
        let can_pause = batch.len() <= model.plan().batch_tokens && (has_room || beside.is_some());
        let layers = model.manifest().model().layers.len();
        let mut observer = WholePrompt {
            observer,
            before: (batch.start * layers) as u64,
            total: (len * layers) as u64,
            on_stop: &mut || {
                if can_pause && has_room && loan.is_none() {
                    *loan = Some(model.borrow(bytes));
                }
            },
        };
        let logits = if batch.end == len { Logits::Last } else { Logits::None };
        let mut segment = Segment::new(session, &prompt.tokens[batch]).logits(logits);
        (segment.prompt_tokens, segment.pause_beside) = (len, beside);
        let outcome = model.forward(&mut [segment.pausable(can_pause)], &mut observer);
        loan.take_if(|_| session.paused().is_none());
        outcome
    }

    fn save(
        &mut self,
        model: &Model,
        session: &Session,
        prompt: &Prompt,
        is_first: bool,
    ) -> Result<()> {
        let (Some(file), Some(work)) = (&mut self.file, &self.work) else { return Ok(()) };
        let Work { start, rounding, note, backup, .. } = work;
        let pending = &prompt.tokens[..prompt.tokens.len().saturating_sub(self.call.added)];
        let has_turn = work.can_go_back() || session.tokens().len() == *start;
        let turn = self.call.turn_note.as_ref().filter(|_| has_turn);
        let turn =
            turn.map(|note| Turn { session, seen: *start, backup: backup.as_ref(), pending, note });
        let work = contents::Work { session, start: *start, rounding: *rounding, is_first, note };
        model.save_work(file, &work, turn.as_ref(), self.follows_file)
    }
}

fn pause_bytes(model: &Model, tokens: usize) -> u64 {
    tokens as u64 * model.plan().paused_token_bytes
}

/// Reports the pass over one batch as a part of one over the whole prompt.
struct WholePrompt<'a> {
    observer: &'a mut dyn Observer,
    before: u64,
    total: u64,
    on_stop: &'a mut dyn FnMut(),
}

impl Observer for WholePrompt<'_> {
    fn progress(&mut self, progress: Progress) -> ControlFlow<()> {
        let (done, total) = (self.before + progress.done, self.total);
        // A pass ignores the answer to its last report. The next batch makes the same one.
        if progress.done == progress.total && done < total {
            return ControlFlow::Continue(());
        }
        let answer = self.observer.progress(Progress { done, total, ..progress });
        if answer.is_break() && done < total {
            (self.on_stop)();
        }
        answer
    }

    fn route(&mut self, route: &Route) {
        self.observer.route(route);
    }
}
