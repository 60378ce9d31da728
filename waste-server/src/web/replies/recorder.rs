//! Running a reply that no connection holds, and writing down what it says.

use serde_json::{Value, json};
use tokio::sync::{oneshot, watch};

use super::transcript::{Channel, Transcript};
use crate::api::{FinishReason, ReplyEvent, ReplyProgress, Result};
use crate::prepare::PreparedRequest;
use crate::scheduler::{EventStream, RequestQueue};

/// The client of one reply, as the scheduler sees it.
pub(crate) struct Recorder {
    events: EventStream,
    progress: watch::Receiver<ReplyProgress>,
    pub(super) transcript: watch::Sender<Transcript>,
    /// It is closed to stop the reply.
    stop: oneshot::Receiver<()>,
    /// The memory that the transcript may take.
    max_bytes: usize,
    /// Whether the room in the context is less than the request's limit of tokens.
    is_limited_by_context: bool,
}

impl Recorder {
    /// Queues a request for one reply, behind about so many others `ahead`.
    pub(super) fn start(
        queue: &RequestQueue,
        request: PreparedRequest,
        ahead: usize,
        max_bytes: usize,
        stop: oneshot::Receiver<()>,
    ) -> Result<Self> {
        let is_limited_by_context = request.prompts[0].max_tokens < request.max_tokens;
        let queued = ReplyProgress::queued(ahead);
        let (sender, progress) = watch::channel(queued);
        let events = queue.submit_watched(request, Some(sender))?;
        let transcript = watch::Sender::new(Transcript::new(queued.stage));
        Ok(Self { events, progress, transcript, stop, max_bytes, is_limited_by_context })
    }

    /// Records the reply until it is over, and returns its last event for the store to add.
    pub async fn run(mut self) -> Result<Value> {
        let reason = loop {
            let event = tokio::select! {
                // What has been generated before a stop is kept.
                biased;
                event = self.events.next() => event?,
                _ = &mut self.stop => break "stopped",
                Ok(()) = self.progress.changed() => {
                    let stage = self.progress.borrow_and_update().stage;
                    self.transcript.send_modify(|transcript| transcript.stage = stage);
                    continue;
                }
            };
            let (channel, text) = match event.map(|(_, event)| event) {
                Some(ReplyEvent::Reasoning(text)) => (Channel::Thinking, text),
                Some(ReplyEvent::Content { text, .. }) => (Channel::Text, text),
                // No tool has been declared, but a model may call one that it was trained with.
                Some(ReplyEvent::ToolCall(call)) => {
                    (Channel::Text, format!("\n\n{}({})", call.name, call.arguments))
                }
                Some(ReplyEvent::Finished { reason: FinishReason::Length, .. }) => {
                    break if self.is_limited_by_context { "context" } else { "length" };
                }
                Some(ReplyEvent::Finished { .. }) | None => break "stop",
            };
            let bytes = self.transcript.borrow().bytes() + size_of::<(Channel, usize)>();
            if bytes + text.len() > self.max_bytes {
                break "length";
            }
            let stage = self.progress.borrow_and_update().stage;
            self.transcript.send_modify(|transcript| {
                transcript.push(channel, &text);
                transcript.stage = stage;
            });
        };
        let progress = *self.progress.borrow();
        Ok(json!({
            "type": "end",
            "reason": reason,
            "prompt_tokens": self.events.state().usage.prompt_tokens,
            "reply_tokens": progress.tokens,
            "tokens_per_second": progress.tokens_per_second(),
        }))
    }
}
