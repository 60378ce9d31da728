//! The receiving end of a request's events.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use tokio::sync::mpsc::UnboundedReceiver;

use crate::api::{ApiError, Reply, ReplyEvent, ResponseState, Result, Usage};
use crate::prepare::PreparedRequest;
use crate::shared::Shared;

/// The events of all replies to one request. Dropping the stream cancels their work.
pub(crate) struct EventStream {
    shared: Arc<Shared>,
    receiver: UnboundedReceiver<Result<(usize, ReplyEvent)>>,
    state: ResponseState,
    /// The token counts of each prompt.
    prompts: Vec<PromptUsage>,
}

struct PromptUsage {
    tokens: usize,
    /// The least that any of its finished replies has reused.
    cached_tokens: usize,
}

impl EventStream {
    pub(super) fn new(
        shared: Arc<Shared>,
        request: &PreparedRequest,
        receiver: UnboundedReceiver<Result<(usize, ReplyEvent)>>,
    ) -> Self {
        let prompt_tokens = request.prompt_tokens();
        let lengths = request.prompts.iter().map(|prompt| prompt.tokens.len());
        let prompts = lengths.map(|tokens| PromptUsage { tokens, cached_tokens: tokens }).collect();
        let state = ResponseState {
            choices: request.replies(),
            unfinished: request.replies(),
            has_logprobs: request.logprobs.is_some(),
            usage: Usage { prompt_tokens, completion_tokens: 0, cached_tokens: prompt_tokens },
            reasoning_tokens: 0,
            started: Instant::now(),
            first_token: Arc::default(),
        };
        Self { shared, receiver, state, prompts }
    }

    /// How far the response has come, with the events that have been taken so far.
    pub fn state(&self) -> &ResponseState {
        &self.state
    }

    /// The next event with the index of its reply, or `None` after the last one. No event is lost if
    /// this future is dropped, as by a timeout.
    pub async fn next(&mut self) -> Result<Option<(usize, ReplyEvent)>> {
        if self.state.unfinished == 0 {
            return Ok(None);
        }
        let closed = || match self.shared.is_stopping.load(SeqCst) {
            true => ApiError::stopping(),
            false => ApiError::engine("the engine has stopped"),
        };
        let (index, event) = self.receiver.recv().await.ok_or_else(closed)??;
        if let ReplyEvent::Finished {
            reason,
            completion_tokens,
            reasoning_tokens,
            cached_tokens,
            ..
        } = event
        {
            self.state.reasoning_tokens += reasoning_tokens;
            let ResponseState { choices, unfinished, usage, started, .. } = &mut self.state;
            let number = index / (*choices / self.prompts.len());
            let prompt = &mut self.prompts[number];
            *unfinished -= 1;
            usage.completion_tokens += completion_tokens;
            usage.cached_tokens -= prompt.cached_tokens.saturating_sub(cached_tokens);
            prompt.cached_tokens = prompt.cached_tokens.min(cached_tokens);
            if self.shared.settings.log {
                let (prompt, time) = (prompt.tokens, started.elapsed().as_secs_f64());
                tracing::info!(
                    "prompt {prompt} ({cached_tokens} reused), reply {completion_tokens}, \
                     {reason}, {time:.1} s"
                );
            }
        }
        Ok(Some((index, event)))
    }

    /// Waits for all events, and puts each reply together from its own.
    pub async fn collect(&mut self) -> Result<Vec<Reply>> {
        let mut replies: Vec<_> = (0..self.state.choices).map(|_| Reply::default()).collect();
        while let Some((index, event)) = self.next().await? {
            replies[index].push(event);
        }
        Ok(replies)
    }
}
