//! Running forward passes, so that one which fails leaves its sessions as they were.

use super::{Model, Snapshot};
use crate::network::{DraftOutcome, Runtime};
use crate::options::CheckPolicy;
use crate::state::{Logits, Segment, Session};
use crate::{Error, Observer, Result};

impl Model {
    /// Appends `tokens` to `session`, and returns the logits after the last.
    ///
    /// On failure the session is as it was.
    pub fn eval<'s>(
        &self,
        session: &'s mut Session,
        tokens: &[u32],
        observer: &mut dyn Observer,
    ) -> Result<&'s [f32]> {
        self.forward(&mut [Segment::new(session, tokens)], observer)?;
        Ok(session.logits().expect("a segment keeps its last logits by default"))
    }

    /// Appends each segment's tokens to its session, in batches that read each weight once.
    ///
    /// On failure every session is as it was. A pass allocates nothing, unless it is
    /// [paused](Segment::pausable).
    pub fn forward(&self, segments: &mut [Segment], observer: &mut dyn Observer) -> Result<()> {
        self.attempt(segments, observer)?;
        segments.iter_mut().for_each(Segment::commit);
        Ok(())
    }

    /// Runs a pass, and leaves its tokens tentative.
    pub(crate) fn attempt(
        &self,
        segments: &mut [Segment],
        observer: &mut dyn Observer,
    ) -> Result<()> {
        segments.iter().try_for_each(|segment| self.check_segment(segment))?;
        if segments.is_empty() {
            return Ok(());
        }
        let _bound = self.bind()?;
        let mut runtime = self.runtime.lock();
        let mut pass = self.network.forward(&mut runtime, segments, observer);
        // A drive that fails is replaced within the read, but one that hangs shows only here.
        if matches!(pass, Err(Error::Expert { .. }))
            && runtime.cache.source().drop_silent(self.read_timeout / 2)
            && self.can_repeat(segments)
        {
            pass = self.network.forward(&mut runtime, segments, observer);
        }
        *self.snapshot.lock() = Snapshot::of(&runtime);
        self.warn_of_fallback(&runtime);
        if self.shows_unchecked_damage(&runtime, &pass) {
            self.identity.note_damage();
        }
        if pass.is_err() {
            let sessions = segments.iter_mut().map(|segment| &mut *segment.session);
            sessions.filter(|session| session.paused().is_none()).for_each(Session::abandon_pass);
        }
        pass
    }

    /// Whether a pass has shown that weights which earlier passes used unchecked are not sound.
    fn shows_unchecked_damage(&self, runtime: &Runtime, pass: &Result<()>) -> bool {
        let is_not_finite = matches!(pass, Err(Error::NotFinite { .. } | Error::Tensor { .. }));
        match self.check_policy {
            CheckPolicy::Never => is_not_finite || runtime.cache.source().has_found_damage(),
            _ => is_not_finite && self.manifest().trunk().iter().any(|entry| entry.crc.is_none()),
        }
    }

    /// Whether a pass that failed in a layer can be run again. It must have given no logits to the
    /// observer, and must not be a draft, whose replay log is used up. A pass that was resumed from a
    /// file may also lack its images, which only the first layer needs.
    fn can_repeat(&self, segments: &[Segment]) -> bool {
        let tokens: usize = segments.iter().map(|segment| segment.tokens.len()).sum();
        let is_silent = |s: &Segment| s.logits != Logits::All || tokens <= self.plan.batch_tokens;
        let placeholder = self.image_placeholder().ok();
        let has_images = |Segment { session, tokens, .. }: &Segment| {
            let mut ids = (session.tokens().len()..).zip(*tokens);
            ids.all(|(at, &id)| Some(id) != placeholder || session.image_row(at, id).is_some())
        };
        segments.iter().all(|s| s.replay_log.is_none() && is_silent(s) && has_images(s))
    }

    /// Commits the `tokens` that stand of a draft of `count`, and the `logits` after them.
    pub(crate) fn commit_draft(
        &self,
        session: &mut Session,
        tokens: &[u32],
        count: usize,
        replay_log: &[f32],
        logits: &[f32],
    ) {
        if tokens.len() < count {
            // The pass itself has shown that binding works.
            let _bound = self.bind();
            let outcome = DraftOutcome { run: count, kept: tokens.len() };
            self.network.rewind_draft(&mut self.runtime.lock(), session, replay_log, outcome);
        }
        session.next_logits.copy_from_slice(logits);
        session.commit(tokens, Logits::Last);
    }

    /// Refuses a segment that cannot be run.
    fn check_segment(&self, Segment { session, tokens, .. }: &Segment) -> Result<()> {
        self.check_own(session)?;
        if tokens.is_empty() {
            Err(Error::EmptyPrompt)
        } else if tokens.len() > session.room() {
            Err(Error::ContextFull {
                needed: tokens.len(),
                room: session.room(),
                context: self.plan.ctx,
            })
        } else {
            self.check_ids(tokens)
        }
    }

    pub(crate) fn check_ids(&self, tokens: &[u32]) -> Result<()> {
        let vocab = self.container.model().vocab;
        let unknown = tokens.iter().find(|&&id| id as usize >= vocab);
        unknown.map_or(Ok(()), |&id| Err(Error::UnknownToken { id, vocab }))
    }
}
