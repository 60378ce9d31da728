//! Turning the scheduler's steps into a response.

mod logprobs;
mod stream;
mod whole;

use std::hash::{BuildHasher, RandomState};
use std::iter::once;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use axum::response::Response;
use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::api::ReplyEvent;
use crate::api::{ApiError, Result};
use crate::http::now;
use crate::prepare::PreparedRequest;
use crate::prepare::Style;
use crate::shared::Shared;

/// JSON text, a piece at a time.
type Pieces = Box<dyn Iterator<Item = String> + Send>;

/// The replies to one request. Dropping them stops their work, and frees their place in the queue.
pub(crate) struct Replies {
    shared: Arc<Shared>,
    steps: UnboundedReceiver<Result<(usize, ReplyEvent)>>,
    style: Style,
    is_chat: bool,
    is_scored: bool,
    choices: usize,
    unfinished: usize,
    id: String,
    created: u64,
    started: Instant,
    prompt_tokens: usize,
    completion_tokens: usize,
    /// The least of any reply's, since the later ones reuse what the first computed.
    cached_tokens: usize,
    _shares: [OwnedSemaphorePermit; 2],
}

impl Replies {
    pub fn new(
        shared: Arc<Shared>,
        order: &PreparedRequest,
        style: Style,
        shares: [OwnedSemaphorePermit; 2],
    ) -> (Self, UnboundedSender<Result<(usize, ReplyEvent)>>) {
        let ((sender, steps), is_chat) = (unbounded_channel(), order.chat.is_some());
        let replies = Self {
            shared,
            steps,
            style,
            is_chat,
            is_scored: order.logprobs.is_some(),
            choices: order.choices,
            unfinished: order.choices,
            id: unique(if is_chat { "chatcmpl-" } else { "cmpl-" }),
            created: now(),
            started: Instant::now(),
            prompt_tokens: order.prompt.len(),
            completion_tokens: 0,
            cached_tokens: order.prompt.len(),
            _shares: shares,
        };
        (replies, sender)
    }

    pub async fn respond(self) -> Result<Response> {
        if self.style.stream { Ok(stream::respond(self)) } else { whole::respond(self).await }
    }

    /// The next step, or `None` after the last. Nothing is lost if the wait is given up.
    async fn next(&mut self) -> Result<Option<(usize, ReplyEvent)>> {
        if self.unfinished == 0 {
            return Ok(None);
        }
        let step = self.steps.recv().await.ok_or_else(|| {
            match self.shared.is_stopping.load(SeqCst) {
                true => ApiError::stopping(),
                false => ApiError::engine("the engine has stopped"),
            }
        })??;
        if let (
            _,
            ReplyEvent::Finished { reason, completion_tokens: tokens, cached_tokens: cached },
        ) = step
        {
            self.unfinished -= 1;
            self.completion_tokens += tokens;
            self.cached_tokens = self.cached_tokens.min(cached);
            if self.shared.settings.log {
                let (prompt, time) = (self.prompt_tokens, self.started.elapsed().as_secs_f64());
                tracing::info!(
                    "prompt {prompt} ({cached} reused), reply {tokens}, {reason}, {time:.1} s"
                );
            }
        }
        Ok(Some(step))
    }

    /// A response or a chunk, from its choices and any further members.
    fn envelope(&self, choices: Vec<Pieces>, more: &[(&str, Value)]) -> Pieces {
        let object = match (self.is_chat, self.style.stream) {
            (true, true) => "chat.completion.chunk",
            (true, false) => "chat.completion",
            (false, _) => "text_completion",
        };
        let (id, created, model) = (&self.id, self.created, Value::from(&*self.shared.model_id));
        let more: String = more.iter().map(|(key, value)| format!(r#","{key}":{value}"#)).collect();
        let head =
            format!(r#"{{"id":"{id}","object":"{object}","created":{created},"model":{model},"#);
        let comma = |(number, choice)| (number > 0).then(|| ",".into()).into_iter().chain(choice);
        let choices = choices.into_iter().enumerate().flat_map(comma);
        Box::new(once(head + r#""choices":["#).chain(choices).chain([format!("]{more}}}")]))
    }

    fn choice(
        &self,
        index: usize,
        body: &Value,
        scores: Option<Pieces>,
        reason: Option<&str>,
    ) -> Pieces {
        let key = match (self.is_chat, self.style.stream) {
            (true, true) => "delta",
            (true, false) => "message",
            (false, _) => "text",
        };
        let head = format!(r#"{{"index":{index},"{key}":{body},"logprobs":"#);
        let scores = scores.unwrap_or_else(|| Box::new(once("null".into())));
        Box::new(
            once(head)
                .chain(scores)
                .chain([format!(r#","finish_reason":{}}}"#, Value::from(reason))]),
        )
    }

    fn usage(&self) -> (&'static str, Value) {
        let usage = json!({
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        });
        ("usage", usage)
    }

    fn engine(&self) -> (&'static str, Value) {
        let (model, stats) = (&self.shared.model, self.shared.model.stats());
        let engine = json!({
            "tokens_generated": self.shared.metrics.generated_tokens.get(),
            "experts_hit": stats.hits,
            "experts_missed": stats.misses,
            "expert_hit_rate": stats.hit_rate(),
            "bytes_read": stats.bytes_read,
            "direct_io": model.direct_io(),
            "ms": self.started.elapsed().as_micros() as f64 / 1e3,
        });
        ("waste", engine)
    }
}

fn call(name: &str, arguments: &str) -> Value {
    let function = json!({"name": name, "arguments": arguments});
    json!({"id": unique("call_"), "type": "function", "function": function})
}

/// `prefix` and 24 random hex digits.
fn unique(prefix: &str) -> String {
    let random = RandomState::new();
    format!("{prefix}{:016x}{:08x}", random.hash_one(0), random.hash_one(1) as u32)
}
