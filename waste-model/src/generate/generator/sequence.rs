//! The loop that runs a model's passes for one reply, and the tokens that it keeps between replies.

use std::ops::ControlFlow;
use std::time::Instant;

use crate::generate::output::{Finish, Reply, ReplyDelta, Timing};
use crate::generate::reply::{ReplyInProgress, Vocabulary};
use crate::state::TokenList;
use crate::{Error, Observer, Result, Session};

/// A model with its state, as far as generation needs them. Tests implement this with a script.
pub(super) trait Predictor {
    /// The most tokens that the state can hold.
    fn context(&self) -> usize;
    /// The tokens in the state.
    fn seen(&self) -> &[u32];
    /// Appends `tokens` and returns the logits after them, or fails and changes nothing.
    fn prefill(&mut self, tokens: &[u32], observer: &mut dyn Observer) -> Result<&[f32]>;
    /// How many tokens of the last prefill an earlier call had computed.
    fn resumed(&self) -> usize {
        0
    }
    /// Appends the last token of `sequence`, for a reply that can take `tokens_left` more. It may run
    /// ahead on drafted tokens, so only this method may be called until [`commit`](Self::commit).
    fn decode(
        &mut self,
        sequence: &[u32],
        tokens_left: usize,
        observer: &mut dyn Observer,
    ) -> Result<Prediction<'_>>;
    /// Makes the state hold exactly the tokens given so far, and drops any other drafted ones.
    fn commit(&mut self);
    /// The logits after the tokens in the state, if it has them.
    fn logits(&self) -> Option<&[f32]>;
    /// Empties the state.
    fn clear(&mut self);
}

/// The result of one step of decoding.
pub(super) struct Prediction<'a> {
    pub logits: &'a [f32],
    /// Whether an earlier pass had drafted the token, so that it needed no pass of its own.
    pub was_drafted: bool,
}

/// A sequence of tokens, and a predictor that has seen a prefix of them.
pub(super) struct Sequence<P> {
    pub predictor: P,
    pub tokens: TokenList,
}

impl<P: Predictor> Sequence<P> {
    pub fn new(predictor: P) -> Result<Self> {
        let mut tokens = TokenList::new(predictor.context())?;
        tokens.extend(predictor.seen())?;
        Ok(Self { predictor, tokens })
    }

    /// Replaces the tokens by those that the predictor has seen, followed by `unseen`.
    pub fn restart_from_predictor(&mut self, unseen: &[u32]) -> Result<()> {
        self.tokens.truncate(0);
        self.tokens.extend(self.predictor.seen())?;
        self.tokens.extend(unseen)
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

    /// Shortens the sequence to `len` tokens.
    ///
    /// A recurrent state cannot rewind, and a spare copy would not fit the budget. So a state that is
    /// past `len` is emptied, and the next pass rebuilds it. A state whose tokens are unknown cannot be
    /// rebuilt, so the sequence then keeps all that the state has seen.
    pub fn truncate(&mut self, mut len: usize) {
        if self.tokens[..len].contains(&Session::UNKNOWN_TOKEN) {
            len = len.max(self.predictor.seen().len());
        }
        self.tokens.truncate(len);
        if self.predictor.seen().len() > len {
            self.predictor.clear();
        }
    }

    /// Runs the tokens that the predictor has not seen yet.
    pub fn catch_up(&mut self, observer: &mut dyn Observer) -> Result<&P> {
        let unseen = &self.tokens[self.predictor.seen().len()..];
        if !unseen.is_empty() {
            self.predictor.prefill(unseen, observer)?;
        }
        Ok(&self.predictor)
    }

    /// Appends `prompt` and drives `reply` to its end. A failure removes both from the sequence.
    pub fn generate(
        &mut self,
        prompt: &[u32],
        reply: &mut ReplyInProgress,
        observer: &mut dyn Observer,
        on_delta: &mut dyn FnMut(ReplyDelta) -> ControlFlow<()>,
    ) -> Result<Reply> {
        if prompt.len() >= self.room() {
            let context = self.predictor.context();
            let (needed, room) = (prompt.len() + 1, self.room());
            return Err(Error::ContextFull { needed, room, context });
        }
        let continued = if prompt.is_empty() { &self.tokens[..] } else { &[] };
        let partial = partial_character(reply.vocabulary(), continued);
        let before = self.tokens.len();
        self.tokens.extend(prompt)?;
        let result = self.run(&partial, reply, observer, on_delta);
        self.predictor.commit();
        result.inspect_err(|_| self.truncate(before))
    }

    /// `partial` is the start of a character that the reply is to complete.
    fn run(
        &mut self,
        partial: &[u8],
        reply: &mut ReplyInProgress,
        observer: &mut dyn Observer,
        on_delta: &mut dyn FnMut(ReplyDelta) -> ControlFlow<()>,
    ) -> Result<Reply> {
        // A reply that has waited for room may hold text back, so only its deltas tell what it adds.
        let (start, collects_deltas) =
            (self.tokens.len(), reply.has_parser() || reply.has_started());
        if !reply.has_started() {
            reply.set_prompt(&self.tokens);
            reply.resume_after(partial);
            reply.limit_room(self.room());
        }
        let (mut whole, mut text_len) = (Reply::empty(), 0);
        let mut deliver = |whole: &mut Reply, delta: ReplyDelta| {
            text_len += delta.text.len();
            if collects_deltas {
                whole.add(delta);
            }
            on_delta(delta)
        };

        let mut delta = self.first_token(reply, &mut whole.prefill, observer)?;
        let waits = loop {
            self.tokens.extend(delta.token.as_slice())?;
            let is_stopped = deliver(&mut whole, delta).is_break();
            if is_stopped || reply.finish_reason().is_some() {
                break !is_stopped && reply.waits_for_room();
            }
            let started = Instant::now();
            let next = match self.predictor.decode(&self.tokens, reply.tokens_left(), observer) {
                Err(Error::Cancelled) => break false,
                other => other?,
            };
            delta = reply.sample(next.logits)?;
            whole.decode += Timing { tokens: 1, time: started.elapsed() };
            whole.drafted += usize::from(next.was_drafted);
        };
        if let Some(last) = (!waits).then(|| reply.end()).filter(|last| !last.is_empty()) {
            // The reply is over, so a request to stop has no effect.
            let _ = deliver(&mut whole, last);
        }

        whole.finish = reply.finish_reason().expect("the reply has ended");
        whole.tokens = self.tokens[start..].to_vec();
        if !collects_deltas {
            // Decoding the text again at the end keeps a growing string out of the loop.
            let text_tokens = whole.tokens.len() - usize::from(whole.finish == Finish::StopId);
            whole.text = decode_text(reply.vocabulary(), partial, &whole.tokens[..text_tokens]);
            whole.text.truncate(text_len);
        }
        Ok(whole)
    }

    /// Runs the tokens that the predictor has not seen, and samples the token that follows them.
    fn first_token<'r>(
        &mut self,
        reply: &'r mut ReplyInProgress,
        timing: &mut Timing,
        observer: &mut dyn Observer,
    ) -> Result<ReplyDelta<'r>> {
        // A state that has seen every token and kept no logits has to run them all again.
        if self.predictor.logits().is_none() && self.predictor.seen().len() == self.tokens.len() {
            self.predictor.clear();
        }
        let (started, unseen) = (Instant::now(), &self.tokens[self.predictor.seen().len()..]);
        let (delta, tokens) = match self.predictor.logits() {
            Some(logits) if unseen.is_empty() => (reply.sample(logits)?, 0),
            _ => {
                let delta = reply.sample(self.predictor.prefill(unseen, observer)?)?;
                (delta, unseen.len() - self.predictor.resumed())
            }
        };
        *timing += Timing { tokens, time: started.elapsed() };
        Ok(delta)
    }
}

/// The first bytes of the character that `tokens` end inside, or nothing if they end on a boundary.
fn partial_character(vocabulary: &dyn Vocabulary, tokens: &[u32]) -> Vec<u8> {
    let bytes = tokens.iter().flat_map(|&id| vocabulary.token_bytes(id));
    let mut tail: Vec<u8> = bytes.rev().take(char::MAX_LEN_UTF8 - 1).copied().collect();
    tail.reverse();
    let last = tail.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let is_cut = str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
    if is_cut { last.to_vec() } else { Vec::new() }
}

/// The text of the bytes in `partial`, followed by those of `tokens`.
fn decode_text(vocabulary: &dyn Vocabulary, partial: &[u8], tokens: &[u32]) -> String {
    let mut bytes = partial.to_vec();
    bytes.extend(tokens.iter().flat_map(|&id| vocabulary.token_bytes(id)));
    String::from_utf8_lossy(&bytes).into_owned()
}
