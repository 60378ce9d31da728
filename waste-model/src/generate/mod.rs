//! Continuing a sequence of tokens.

pub(crate) mod conversation;
pub(crate) mod draft;
#[cfg(feature = "grammar")]
pub(crate) mod grammar;
mod sequence;
mod stream;
#[cfg(test)]
mod tests;

use std::fmt;
use std::ops::ControlFlow;
use std::path::Path;
use std::time::Duration;

use serde_json::Value;
use waste_tokenizer::Tokenizer;

use self::sequence::{Predictor, Sequence};
pub use self::stream::StopFilter;
use crate::persist::session_file::save::Destination;
use crate::{Drafter, Image, Model, Observer, Result, Sampling, Session};

/// How a reply is chosen and where it ends. By default it is greedy, and runs until the model ends
/// it or the context is full.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Generation {
    sampling: Sampling,
    max_tokens: Option<usize>,
    stop_ids: Vec<u32>,
    pub(crate) stop_texts: Vec<String>,
    ignore_eos: bool,
}

impl Generation {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How tokens are chosen. Each reply starts again from the seed.
    pub fn sampling(self, sampling: Sampling) -> Self {
        Self { sampling, ..self }
    }

    /// The most tokens in a reply, from 1.
    pub fn max_tokens(self, tokens: usize) -> Self {
        Self { max_tokens: Some(tokens), ..self }
    }

    /// Adds tokens that end the reply, as the model's own end-of-text tokens do.
    pub fn stop_ids(mut self, ids: &[u32]) -> Self {
        self.stop_ids.extend_from_slice(ids);
        self
    }

    /// Adds a text that ends the reply, even across tokens. An empty one never matches.
    pub fn stop_text(mut self, text: impl Into<String>) -> Self {
        self.stop_texts.extend(Some(text.into()).filter(|text| !text.is_empty()));
        self
    }

    /// Goes on past the model's own end-of-text tokens, as a benchmark must.
    pub fn ignore_eos(self, ignore: bool) -> Self {
        Self { ignore_eos: ignore, ..self }
    }
}

/// The next part of a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Piece<'a> {
    /// The token just chosen. `None` only for a last piece, with text that was held back.
    pub token: Option<u32>,
    /// Whole characters, or nothing while a character or a stop text may be under way. The pieces
    /// add up to [`Reply::text`].
    pub text: &'a str,
    /// More of the model's thoughts, in a conversation [that thinks](crate::Conversation::thinking).
    pub reasoning: &'a str,
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model chose an end-of-text token or one of the [stop ids](Generation::stop_ids).
    StopId,
    /// The text reached a [stop text](Generation::stop_text).
    StopText,
    /// The reply has its [most tokens](Generation::max_tokens).
    MaxTokens,
    /// The context has no room for another token.
    ContextFull,
    /// The callback or the observer asked to stop.
    Stopped,
}

impl Finish {
    /// Its name in reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::StopId => "stop_id",
            Self::StopText => "stop_text",
            Self::MaxTokens => "max_tokens",
            Self::ContextFull => "context_full",
            Self::Stopped => "stopped",
        }
    }
}

/// Tokens that passed through a model, and the time they took.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Timing {
    /// The number of tokens.
    pub tokens: usize,
    /// The time of their passes and of sampling, without the time spent on each piece's callback.
    pub time: Duration,
}

impl Timing {
    /// Tokens per second, or 0 without tokens.
    pub fn rate(&self) -> f64 {
        if self.time.is_zero() { 0.0 } else { self.tokens as f64 / self.time.as_secs_f64() }
    }
}

impl std::ops::AddAssign for Timing {
    fn add_assign(&mut self, other: Self) {
        self.tokens += other.tokens;
        self.time += other.time;
    }
}

/// What a model has generated.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reply {
    /// The text, without the stop id or stop text that ended it. Empty without a tokenizer.
    pub text: String,
    /// What the model thought first, in a conversation [that thinks](crate::Conversation::thinking).
    pub reasoning: String,
    /// Every token chosen, those of a stop included. There is at least one.
    pub tokens: Vec<u32>,
    /// Why it ended.
    pub finish: Finish,
    /// The pass over the prompt, which gives the first token.
    pub prefill: Timing,
    /// The passes that give the other tokens.
    pub decode: Timing,
    /// How many of those came from [drafts](crate::Options::drafts), with no pass of their own.
    pub drafted: usize,
}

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
/// let reply = generator.generate(&[72, 105], &generation, &mut (), |piece| {
///     print!("{}", piece.text);
///     ControlFlow::Continue(())
/// })?;
/// assert_eq!(generator.tokens()[2..], reply.tokens);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Generator<'m>(Sequence<Running<'m>>);

impl<'m> Generator<'m> {
    /// An empty sequence, with a [session](Model::session) of its own.
    pub fn new(model: &'m Model) -> Result<Self> {
        Self::resume(model, model.session()?)
    }

    /// Continues a session that `model` made.
    pub fn resume(model: &'m Model, session: Session) -> Result<Self> {
        model.check_own(&session)?;
        let (tokenizer, drafter) = (model.tokenizer().ok(), Drafter::new(model)?);
        Sequence::new(Running { model, tokenizer, session, drafter }).map(Self)
    }

    /// Appends `prompt` and then a reply, which `on_piece` receives as it grows. Either callback
    /// may stop the reply, which is kept. Nothing is allocated per token.
    ///
    /// An empty `prompt` continues the sequence. A reply that is stopped or reaches its most tokens
    /// inside a character leaves that character to its continuation. A session whose last pass
    /// kept no [logits](Session::logits) has to run its tokens again.
    ///
    /// # Errors
    ///
    /// Those of [`Model::eval`]. The prompt must leave room for one token, and
    /// [`Error::Cancelled`](crate::Error::Cancelled) means a stop before the first. After any error
    /// the sequence is as it was. If a pass failed in mid-reply, the next call rebuilds the state,
    /// which cannot rewind; a sequence from the C engine's file keeps the unfinished reply instead.
    pub fn generate(
        &mut self,
        prompt: &[u32],
        generation: &Generation,
        observer: &mut dyn Observer,
        mut on_piece: impl FnMut(Piece) -> ControlFlow<()>,
    ) -> Result<Reply> {
        let before = self.tokens().len();
        // A callback that panicked may have left a draft.
        self.0.predictor.drafter.discard();
        let reply = self.0.generate(prompt, generation, observer, &mut on_piece);
        reply.inspect_err(|_| self.0.predictor.session.detach(before))
    }

    /// Has the next prompt's placeholders from `offset` on take the embeddings of `image`. See
    /// [`Model::expand_images`]. If that prompt fails, the image has to be attached again.
    pub fn attach(&mut self, offset: usize, image: Image) -> Result<()> {
        let position = self.tokens().len() + offset;
        self.0.predictor.session.attach(position, image)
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
        Ok(&self.0.catch_up(observer)?.session)
    }

    /// Gives up the session, as [`session`](Self::session) has it. An error loses it, so call that
    /// first where it matters: afterwards this cannot fail.
    pub fn into_session(mut self, observer: &mut dyn Observer) -> Result<Session> {
        self.0.catch_up(observer)?;
        Ok(self.0.into_predictor().session)
    }

    /// Writes the sequence to a file as [`Model::save_session`] does, without a pass.
    pub fn save(&self, path: impl AsRef<Path>, observer: &mut dyn Observer) -> Result<()> {
        self.save_noted(Value::Null, Destination::Path(path.as_ref()), observer)
    }

    /// Replaces the sequence as [`Model::load_session`] does. It then goes on to the bit as the one
    /// that was saved would have.
    pub fn load(&mut self, path: impl AsRef<Path>, observer: &mut dyn Observer) -> Result<()> {
        self.load_noted(path.as_ref(), observer).map(drop)
    }

    pub(crate) fn save_noted(
        &self,
        note: Value,
        destination: Destination,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        let Running { model, session, .. } = &self.0.predictor;
        let pending = &self.tokens()[session.tokens().len()..];
        model.save_noted(session, pending, note, destination, observer)
    }

    pub(crate) fn load_noted(&mut self, path: &Path, observer: &mut dyn Observer) -> Result<Value> {
        let Running { model, session, .. } = &mut self.0.predictor;
        let (pending, note) = model.load_noted(session, path, observer)?;
        self.0.restart_from_predictor(&pending);
        Ok(note)
    }

    /// Forgets every token.
    pub fn reset(&mut self) {
        self.0.truncate(0);
        self.0.predictor.session.detach(0);
    }
}

impl fmt::Debug for Generator<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Generator").field("tokens", &self.tokens().len()).finish_non_exhaustive()
    }
}

struct Running<'m> {
    model: &'m Model,
    tokenizer: Option<&'m Tokenizer>,
    session: Session,
    drafter: Drafter,
}

impl Predictor for Running<'_> {
    fn vocab(&self) -> usize {
        self.model.manifest().model().vocab
    }

    fn context(&self) -> usize {
        self.session.tokens().len() + self.session.room()
    }

    fn seen(&self) -> &[u32] {
        self.session.tokens()
    }

    fn predict(&mut self, tokens: &[u32], observer: &mut dyn Observer) -> Result<&[f32]> {
        self.model.eval(&mut self.session, tokens, observer)
    }

    fn step(
        &mut self,
        sequence: &[u32],
        most: usize,
        observer: &mut dyn Observer,
    ) -> Result<(&[f32], bool)> {
        let was_foreseen = sequence.last().is_some_and(|&token| self.drafter.follow(token));
        if !was_foreseen {
            self.settle();
            self.drafter.propose(sequence, most);
            self.drafter.run(self.model, &mut self.session, observer)?;
        }
        Ok((self.drafter.logits(&self.session), was_foreseen))
    }

    fn settle(&mut self) {
        self.drafter.settle(self.model, &mut self.session);
    }

    fn logits(&self) -> Option<&[f32]> {
        self.session.logits()
    }

    fn forget(&mut self) {
        self.session.restart();
    }

    fn spell(&self, id: u32) -> &[u8] {
        self.tokenizer.and_then(|tokenizer| tokenizer.token_bytes(id)).unwrap_or_default()
    }

    fn is_eos(&self, id: u32) -> bool {
        self.model.is_eos(id)
    }
}
