//! A reply in progress: logits go in, and tokens, text, thoughts and tool calls come out.

mod logprobs;
mod reader;
mod stop_filter;
#[cfg(test)]
mod tests;
mod vocabulary;

use std::fmt;

use waste_tokenizer::ReplyParser;

use self::reader::{Reader, TokenKind};
pub use self::stop_filter::StopFilter;
pub(super) use self::vocabulary::Vocabulary;
#[cfg(feature = "grammar")]
use super::grammar::Constraint;
use super::output::{Finish, ReplyDelta, ScoredToken};
use super::settings::Generation;
use crate::{Error, Model, Result, Sampler};

/// One reply while it is being generated. It takes logits, and gives tokens, text, thoughts and tool
/// calls.
///
/// It samples, follows a grammar, decodes UTF-8, watches for stops and counts tokens, but never runs
/// the model. Hand it to [`Generator::generate_with`](crate::Generator::generate_with), or drive it
/// with passes of your own:
///
/// ```
/// use waste_model::{Finish, Generation, Model, Options, ReplyInProgress, format::synth};
///
/// # let dir = tempfile::tempdir()?;
/// # let (dir, shape) = (dir.path(), synth::Shape::Tiny);
/// # synth::write(dir, &shape.config(), &shape.settings(), 1)?;
/// let model = Model::open(dir, &Options::default())?;
/// let mut reply = ReplyInProgress::new(&model, &Generation::new().max_tokens(3).ignore_eos(true))?;
/// let (mut session, mut unseen) = (model.session()?, vec![72, 105]);
/// while reply.finish_reason().is_none() {
///     let delta = reply.sample(model.eval(&mut session, &unseen, &mut ())?)?;
///     print!("{}", delta.text);
///     unseen = Vec::from_iter(delta.token);
/// }
/// println!("{}", reply.end().text);
/// assert_eq!(reply.finish_reason(), Some(Finish::MaxTokens));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// Without a parser, a grammar or log probabilities, nothing is allocated per token.
pub struct ReplyInProgress<'m> {
    vocabulary: &'m dyn Vocabulary,
    sampler: Sampler,
    #[cfg(feature = "grammar")]
    constraint: Option<Constraint>,
    reader: Reader<'m>,
    stop_ids: Vec<u32>,
    ignore_eos: bool,
    max_tokens: usize,
    /// The number of tokens that the context has room for, counted from the start of the reply.
    room: usize,
    /// The number of alternatives to score beside each token, if tokens are scored at all.
    top_logprobs: Option<usize>,
    /// Whether a later reply may continue this one, and so complete a character that it ends inside.
    is_resumable: bool,
    /// Whether a full context leaves it open, since its caller may make room.
    may_wait: bool,
    token_count: usize,
    finish: Option<Finish>,
}

impl<'m> ReplyInProgress<'m> {
    /// An empty reply of `model`, in which every token is text.
    ///
    /// # Errors
    ///
    /// [`Error::Sampling`] or [`Error::Option`] if a setting of `generation` is out of range.
    pub fn new(model: &'m Model, generation: &Generation) -> Result<Self> {
        Self::for_vocabulary(model, generation)
    }

    pub(super) fn for_vocabulary(
        vocabulary: &'m dyn Vocabulary,
        generation: &Generation,
    ) -> Result<Self> {
        let sampling = generation.sampling.clone().unwrap_or_else(|| vocabulary.sampling());
        let sampler = Sampler::new(&sampling, vocabulary.size())?;
        if generation.max_tokens == Some(0) {
            return Err(Error::Option { name: "max_tokens", reason: "must be above 0".into() });
        }
        Ok(Self {
            vocabulary,
            sampler,
            #[cfg(feature = "grammar")]
            constraint: None,
            reader: Reader::new(vocabulary, &generation.stop_texts),
            stop_ids: generation.stop_ids.clone(),
            ignore_eos: generation.ignore_eos,
            max_tokens: generation.max_tokens.unwrap_or(usize::MAX),
            room: usize::MAX,
            top_logprobs: None,
            is_resumable: false,
            may_wait: false,
            token_count: 0,
            finish: None,
        })
    }

    /// Gives the tokens that come before the reply, which the repeat penalty counts too. Call it before
    /// the first token. A [`Generator`](crate::Generator) does so itself.
    pub fn set_prompt(&mut self, prompt: &[u32]) {
        self.sampler.set_prompt(prompt);
    }

    /// Splits the reply into thoughts, text and tool calls, with a parser from
    /// [`Tokenizer::reply_parser`](waste_tokenizer::Tokenizer::reply_parser). The reply then also ends
    /// where the parser finds its end, and stop texts apply only to its text.
    #[must_use]
    pub fn parser(mut self, parser: ReplyParser<'m>) -> Self {
        self.reader.set_parser(parser);
        self
    }

    /// Holds the reply to a grammar.
    #[cfg(feature = "grammar")]
    #[must_use]
    pub fn constraint(self, constraint: Constraint) -> Self {
        Self { constraint: Some(constraint), ..self }
    }

    /// Reports the [log probability](ReplyDelta::logprobs) of each token of the text, and those of the
    /// `alternatives` likeliest tokens in its place.
    #[must_use]
    pub fn logprobs(self, alternatives: usize) -> Self {
        Self { top_logprobs: Some(alternatives), ..self }
    }

    /// Ends the reply with [`Finish::ContextFull`] once it has this many tokens.
    #[must_use]
    pub fn room(mut self, tokens: usize) -> Self {
        self.limit_room(tokens);
        self
    }

    /// Chooses the next token from `logits`, and returns what it adds to the reply.
    ///
    /// # Errors
    ///
    /// [`Error::Grammar`] if the grammar proves too complex to follow.
    ///
    /// # Panics
    ///
    /// If the reply is over, or there is not one logit for each token of the vocabulary.
    pub fn sample(&mut self, logits: &[f32]) -> Result<ReplyDelta<'_>> {
        assert!(self.finish.is_none(), "the reply is over");
        let token = self.choose(logits)?;
        let score = self.top_logprobs.map(|count| ScoredToken::new(logits, token, count));
        Ok(self.append(token, score))
    }

    /// Appends a token that was chosen elsewhere, such as one from an interrupted attempt at the same
    /// reply. Later choices are the same as if it had been sampled here.
    ///
    /// # Errors
    ///
    /// [`Error::Grammar`] if the grammar forbids the token.
    ///
    /// # Panics
    ///
    /// If the reply is over.
    pub fn accept(&mut self, token: u32) -> Result<ReplyDelta<'_>> {
        assert!(self.finish.is_none(), "the reply is over");
        #[cfg(feature = "grammar")]
        if let Some(constraint) = &mut self.constraint {
            constraint.accept(token)?;
        }
        self.sampler.accept(token);
        Ok(self.append(token, None))
    }

    /// Appends the tokens that the grammar forces next, and hands each to `on_delta`. They need no
    /// logits, so the model can take them all in one pass.
    ///
    /// Calling this is optional. It does nothing for a reply with [`logprobs`](Self::logprobs), in
    /// which every token needs its logits.
    ///
    /// # Errors
    ///
    /// [`Error::Grammar`] if the grammar proves too complex to follow.
    #[cfg(feature = "grammar")]
    pub fn accept_forced(&mut self, mut on_delta: impl FnMut(ReplyDelta)) -> Result<()> {
        let tokens_left = self.tokens_left();
        let can_skip_logits = self.top_logprobs.is_none() && self.finish.is_none();
        let Some(constraint) = self.constraint.as_mut().filter(|_| can_skip_logits) else {
            return Ok(());
        };
        for token in constraint.forced(tokens_left)? {
            self.sampler.accept(token);
            on_delta(self.append(token, None));
            if self.finish.is_some() {
                break;
            }
        }
        Ok(())
    }

    /// Why the reply is over, or `None` while it can take another token.
    pub fn finish_reason(&self) -> Option<Finish> {
        self.finish
    }

    /// The [stop text](Generation::stop_text) that has ended the reply, if one has.
    pub fn stop_text(&self) -> Option<&str> {
        self.reader.stop_text()
    }

    /// Returns the last delta, with whatever was held back. Call it once the reply is over, or earlier
    /// to end the reply with [`Finish::Stopped`].
    ///
    /// The reason becomes [`Finish::StopText`] if the text that was held back contains a stop text.
    pub fn end(&mut self) -> ReplyDelta<'_> {
        self.may_wait = false;
        let finish = *self.finish.get_or_insert(Finish::Stopped);
        let may_resume = self.is_resumable && matches!(finish, Finish::MaxTokens | Finish::Stopped);
        if may_resume {
            self.reader.drop_partial_character();
        }
        self.reader.end();
        if self.stop_text().is_some() {
            self.finish = Some(Finish::StopText);
        }
        self.reader.delta(None)
    }

    /// [Accepts](Self::accept) the `tokens` of an earlier reply, up to any that ends it.
    pub(super) fn replay(&mut self, tokens: &[u32]) -> Result<()> {
        for &token in tokens {
            if self.finish.is_some() {
                break;
            }
            self.accept(token)?;
        }
        Ok(())
    }

    /// The most tokens that the reply can still take.
    pub(super) fn tokens_left(&self) -> usize {
        self.max_tokens.min(self.room).saturating_sub(self.token_count)
    }

    pub(super) fn limit_room(&mut self, tokens: usize) {
        self.room = self.room.min(tokens);
        self.finish = self.finish.or(self.limit_reached());
    }

    /// Has a generator leave the reply open if the context fills. The caller must then either
    /// [give it room](Self::give_room) and drive it again, or [end](Self::end) it.
    pub(super) fn may_wait_for_room(self, may_wait: bool) -> Self {
        Self { may_wait, ..self }
    }

    pub(super) fn waits_for_room(&self) -> bool {
        self.may_wait && self.finish == Some(Finish::ContextFull)
    }

    /// Lets a reply that waits for room take this many more tokens.
    pub(super) fn give_room(&mut self, tokens: usize) {
        self.room = self.token_count + tokens;
        self.finish = self.limit_reached();
    }

    /// The most tokens that the reply could still take in an endless context.
    pub(super) fn tokens_wanted(&self) -> usize {
        self.max_tokens.saturating_sub(self.token_count)
    }

    /// Makes this one of a series of replies that may split a character between them. `partial` is the
    /// start of the character that the previous one ended inside.
    pub(super) fn resume_after(&mut self, partial: &[u8]) {
        self.is_resumable = true;
        self.reader.start_inside_character(partial);
    }

    pub(super) fn has_started(&self) -> bool {
        self.token_count > 0 || self.finish.is_some()
    }

    pub(super) fn has_parser(&self) -> bool {
        self.reader.has_parser()
    }

    pub(super) fn vocabulary(&self) -> &'m dyn Vocabulary {
        self.vocabulary
    }

    /// The tokens that would close the markup which a parsed reply left open when it ended.
    pub(super) fn into_closing_tokens(self) -> Result<Vec<u32>> {
        self.reader.into_closing_tokens()
    }

    fn choose(&mut self, logits: &[f32]) -> Result<u32> {
        #[cfg(feature = "grammar")]
        if let Some(constraint) = &mut self.constraint {
            return constraint.sample(&mut self.sampler, logits);
        }
        Ok(self.sampler.sample(logits))
    }

    /// Adds a token that the sampler and the grammar have already recorded.
    fn append(&mut self, token: u32, score: Option<ScoredToken>) -> ReplyDelta<'_> {
        let kind = if !self.ignore_eos && self.vocabulary.is_eos(token) {
            TokenKind::EndOfText
        } else if self.stop_ids.contains(&token) {
            TokenKind::StopId
        } else {
            TokenKind::Ordinary
        };
        self.token_count += 1;
        let is_complete = self.reader.push(token, kind, score);
        self.finish = if self.stop_text().is_some() {
            Some(Finish::StopText)
        } else if is_complete {
            Some(Finish::StopId)
        } else {
            self.limit_reached()
        };
        self.reader.delta(Some(token))
    }

    fn limit_reached(&self) -> Option<Finish> {
        if self.token_count >= self.max_tokens {
            Some(Finish::MaxTokens)
        } else {
            (self.token_count >= self.room).then_some(Finish::ContextFull)
        }
    }
}

impl fmt::Debug for ReplyInProgress<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReplyInProgress")
            .field("tokens", &self.token_count)
            .field("finish", &self.finish)
            .finish_non_exhaustive()
    }
}
