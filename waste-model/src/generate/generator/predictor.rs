//! A real model with its session, as the loop of a reply sees them.

use super::checkpoints::Checkpoints;
use super::resume::Resumer;
use super::sequence::{Prediction, Predictor};
use crate::generate::draft::Drafter;
use crate::persist::session_file::backup::Backup;
use crate::{Model, Observer, Prefill, Result, Session, SessionFile};

/// A model with its session, which decodes with drafts.
pub(super) struct ModelPredictor<'m> {
    pub model: &'m Model,
    /// It may be ahead of the sequence until [`settle`](Self::settle) is called.
    pub session: Session,
    pub drafter: Drafter,
    /// Only a [resumable](crate::Generator::resumable) generator has this.
    pub resumer: Option<Resumer>,
    /// How many tokens of the last prefill had been computed before it.
    pub resumed: usize,
    pub checkpoints: Checkpoints,
}

impl ModelPredictor<'_> {
    /// Drops the work on a prompt that did not end, so that the session holds only the sequence.
    pub fn settle(&mut self) -> Result<()> {
        self.resumer.as_mut().map_or(Ok(()), |resumer| resumer.settle(&mut self.session))
    }

    fn run_prompt(&mut self, tokens: &[u32], observer: &mut dyn Observer) -> Result<()> {
        if let Some(resumer) = self.resumer.as_mut().filter(|_| Resumer::keeps(tokens)) {
            self.resumed = resumer.prefill(self.model, &mut self.session, tokens, observer)?;
            return Ok(());
        }
        self.settle()?;
        if let Some(resumer) = &self.resumer {
            resumer.pass_over(self.model, &self.session, tokens, observer)?;
        }
        self.resumed = 0;
        observer.prefill(Prefill::new(self.session.tokens().len(), tokens.len()));
        self.model.eval(&mut self.session, tokens, observer).map(drop)
    }

    /// Takes a checkpoint as [`Checkpoints::take`] does, if the present call wants them.
    fn checkpoint(&mut self, end: usize, spare: u64) {
        if self.checkpoints.are_wanted {
            let file = self.resumer.as_ref().and_then(|resumer| resumer.file.as_ref());
            let beside = file.map(SessionFile::path);
            self.checkpoints.take(self.model, &self.session, end, spare, beside);
        }
    }
}

impl Predictor for ModelPredictor<'_> {
    fn context(&self) -> usize {
        self.session.context
    }

    fn seen(&self) -> &[u32] {
        let tokens = self.session.tokens();
        &tokens[..self.resumer.as_ref().and_then(Resumer::start).unwrap_or(tokens.len())]
    }

    fn prefill(&mut self, tokens: &[u32], observer: &mut dyn Observer) -> Result<&[f32]> {
        let (model, seen) = (self.model, self.seen().len());
        // The work on the prompt comes first. It may need a copy of the state, and room to pause a batch.
        let paused = tokens.len().min(model.plan().batch_tokens) as u64;
        let spare = Backup::bytes(&self.session) as u64 + paused * model.plan().paused_token_bytes;
        let end = seen + tokens.len();
        self.checkpoints.forget_after(seen);
        self.checkpoints.make_room(model, &self.session, end, spare);
        let is_at_start = self.session.tokens().len() == seen && self.session.paused().is_none();
        if is_at_start && !self.session.can_rewind() {
            self.checkpoint(end, spare);
        }
        self.run_prompt(tokens, observer)?;
        self.checkpoint(end, 0);
        Ok(self.session.logits().expect("a prompt's last batch keeps its logits"))
    }

    fn resumed(&self) -> usize {
        self.resumed
    }

    fn decode(
        &mut self,
        sequence: &[u32],
        tokens_left: usize,
        observer: &mut dyn Observer,
    ) -> Result<Prediction<'_>> {
        let was_drafted =
            sequence.last().is_some_and(|&token| self.drafter.accept_if_drafted(token));
        if !was_drafted {
            self.commit();
            let end = (sequence.len() + self.model.plan().draft_tokens).min(self.context());
            self.checkpoints.make_room(self.model, &self.session, end, 0);
            self.drafter.propose(sequence, tokens_left);
            self.drafter.run(self.model, &mut self.session, observer)?;
        }
        Ok(Prediction { logits: self.drafter.logits(&self.session), was_drafted })
    }

    fn commit(&mut self) {
        self.drafter.commit(self.model, &mut self.session);
    }

    fn logits(&self) -> Option<&[f32]> {
        self.session.logits()
    }

    fn clear(&mut self) {
        self.session.restart();
        self.checkpoints.forget_after(0);
        self.resumer.iter_mut().for_each(Resumer::forget_work);
    }
}
