//! A response as server-sent events.

use std::convert::Infallible;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::logprobs::Scores;
use super::{Pieces, Replies, call};
use crate::api::ReplyEvent;

const DONE: &str = "data: [DONE]\n\n";

struct Events {
    replies: Replies,
    /// For each reply, its calls so far and its scores.
    progress: Vec<(usize, Scores)>,
}

pub(super) fn respond(replies: Replies) -> Response {
    let progress = (0..replies.choices).map(|_| Default::default()).collect();
    let events = Events { replies, progress };
    let first = stream::iter([events.opening()]);
    let rest = stream::unfold(Some(events), |events| async { Some(events?.next().await) });
    let headers = [
        (header::CONTENT_TYPE.as_str(), "text/event-stream"),
        (header::CACHE_CONTROL.as_str(), "no-cache"),
        // Keeps nginx from holding events back.
        ("x-accel-buffering", "no"),
    ];
    (headers, Body::from_stream(first.chain(rest).map(Ok::<_, Infallible>))).into_response()
}

fn event(json: impl std::fmt::Display) -> String {
    format!("data: {json}\n\n")
}

impl Events {
    fn opening(&self) -> String {
        let body = match (self.replies.is_chat, &*self.replies.style.echo) {
            (true, _) => json!({"role": "assistant", "content": ""}),
            (false, "") => return String::new(),
            (false, echo) => echo.into(),
        };
        (0..self.replies.choices).map(|index| self.chunk(index, &body, None, None)).collect()
    }

    /// The next bytes, and itself unless they are the last.
    async fn next(mut self) -> (String, Option<Self>) {
        match timeout(self.replies.shared.settings.keep_alive, self.replies.next()).await {
            Err(_) => (": keep-alive\n\n".into(), Some(self)),
            Ok(Ok(Some((index, step)))) => (self.step(index, step), Some(self)),
            Ok(Ok(None)) => (self.closing() + DONE, None),
            Ok(Err(failure)) => (event(failure.to_json()) + DONE, None),
        }
    }

    fn step(&mut self, index: usize, step: ReplyEvent) -> String {
        let (is_chat, (calls, scores)) = (self.replies.is_chat, &mut self.progress[index]);
        match step {
            ReplyEvent::Reasoning(text) => {
                self.chunk(index, &json!({"reasoning_content": text}), None, None)
            }
            ReplyEvent::Content { text, logprobs: tokens } => {
                let scores = scores.json(&self.replies, tokens);
                let body = if is_chat { json!({"content": text}) } else { text.into() };
                self.chunk(index, &body, Some(scores), None)
            }
            ReplyEvent::ToolCall { name, arguments } => {
                let number = std::mem::replace(calls, *calls + 1);
                let parts = [call(&name, ""), json!({"function": {"arguments": arguments}})];
                let chunk = |mut part: Value| {
                    part["index"] = number.into();
                    self.chunk(index, &json!({"tool_calls": [part]}), None, None)
                };
                parts.map(chunk).concat()
            }
            ReplyEvent::Finished { reason, .. } => self.chunk(
                index,
                &if is_chat { json!({}) } else { "".into() },
                None,
                Some(&reason.to_string()),
            ),
        }
    }

    fn chunk(
        &self,
        index: usize,
        body: &Value,
        scores: Option<Pieces>,
        reason: Option<&str>,
    ) -> String {
        let replies = &self.replies;
        let choice = replies.choice(index, body, scores, reason);
        let more = match replies.style.include_usage {
            true => Some(("usage", Value::Null)),
            false => self.totals().filter(|_| replies.unfinished == 0),
        };
        event(replies.envelope(vec![choice], more.as_slice()).collect::<String>())
    }

    /// The engine's totals, which go in a chat's last chunk. They get no chunk of their own, since
    /// clients read the first choice of every chunk unless they have asked for `usage`.
    fn totals(&self) -> Option<(&'static str, Value)> {
        self.replies.is_chat.then(|| self.replies.engine())
    }

    fn closing(&self) -> String {
        if !self.replies.style.include_usage {
            return String::new();
        }
        let members: Vec<_> = [self.replies.usage()].into_iter().chain(self.totals()).collect();
        event(self.replies.envelope(Vec::new(), &members).collect::<String>())
    }
}
