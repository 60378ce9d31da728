//! Generating one of the replies to a request, and sending it to the client as it grows.

use std::time::Instant;

use waste_model::tokenizer::Request;
use waste_model::{Finish, Generation, PrefixKey, ReplyDelta, ReplyInProgress, Result};

use super::submission::ReplyHandle;
use crate::api::{FinishReason, ReplyEvent};
use crate::shared::Shared;

/// One reply in progress, with the request that it answers.
pub(super) struct Choice<'a> {
    pub shared: &'a Shared,
    pub handle: ReplyHandle,
    /// The prompt, and the reply so far.
    pub key: PrefixKey,
    in_progress: ReplyInProgress<'a>,
    has_calls: bool,
    pub thoughts: ThoughtCount,
    /// Why the reply has ended, once it has.
    pub reason: Option<FinishReason>,
}

/// Counts the tokens of a reply's thoughts. A token that gives no output at once, such as a marker or
/// the start of a character, belongs to whatever comes out next.
#[derive(Default)]
pub(super) struct ThoughtCount {
    pub tokens: usize,
    undecided: usize,
}

impl ThoughtCount {
    fn add(&mut self, delta: &ReplyDelta) {
        self.undecided += usize::from(delta.token.is_some());
        if !delta.reasoning.is_empty() {
            self.tokens += std::mem::take(&mut self.undecided);
        } else if !delta.text.is_empty() || !delta.calls.is_empty() {
            self.undecided = 0;
        }
    }
}

impl<'a> Choice<'a> {
    /// Starts a reply with the `earlier` tokens of an interrupted attempt at it, and any tokens that its
    /// grammar then forces.
    pub fn start(
        shared: &'a Shared,
        handle: ReplyHandle,
        key: PrefixKey,
        earlier: &[u32],
    ) -> Result<Self> {
        let in_progress = empty_reply(shared, &handle)?;
        let mut choice = Self {
            shared,
            handle,
            key,
            in_progress,
            has_calls: false,
            thoughts: ThoughtCount::default(),
            reason: None,
        };
        choice.extend(|reply, deliver| {
            for &token in earlier {
                if reply.finish_reason().is_none() {
                    deliver(reply.accept(token)?);
                }
            }
            Ok(())
        })?;
        Ok(choice)
    }

    pub fn prompt_len(&self) -> usize {
        self.handle.request().prompt.len()
    }

    /// The tokens of the reply so far.
    pub fn reply(&self) -> &[u32] {
        &self.key.tokens()[self.prompt_len()..]
    }

    /// The client's stop text that has ended the reply. The one that ends a chat's turn is not such.
    pub fn stop_text(&self) -> Option<&str> {
        let format = self.handle.request().chat.as_ref().and(self.shared.tokenizer().chat().ok());
        let turn_end = format.and_then(|format| format.stop_text());
        self.in_progress.stop_text().filter(|&stop| Some(stop) != turn_end)
    }

    /// Adds the token that follows from `logits`, and any that the grammar then forces.
    pub fn advance(&mut self, logits: &[f32]) -> Result<()> {
        self.handle.submission.first_token.get_or_init(Instant::now);
        self.extend(|reply, deliver| reply.sample(logits).map(deliver))
    }

    /// Has `add_tokens` add to the reply, then adds the tokens that the grammar forces, and ends the
    /// reply if it is over. Each delta is recorded and sent to the client.
    fn extend(
        &mut self,
        add_tokens: impl FnOnce(&mut ReplyInProgress, &mut dyn FnMut(ReplyDelta)) -> Result<()>,
    ) -> Result<()> {
        let Self { shared, handle, key, in_progress, has_calls, thoughts, reason } = self;
        let mut deliver = |delta: ReplyDelta| {
            if let Some(token) = delta.token {
                key.extend(&[token]);
                shared.metrics.generated_tokens.add(1);
            }
            *has_calls |= !delta.calls.is_empty();
            thoughts.add(&delta);
            send(handle, delta);
        };
        add_tokens(in_progress, &mut deliver)?;
        in_progress.accept_forced(&mut deliver)?;
        if in_progress.finish_reason().is_some() {
            deliver(in_progress.end());
        }
        *reason = in_progress.finish_reason().map(|finish| match finish {
            Finish::MaxTokens => FinishReason::Length,
            _ if *has_calls => FinishReason::ToolCalls,
            _ => FinishReason::Stop,
        });
        Ok(())
    }
}

/// A reply with the settings, the grammar and the parser that its request asks for.
fn empty_reply<'a>(shared: &'a Shared, handle: &ReplyHandle) -> Result<ReplyInProgress<'a>> {
    let request = handle.request();
    let mut sampling = request.sampling.clone();
    // The odd constant spreads the seeds of one request's replies over all 64 bits.
    let spread = (handle.index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    sampling.seed = sampling.seed.map(|seed| seed.wrapping_add(spread));
    let generation = Generation::new().sampling(sampling).max_tokens(request.max_tokens);
    let generation = request.stops.iter().fold(generation, Generation::stop_text);

    let mut reply = ReplyInProgress::new(&shared.model, &generation)?;
    if let Some(grammar) = &request.grammar {
        reply = reply.constraint(grammar.start());
    }
    if let Some(json) = &request.chat {
        reply = reply
            .parser(shared.tokenizer().reply_parser(&Request::new(json).prompt(&request.prompt)));
    }
    if let Some(alternatives) = request.logprobs {
        reply = reply.logprobs(alternatives);
    }
    Ok(reply)
}

/// Sends the client an event for each part of `delta`.
fn send(handle: &ReplyHandle, delta: ReplyDelta) {
    if !delta.reasoning.is_empty() {
        handle.send(Ok(ReplyEvent::Reasoning(delta.reasoning.into())));
    }
    if !delta.text.is_empty() {
        let (text, logprobs) = (delta.text.into(), delta.logprobs.into());
        handle.send(Ok(ReplyEvent::Content { text, logprobs }));
    }
    for call in delta.calls {
        handle.send(Ok(ReplyEvent::ToolCall(call.clone())));
    }
}
