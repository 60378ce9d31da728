//! What generation gives back: the deltas of a reply as it grows, and the whole reply at its end.

use std::time::Duration;

use crate::Distribution;

/// What one token adds to a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReplyDelta<'a> {
    /// The token just chosen. It is `None` only in a last delta, which carries what was held back.
    pub token: Option<u32>,
    /// More of the text, in whole characters. Text is held back while it may be the start of a
    /// character or of a stop text. The deltas add up to [`Reply::text`].
    pub text: &'a str,
    /// More of the model's thoughts, in a conversation [that thinks](crate::Conversation::thinking) or
    /// a reply with a [parser](crate::ReplyInProgress::parser).
    pub reasoning: &'a str,
    /// The tool calls that have just been completed, in a reply with a parser.
    pub calls: &'a [ToolCall],
    /// The scores of the tokens that begin in `text`, if they were
    /// [asked for](crate::ReplyInProgress::logprobs).
    pub logprobs: &'a [ScoredToken],
}

impl ReplyDelta<'_> {
    /// Whether the delta has no text, thoughts or calls.
    pub(super) fn is_empty(&self) -> bool {
        self.text.is_empty() && self.reasoning.is_empty() && self.calls.is_empty()
    }
}

/// A whole call of a tool. A call that is cut short is never reported.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// The name of the tool.
    pub name: String,
    /// The arguments, which are meant as a JSON object. Without a grammar a model may write anything.
    pub arguments: String,
    /// The id that the model gave the call, if it has to come back unchanged in the next request.
    pub id: Option<String>,
}

/// A token of a text and the likeliest tokens in its place. The probabilities are the model's own,
/// before any temperature, bias or grammar.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ScoredToken {
    /// The token that was chosen.
    pub chosen: TokenLogprob,
    /// The likeliest tokens, by falling probability.
    pub top: Vec<TokenLogprob>,
}

impl ScoredToken {
    /// Scores `token`, and the `alternatives` likeliest tokens, by the `logits` that precede it.
    ///
    /// # Panics
    ///
    /// If there is no logit for `token`.
    pub fn new(logits: &[f32], token: u32, alternatives: usize) -> Self {
        let distribution = Distribution::new(logits);
        let score = |id: usize| TokenLogprob {
            id: id as u32,
            logprob: distribution.log_probability(id) as f32,
        };
        let top = distribution.likeliest(alternatives).iter().copied().map(score).collect();
        Self { chosen: score(token as usize), top }
    }

    /// The first token of a text, which no logits precede. Its log probability is NaN.
    pub fn first(token: u32) -> Self {
        Self { chosen: TokenLogprob { id: token, logprob: f32::NAN }, top: Vec::new() }
    }
}

/// A token with its log probability. Two are equal if they have the same bits.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct TokenLogprob {
    /// The token.
    pub id: u32,
    /// The natural logarithm of its probability.
    pub logprob: f32,
}

impl PartialEq for TokenLogprob {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id && self.logprob.to_bits() == other.logprob.to_bits()
    }
}

impl Eq for TokenLogprob {}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model chose an end-of-text token or one of the [stop ids](crate::Generation::stop_ids).
    StopId,
    /// The text reached a [stop text](crate::Generation::stop_text).
    StopText,
    /// The reply has reached its [limit of tokens](crate::Generation::max_tokens).
    MaxTokens,
    /// The context has no room for another token.
    ContextFull,
    /// The callback or the observer asked to stop.
    Stopped,
}

impl Finish {
    /// The name of this reason in reports, such as `stop_id`.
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
    /// The time of their passes and of sampling, without the time spent on each delta's callback.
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

/// A finished reply.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reply {
    /// The text, without the stop id or stop text that ended it. It is empty without a tokenizer.
    pub text: String,
    /// What the model thought first, in a conversation [that thinks](crate::Conversation::thinking)
    /// or a reply with a [parser](crate::ReplyInProgress::parser).
    pub reasoning: String,
    /// The tools that the model called, in a reply with a parser.
    pub calls: Vec<ToolCall>,
    /// Every token chosen, those of a stop included. There is at least one.
    pub tokens: Vec<u32>,
    /// Why the reply ended.
    pub finish: Finish,
    /// The pass over the prompt, which gives the first token.
    pub prefill: Timing,
    /// The passes that give the other tokens.
    pub decode: Timing,
    /// The number of tokens that came from [drafts](crate::Options::drafts), with no pass of their own.
    pub drafted: usize,
}

impl Reply {
    /// A reply that has yet to be filled in.
    pub(super) fn empty() -> Self {
        Self {
            text: String::new(),
            reasoning: String::new(),
            calls: Vec::new(),
            tokens: Vec::new(),
            finish: Finish::Stopped,
            prefill: Timing::default(),
            decode: Timing::default(),
            drafted: 0,
        }
    }

    /// Adds the text, thoughts and calls of a delta.
    pub(super) fn add(&mut self, delta: ReplyDelta) {
        self.text += delta.text;
        self.reasoning += delta.reasoning;
        self.calls.extend_from_slice(delta.calls);
    }

    /// Adds what the same reply went on with.
    pub(super) fn append(&mut self, rest: Self) {
        self.text += &rest.text;
        self.reasoning += &rest.reasoning;
        self.calls.extend(rest.calls);
        self.tokens.extend(rest.tokens);
        self.finish = rest.finish;
        self.prefill += rest.prefill;
        self.decode += rest.decode;
        self.drafted += rest.drafted;
    }
}
