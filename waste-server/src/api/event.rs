//! What the scheduler reports while it generates a reply.

use std::fmt;

use waste_model::{ScoredToken, ToolCall};

/// The next part of one reply.
pub(crate) enum ReplyEvent {
    /// More of the model's thoughts.
    Reasoning(String),
    /// More of the answer. If the request asks for log probabilities, `logprobs` has those of the
    /// tokens that begin in `text`.
    Content { text: String, logprobs: Vec<ScoredToken> },
    /// A complete call of a tool. Its `arguments` are JSON text.
    ToolCall(ToolCall),
    /// The last event of the reply.
    Finished {
        reason: FinishReason,
        /// The one of the request's stop texts that has ended the reply.
        stop_text: Option<String>,
        completion_tokens: usize,
        /// Those of `completion_tokens` that were spent on thoughts.
        reasoning_tokens: usize,
        /// The prompt tokens that were reused.
        cached_tokens: usize,
    },
}

/// Why a reply has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FinishReason {
    /// The model ended its turn, or wrote a stop text.
    Stop,
    /// The reply reached its limit of tokens.
    Length,
    /// The model ended its turn after calling at least one tool.
    ToolCalls,
}

/// Writes the word that the log has for the reason.
impl fmt::Display for FinishReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Stop => "stop",
            Self::Length => "length",
            Self::ToolCalls => "tool_calls",
        })
    }
}
