//! Generating one of the replies to a request, and sending it to the client as it grows.

use std::time::Instant;

use waste_model::tokenizer::Request;
use waste_model::{
    Finish, Generation, PrefixKey, ReplyDelta, ReplyInProgress, Result, ScoredToken,
};

use super::echo::{PassScores, ScoredEcho};
use super::score_cache::ScoreCache;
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
    /// Only a reply whose prompt is scored has this.
    echo: Option<ScoredEcho>,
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
        let logged = handle.request().token_log.as_ref().map(|log| log.reply(handle.index));
        let earlier = logged.as_deref().unwrap_or(earlier);
        let in_progress = empty_reply(shared, &handle)?;
        let echo = ScoredEcho::start(shared.tokenizer(), &handle);
        let mut choice = Self {
            shared,
            handle,
            key,
            in_progress,
            echo,
            has_calls: false,
            thoughts: ThoughtCount::default(),
            reason: None,
        };
        if choice.handle.prompt().max_tokens == 0 {
            return Ok(choice);
        }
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
        self.handle.prompt().tokens.len()
    }

    /// The tokens of the reply so far.
    pub fn reply(&self) -> &[u32] {
        &self.key.tokens()[self.prompt_len()..]
    }

    /// Keeps the tokens of a chat's reply for the prompts that follow it.
    pub fn remember(&self) {
        let (Some(origin), reply @ [_, ..]) = (&self.handle.request().origin, self.reply()) else {
            return;
        };
        // In a prompt, that token would stand for an image, and the prompt would be refused.
        if !self.shared.model.image_placeholder().is_ok_and(|id| reply.contains(&id)) {
            self.shared.replies.remember(origin, reply);
        }
    }

    /// The position of the next token of the prompt that has to be scored, if any has.
    pub fn next_to_score(&self) -> Option<usize> {
        self.echo.as_ref()?.next(&self.handle)
    }

    /// Something that scores the next tokens of the prompt, if any have to be.
    pub fn pass_scores(&self) -> Option<PassScores> {
        self.next_to_score().map(|first| PassScores::new(&self.handle, first))
    }

    /// Sends the scores that `cache` has of the prompt, before any is computed.
    pub fn recall_scores(&mut self, cache: &mut ScoreCache) {
        if let Some((echo, count)) = self.echo.as_mut().zip(self.handle.request().logprobs) {
            echo.send(self.shared.tokenizer(), &self.handle, &cache.recall(&self.key, count));
        }
    }

    /// Sends the next scores of the prompt, and keeps them in `cache`.
    pub fn add_scores(&mut self, scores: Vec<ScoredToken>, cache: &mut ScoreCache) {
        if let Some((first, echo)) = self.next_to_score().zip(self.echo.as_mut()) {
            echo.send(self.shared.tokenizer(), &self.handle, &scores);
            (first..).zip(scores).for_each(|(at, score)| cache.insert(&self.key, at, score));
        }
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
        if self.handle.prompt().max_tokens == 0 {
            self.reason = Some(FinishReason::Length);
            return Ok(());
        }
        let alternatives = self.handle.request().prompt_logprobs();
        self.extend(|reply, deliver| {
            let delta = reply.sample(logits)?;
            // Clients find the end of a scored prompt by counting back the tokens of the reply. So each
            // of those is listed, even one that ends the reply and has no text.
            let score =
                delta.token.zip(alternatives).map(|(id, n)| ScoredToken::new(logits, id, n));
            let mut listed = delta;
            if score.is_some() {
                listed.logprobs = score.as_slice();
            }
            deliver(listed);
            Ok(())
        })
    }

    /// Has `add_tokens` add to the reply, then adds the tokens that the grammar forces, and ends the
    /// reply if it is over. Each delta is recorded and sent to the client.
    fn extend(
        &mut self,
        add_tokens: impl FnOnce(&mut ReplyInProgress, &mut dyn FnMut(ReplyDelta)) -> Result<()>,
    ) -> Result<()> {
        let Self { shared, handle, key, in_progress, echo, has_calls, thoughts, reason } = self;
        let mut deliver = |delta: ReplyDelta| {
            if let Some(token) = delta.token {
                key.extend(&[token]);
                shared.metrics.generated_tokens.add(1);
                handle.report_token();
            }
            *has_calls |= !delta.calls.is_empty();
            thoughts.add(&delta);
            send(handle, delta);
        };
        add_tokens(in_progress, &mut deliver)?;
        if echo.is_none() {
            in_progress.accept_forced(&mut deliver)?;
        }
        if in_progress.finish_reason().is_some() {
            deliver(in_progress.end());
        }
        if let Some(log) = &handle.request().token_log {
            log.update(handle.index, &key.tokens()[handle.prompt().tokens.len()..]);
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
    let (request, prompt) = (handle.request(), handle.prompt());
    let mut sampling = request.sampling.clone();
    // The odd constant spreads the seeds of one request's replies over all 64 bits.
    let spread = (handle.choice_index() as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    sampling.seed = sampling.seed.map(|seed| seed.wrapping_add(spread));
    // A reply with a limit of 0 is never given any logits.
    let generation = Generation::new().max_tokens(prompt.max_tokens.max(1));
    let generation = generation.sampling(sampling).stop_ids(&request.stop_ids);
    let generation = request.stops.iter().fold(generation, Generation::stop_text);

    let mut reply = ReplyInProgress::new(&shared.model, &generation)?;
    reply.set_prompt(&prompt.tokens);
    if let Some(grammar) = &request.grammar {
        reply = reply.constraint(grammar.start());
    }
    if let Some(json) = &request.chat {
        reply = reply
            .parser(shared.tokenizer().reply_parser(&Request::new(json).prompt(&prompt.tokens)));
    }
    if let Some(alternatives) = request.logprobs.filter(|_| !request.echo) {
        reply = reply.logprobs(alternatives);
    }
    Ok(reply)
}

/// Sends the client an event for each part of `delta`.
fn send(handle: &ReplyHandle, delta: ReplyDelta) {
    if !delta.reasoning.is_empty() {
        handle.send(Ok(ReplyEvent::Reasoning(delta.reasoning.into())));
    }
    if !delta.text.is_empty() || !delta.logprobs.is_empty() {
        let (text, logprobs) = (delta.text.into(), delta.logprobs.into());
        handle.send(Ok(ReplyEvent::Content { text, logprobs }));
    }
    for call in delta.calls {
        handle.send(Ok(ReplyEvent::ToolCall(call.clone())));
    }
}
