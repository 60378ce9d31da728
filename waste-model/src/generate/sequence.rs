//! The generation loop.

use std::ops::ControlFlow;
use std::time::Instant;

use super::stream::TextStream;
use super::{Finish, Generation, Piece, Reply, Timing};
use crate::state::token_list;
use crate::{Error, Observer, Result, Sampler, Session};

/// All that generation needs of a model and its state.
pub(super) trait Predictor {
    fn vocab(&self) -> usize;
    fn context(&self) -> usize;
    /// The tokens in the state.
    fn seen(&self) -> &[u32];
    /// Appends `tokens` and gives the logits after them, or fails and changes nothing.
    fn predict(&mut self, tokens: &[u32], observer: &mut dyn Observer) -> Result<&[f32]>;
    /// As [`predict`](Self::predict) for the last token of `sequence`, in a reply that has `most`
    /// more at most. It may run ahead, so nothing else may be called until it is settled. The flag
    /// says that an earlier pass had foreseen the token.
    fn step(
        &mut self,
        sequence: &[u32],
        most: usize,
        observer: &mut dyn Observer,
    ) -> Result<(&[f32], bool)>;
    /// Makes the state that of the tokens given so far.
    fn settle(&mut self);
    /// The logits after the tokens in the state, if it has them.
    fn logits(&self) -> Option<&[f32]>;
    fn forget(&mut self);
    fn spell(&self, id: u32) -> &[u8];
    fn is_eos(&self, id: u32) -> bool;
}

/// Tokens, of which the predictor has seen a prefix.
pub(super) struct Sequence<P> {
    pub predictor: P,
    tokens: Vec<u32>,
}

impl<P: Predictor> Sequence<P> {
    pub fn new(predictor: P) -> Result<Self> {
        let mut tokens = token_list(predictor.context())?;
        tokens.extend_from_slice(predictor.seen());
        Ok(Self { predictor, tokens })
    }

    /// Makes the tokens those that the predictor has seen, and then `unseen`.
    pub fn restart_from_predictor(&mut self, unseen: &[u32]) {
        self.tokens.clear();
        self.tokens.extend(self.predictor.seen().iter().chain(unseen));
    }

    pub fn into_predictor(self) -> P {
        self.predictor
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn room(&self) -> usize {
        self.predictor.context() - self.tokens.len()
    }

    /// A recurrent state cannot rewind, and a copy to return to would not fit the budget. So one
    /// that is past `len` starts over. If its tokens are unknown it cannot, and keeps what it has seen.
    pub fn truncate(&mut self, mut len: usize) {
        if self.tokens[..len].contains(&Session::UNKNOWN_TOKEN) {
            len = len.max(self.predictor.seen().len());
        }
        self.tokens.truncate(len);
        if self.predictor.seen().len() > len {
            self.predictor.forget();
        }
    }

    pub fn catch_up(&mut self, observer: &mut dyn Observer) -> Result<&P> {
        let unseen = &self.tokens[self.predictor.seen().len()..];
        if !unseen.is_empty() {
            self.predictor.predict(unseen, observer)?;
        }
        Ok(&self.predictor)
    }

    pub fn generate(
        &mut self,
        prompt: &[u32],
        generation: &Generation,
        observer: &mut dyn Observer,
        on_piece: &mut dyn FnMut(Piece) -> ControlFlow<()>,
    ) -> Result<Reply> {
        let sampler = Sampler::new(&generation.sampling, self.predictor.vocab())?;
        if generation.max_tokens == Some(0) {
            return Err(Error::Option { name: "max_tokens", reason: "must be above 0".into() });
        }
        if prompt.len() >= self.room() {
            let context = self.predictor.context();
            let (needed, room) = (prompt.len() + 1, self.room());
            return Err(Error::ContextFull { needed, room, context });
        }
        let begun = if prompt.is_empty() { self.begun_character() } else { Vec::new() };
        let before = self.tokens.len();
        self.tokens.extend_from_slice(prompt);
        let reply = self.reply(&begun, sampler, generation, observer, on_piece);
        self.predictor.settle();
        reply.inspect_err(|_| self.truncate(before))
    }

    /// The bytes of a character that the tokens end inside.
    fn begun_character(&self) -> Vec<u8> {
        let bytes = self.tokens.iter().flat_map(|&id| self.predictor.spell(id));
        let mut tail: Vec<u8> = bytes.rev().take(char::MAX_LEN_UTF8 - 1).copied().collect();
        tail.reverse();
        let last = tail.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let is_cut = str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
        if is_cut { last.to_vec() } else { Vec::new() }
    }

    fn reply(
        &mut self,
        begun: &[u8],
        mut sampler: Sampler,
        generation: &Generation,
        observer: &mut dyn Observer,
        on_piece: &mut dyn FnMut(Piece) -> ControlFlow<()>,
    ) -> Result<Reply> {
        let start = self.tokens.len();
        let mut stream = TextStream::new(&generation.stop_texts, begun);
        let (mut prefill, mut decode, mut drafted) = (Timing::default(), Timing::default(), 0);
        let mut token = self.advance(&mut sampler, &mut prefill, observer)?;
        let finish = loop {
            let is_stop = generation.stop_ids.contains(&token)
                || (!generation.ignore_eos && self.predictor.is_eos(token));
            let text = if is_stop { "" } else { stream.push(self.predictor.spell(token)) };
            let flow = on_piece(Piece { token: Some(token), text, reasoning: "" });
            if is_stop {
                break Finish::StopId;
            } else if stream.filter.stopped() {
                break Finish::StopText;
            } else if Some(self.tokens.len() - start) == generation.max_tokens {
                break Finish::MaxTokens;
            } else if self.room() == 0 {
                break Finish::ContextFull;
            } else if flow.is_break() {
                break Finish::Stopped;
            }
            let left =
                generation.max_tokens.map_or(usize::MAX, |most| most - (self.tokens.len() - start));
            let (started, most) = (Instant::now(), left.min(self.room()));
            let (logits, was_foreseen) = match self.predictor.step(&self.tokens, most, observer) {
                Err(Error::Cancelled) => break Finish::Stopped,
                other => other?,
            };
            token = sampler.sample(logits);
            decode += Timing { tokens: 1, time: started.elapsed() };
            drafted += usize::from(was_foreseen);
            self.tokens.push(token);
        };
        let text = stream.finish(matches!(finish, Finish::MaxTokens | Finish::Stopped));
        if !text.is_empty() {
            // Nothing is left to stop.
            let _ = on_piece(Piece { token: None, text, reasoning: "" });
        }
        let tokens = self.tokens[start..].to_vec();
        let spoken = &tokens[..tokens.len() - usize::from(finish == Finish::StopId)];
        Ok(Reply {
            text: self.text(begun, spoken, stream.filter.released()),
            reasoning: String::new(),
            tokens,
            finish,
            prefill,
            decode,
            drafted,
        })
    }

    /// Feeds what the predictor has not seen, and appends the token that follows.
    fn advance(
        &mut self,
        sampler: &mut Sampler,
        timing: &mut Timing,
        observer: &mut dyn Observer,
    ) -> Result<u32> {
        if self.predictor.logits().is_none() && self.predictor.seen().len() == self.tokens.len() {
            self.predictor.forget();
        }
        let (started, unseen) = (Instant::now(), &self.tokens[self.predictor.seen().len()..]);
        let token = match self.predictor.logits() {
            Some(logits) if unseen.is_empty() => sampler.sample(logits),
            _ => sampler.sample(self.predictor.predict(unseen, observer)?),
        };
        *timing += Timing { tokens: unseen.len(), time: started.elapsed() };
        self.tokens.push(token);
        Ok(token)
    }

    /// Spelling the reply again at its end keeps a growing string out of the loop.
    fn text(&self, begun: &[u8], tokens: &[u32], len: usize) -> String {
        let mut bytes = begun.to_vec();
        bytes.extend(tokens.iter().flat_map(|&id| self.predictor.spell(id)));
        let mut text = String::from_utf8_lossy(&bytes).into_owned();
        text.truncate(len);
        text
    }
}
