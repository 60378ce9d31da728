//! Sending a prompt back to its client, with the scores of its tokens if it has asked for those.

use waste_model::ScoredToken;
use waste_model::tokenizer::{Tokenizer, Utf8Decoder};

use super::submission::ReplyHandle;
use crate::api::ReplyEvent;

/// The most scores in one event. A stream writes each event whole, at ten times its size.
const EVENT_TOKENS: usize = 16;

/// A prompt whose tokens are being sent with their scores, as those become known.
pub(super) struct ScoredEcho {
    /// The number of tokens that have been sent.
    sent: usize,
    decoder: Utf8Decoder,
}

impl ScoredEcho {
    /// Sends what can be sent of a reply's prompt before any of it is computed. Returns a value only
    /// if the prompt is to be scored.
    pub fn start(tokenizer: &Tokenizer, handle: &ReplyHandle) -> Option<Self> {
        let (request, tokens) = (handle.request(), &handle.prompt().tokens);
        if request.prompt_logprobs().is_some() {
            let mut echo = Self { sent: 0, decoder: Utf8Decoder::new() };
            echo.send(tokenizer, handle, &[ScoredToken::first(tokens[0])]);
            return Some(echo);
        } else if request.echo {
            let text = tokenizer.decode(tokens);
            handle.send(Ok(ReplyEvent::Content { text, logprobs: Vec::new() }));
        }
        None
    }

    /// The position of the next token to be scored, unless all have been.
    pub fn next(&self, handle: &ReplyHandle) -> Option<usize> {
        Some(self.sent).filter(|&sent| sent < handle.prompt().tokens.len())
    }

    /// Sends the next tokens of the prompt.
    pub fn send(&mut self, tokenizer: &Tokenizer, handle: &ReplyHandle, scores: &[ScoredToken]) {
        for scores in scores.chunks(EVENT_TOKENS) {
            let mut text = String::new();
            for score in scores {
                text +=
                    self.decoder.push(tokenizer.token_bytes(score.chosen.id).unwrap_or_default());
            }
            self.sent += scores.len();
            if self.next(handle).is_none() {
                text += self.decoder.finish();
            }
            handle.send(Ok(ReplyEvent::Content { text, logprobs: scores.into() }));
        }
    }
}

/// Scores the tokens of one reply's prompt during a pass, so that no logits have to be kept.
pub(super) struct PassScores {
    handle: ReplyHandle,
    alternatives: usize,
    /// The position of the first token to be scored.
    first: usize,
    pub scores: Vec<ScoredToken>,
}

impl PassScores {
    pub fn new(handle: &ReplyHandle, first: usize) -> Self {
        let alternatives = handle.request().logprobs.unwrap_or(0);
        Self { handle: handle.clone(), alternatives, first, scores: Vec::new() }
    }

    /// Takes the `logits` after the token at `position`, and uses them if the next score needs them.
    pub fn take(&mut self, position: usize, logits: &[f32]) {
        let next = self.first + self.scores.len();
        let token = self.handle.prompt().tokens.get(next).filter(|_| next == position + 1);
        self.scores.extend(token.map(|&token| ScoredToken::new(logits, token, self.alternatives)));
    }
}
