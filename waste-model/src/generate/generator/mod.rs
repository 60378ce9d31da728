//! Continuing a sequence of tokens, reply after reply.

mod checkpoints;
mod files;
mod predictor;
mod replace;
mod resume;
mod reuse;
mod sequence;
#[cfg(test)]
mod tests;

use std::fmt;
use std::ops::ControlFlow;

use serde_json::Value;

use self::checkpoints::Checkpoints;
use self::predictor::ModelPredictor;
pub(super) use self::replace::{common_len, unknown_len};
use self::resume::Call;
use self::sequence::{Predictor, Sequence};
use super::draft::Drafter;
use super::output::{Reply, ReplyDelta};
use super::reply::ReplyInProgress;
use super::settings::Generation;
use crate::{Image, Model, Observer, Result, Session};

/// A sequence of tokens that a model continues, call after call.
///
/// The last token of a reply belongs to the sequence at once, but passes through the model only
/// with the next prompt. A reply of `n` tokens thus costs its prompt and `n − 1` passes.
///
/// ```
/// use std::ops::ControlFlow;
/// use waste_model::{Generation, Generator, Model, Options, format::synth};
///
/// # let dir = tempfile::tempdir()?;
/// # let (dir, shape) = (dir.path(), synth::Shape::Tiny);
/// # synth::write(dir, &shape.config(), &shape.settings(), 1)?;
/// let model = Model::open(dir, &Options::default())?;
/// let mut generator = Generator::new(&model)?;
/// let generation = Generation::new().max_tokens(3).ignore_eos(true);
/// let reply = generator.generate(&[72, 105], &generation, &mut (), |delta| {
///     print!("{}", delta.text);
///     ControlFlow::Continue(())
/// })?;
/// assert_eq!(generator.tokens()[2..], reply.tokens);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Generator<'m>(Sequence<ModelPredictor<'m>>);

impl<'m> Generator<'m> {
    /// An empty sequence, with a [session](Model::session) of its own.
    pub fn new(model: &'m Model) -> Result<Self> {
        Self::resume(model, model.session()?)
    }

    /// Continues a session that `model` made.
    pub fn resume(model: &'m Model, session: Session) -> Result<Self> {
        model.check_own(&session)?;
        let drafter = Drafter::new(model)?;
        let (resumer, checkpoints) = (None, Checkpoints::default());
        Sequence::new(ModelPredictor { model, session, drafter, resumer, resumed: 0, checkpoints })
            .map(Self)
    }

    /// Appends `prompt` and then a reply, which `on_delta` receives as it grows. Either callback
    /// may stop the reply, which is kept. Nothing is allocated per token.
    ///
    /// An empty `prompt` continues the sequence. A reply that is stopped or reaches its token limit
    /// inside a character leaves that character to its continuation. A session whose last pass
    /// kept no [logits](Session::logits) has to run its tokens again.
    ///
    /// # Errors
    ///
    /// Those of [`Model::eval`]. The prompt must leave room for one token, and
    /// [`Error::Cancelled`](crate::Error::Cancelled) means a stop before the first. After any error
    /// the sequence is as it was. If a pass failed in mid-reply, the next call rebuilds the state,
    /// since a state cannot rewind. A sequence that was loaded from a file of the C engine cannot be
    /// rebuilt, and keeps the unfinished reply instead.
    pub fn generate(
        &mut self,
        prompt: &[u32],
        generation: &Generation,
        observer: &mut dyn Observer,
        on_delta: impl FnMut(ReplyDelta) -> ControlFlow<()>,
    ) -> Result<Reply> {
        let before = self.tokens().len();
        let reply = ReplyInProgress::new(self.0.predictor.model, generation);
        let mut reply = reply.inspect_err(|_| self.0.predictor.session.detach(before))?;
        self.note_turn(Value::Null);
        self.drive(prompt, &mut reply, observer, on_delta)
    }

    /// Like [`generate`](Self::generate), for a reply that has a parser, a grammar or log
    /// probabilities. This is how to get tool calls:
    ///
    /// ```
    /// use std::ops::ControlFlow;
    /// use waste_model::tokenizer::Request;
    /// use waste_model::{Generation, Generator, Model, Options, ReplyInProgress, format::synth};
    ///
    /// # let dir = tempfile::tempdir()?;
    /// # let (dir, shape) = (dir.path(), synth::Shape::Tiny);
    /// # synth::write(dir, &shape.config(), &shape.settings(), 1)?;
    /// let model = Model::open(dir, &Options::default())?;
    /// let json = serde_json::json!({
    ///     "messages": [{"role": "user", "content": "When is high tide?"}],
    ///     "tools": [{"type": "function", "function": {"name": "tide"}}],
    /// });
    /// let (tokenizer, request) = (model.tokenizer()?, Request::new(&json));
    /// let prompt = tokenizer.render(&request)?;
    /// let reply = ReplyInProgress::new(&model, &Generation::new().max_tokens(4))?
    ///     .parser(tokenizer.reply_parser(&request.prompt(prompt.ids())));
    /// let reply = Generator::new(&model)?
    ///     .generate_with(prompt.ids(), reply, &mut (), |_| ControlFlow::Continue(()))?;
    /// for call in &reply.calls {
    ///     println!("{}({})", call.name, call.arguments);
    /// }
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Panics
    ///
    /// If `reply` already has tokens or is over, or was made for a vocabulary of another size.
    pub fn generate_with(
        &mut self,
        prompt: &[u32],
        mut reply: ReplyInProgress,
        observer: &mut dyn Observer,
        on_delta: impl FnMut(ReplyDelta) -> ControlFlow<()>,
    ) -> Result<Reply> {
        assert!(!reply.has_started(), "the reply has already started");
        self.note_turn(Value::Null);
        self.drive(prompt, &mut reply, observer, on_delta)
    }

    /// Appends `prompt`, and runs the model's passes until `reply` has ended.
    pub(super) fn drive(
        &mut self,
        prompt: &[u32],
        reply: &mut ReplyInProgress,
        observer: &mut dyn Observer,
        mut on_delta: impl FnMut(ReplyDelta) -> ControlFlow<()>,
    ) -> Result<Reply> {
        let before = self.tokens().len();
        // A callback that panicked may have left a draft uncommitted.
        self.0.predictor.drafter.discard();
        // With no token to run, the logits must be those of the sequence.
        if prompt.is_empty() && self.0.predictor.seen().len() == before {
            self.0.predictor.settle()?;
        }
        self.0.predictor.resumer.iter_mut().for_each(|resumer| resumer.call.added = prompt.len());
        let result = self.0.generate(prompt, reply, observer, &mut on_delta);
        self.0.predictor.resumer.iter_mut().for_each(|resumer| resumer.call = Call::default());
        self.checkpoint_next_prompt(false);
        result.inspect_err(|_| self.0.predictor.session.detach(before))
    }

    /// Gives the embeddings of `image` to the placeholders that start at `offset` in the next prompt. See
    /// [`Model::expand_images`]. If that prompt fails, the image has to be attached again.
    pub fn attach(&mut self, offset: usize, image: Image) -> Result<()> {
        let position = self.tokens().len() + offset;
        let ModelPredictor { session, resumer, .. } = &mut self.0.predictor;
        // The work on a prompt knows its own images, and will tell whether this one is the same.
        let pause =
            session.pause.take_if(|_| resumer.as_ref().is_some_and(|own| own.start().is_some()));
        let attached = session.attach(position, image);
        session.pause = session.pause.take().or(pause);
        attached
    }

    /// Every prompt and reply so far.
    pub fn tokens(&self) -> &[u32] {
        self.0.tokens()
    }

    /// How many more tokens fit.
    pub fn room(&self) -> usize {
        self.0.room()
    }

    /// The session, after a pass over any token that it has not seen yet.
    pub fn session(&mut self, observer: &mut dyn Observer) -> Result<&Session> {
        if self.0.predictor.seen().len() == self.tokens().len() {
            self.0.predictor.settle()?;
        }
        Ok(&self.0.catch_up(observer)?.session)
    }

    /// Returns the session, after a pass over any token that it has not seen yet. An error loses the
    /// session. To avoid that, call [`session`](Self::session) first, after which this cannot fail.
    pub fn into_session(mut self, observer: &mut dyn Observer) -> Result<Session> {
        self.session(observer)?;
        Ok(self.0.into_predictor().session)
    }

    /// Forgets every token.
    pub fn reset(&mut self) {
        self.0.truncate(0);
        self.0.predictor.clear();
        self.0.predictor.session.detach(0);
        self.0.predictor.resumer.iter_mut().for_each(|resumer| resumer.follows_file = false);
    }
}

impl fmt::Debug for Generator<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Generator").field("tokens", &self.tokens().len()).finish_non_exhaustive()
    }
}
