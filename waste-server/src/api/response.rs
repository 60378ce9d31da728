//! What the events of a request add up to.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use waste_model::{ScoredToken, ToolCall};

use super::{FinishReason, ReplyEvent};

/// What is known of a response so far, apart from the text of its replies.
pub(crate) struct ResponseState {
    /// The number of replies.
    pub choices: usize,
    /// The number of replies that have not finished.
    pub unfinished: usize,
    pub has_logprobs: bool,
    /// It is complete once all replies have finished.
    pub usage: Usage,
    /// The tokens of all finished replies that were spent on thoughts. `usage` counts them too.
    pub reasoning_tokens: usize,
    /// When the request was queued.
    pub started: Instant,
    /// When its prompt had been computed. The scheduler sets this as it chooses the first token.
    pub first_token: Arc<OnceLock<Instant>>,
}

/// The token counts of a response.
#[derive(Clone, Copy)]
pub(crate) struct Usage {
    /// The tokens of all prompts together. A prompt with several replies counts once.
    pub prompt_tokens: usize,
    /// The tokens of all replies together.
    pub completion_tokens: usize,
    /// The prompt tokens that were reused from earlier requests. For a prompt with several replies this
    /// is the least of their counts, since the later ones reuse what the first has computed.
    pub cached_tokens: usize,
}

/// One whole reply, for a response that is not streamed.
#[derive(Default)]
pub(crate) struct Reply {
    pub reasoning: String,
    pub content: String,
    pub logprobs: Vec<ScoredToken>,
    pub tool_calls: Vec<ToolCall>,
    /// It is `None` until the reply has finished.
    pub finish_reason: Option<FinishReason>,
    /// The one of the request's stop texts that has ended the reply.
    pub stop_text: Option<String>,
}

impl Reply {
    /// Adds the next event of this reply.
    pub fn push(&mut self, event: ReplyEvent) {
        match event {
            ReplyEvent::Reasoning(text) => self.reasoning += &text,
            ReplyEvent::Content { text, logprobs } => {
                self.content += &text;
                self.logprobs.extend(logprobs);
            }
            ReplyEvent::ToolCall(call) => self.tool_calls.push(call),
            ReplyEvent::Finished { reason, stop_text, .. } => {
                (self.finish_reason, self.stop_text) = (Some(reason), stop_text)
            }
        }
    }
}
