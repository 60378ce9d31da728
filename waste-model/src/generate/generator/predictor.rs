//! A real model with its session, as the loop of a reply sees them.

use super::resume::Resumer;
use super::sequence::{Prediction, Predictor};
use crate::generate::draft::Drafter;
use crate::{Model, Observer, Prefill, Result, Session};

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
}

impl ModelPredictor<'_> {
    /// Drops the work on a prompt that did not end, so that the session holds only the sequence.
    pub fn settle(&mut self) -> Result<()> {
        self.resumer.as_mut().map_or(Ok(()), |resumer| resumer.settle(&mut self.session))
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
        if let Some(resumer) = self.resumer.as_mut().filter(|_| Resumer::keeps(tokens)) {
            self.resumed = resumer.prefill(self.model, &mut self.session, tokens, observer)?;
            return Ok(self.session.logits().expect("a prompt's last batch keeps its logits"));
        }
        self.settle()?;
        if let Some(resumer) = &self.resumer {
            resumer.pass_over(self.model, &self.session, tokens, observer)?;
        }
        self.resumed = 0;
        observer.prefill(Prefill::new(self.session.tokens().len(), tokens.len()));
        self.model.eval(&mut self.session, tokens, observer)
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
        self.resumer.iter_mut().for_each(Resumer::forget_work);
    }
}
