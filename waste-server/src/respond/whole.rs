//! A response as one JSON object.

use std::io;
use std::time::Duration;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::logprobs::Scores;
use super::{Pieces, Replies, call};
use crate::api::Result;
use crate::api::{ReplyEvent, TokenLogprobs};
use crate::http::json_response;

/// How long the headers wait, so that a quick failure still has its status.
const GRACE: Duration = Duration::from_secs(1);

enum Stage<F> {
    Waiting(F),
    Sending(Pieces),
    Failed,
}

/// A slow reply gets its headers early and then white space, which JSON allows before a value and
/// which keeps clients and proxies from giving up.
pub(super) async fn respond(replies: Replies) -> Result<Response> {
    let (keep_alive, is_scored) = (replies.shared.settings.keep_alive, replies.is_scored);
    let mut whole = Box::pin(collect(replies));
    let first = match timeout(GRACE.min(keep_alive), &mut whole).await {
        Ok(result) if is_scored => Stage::Sending(result?),
        Ok(result) => return Ok(json_response(result?.collect::<String>())),
        Err(_) => Stage::Waiting(whole),
    };
    let body = stream::unfold(first, move |stage| async move {
        match stage {
            Stage::Waiting(mut whole) => Some(match timeout(keep_alive, &mut whole).await {
                Err(_) => (Ok(" ".into()), Stage::Waiting(whole)),
                Ok(Ok(pieces)) => (Ok(String::new()), Stage::Sending(pieces)),
                Ok(Err(failure)) => (Ok(failure.to_json().to_string()), Stage::Failed),
            }),
            Stage::Sending(mut pieces) => {
                let text: String = pieces.by_ref().take(16).collect();
                (!text.is_empty()).then_some((Ok(text), Stage::Sending(pieces)))
            }
            // The status has said that all is well. Breaking the connection, once the error is on its
            // way, keeps a client from taking that for a reply.
            Stage::Failed => {
                sleep(Duration::from_millis(20)).await;
                Some((Err(io::Error::other("the reply failed")), Stage::Failed))
            }
        }
    });
    let headers =
        [(header::CONTENT_TYPE.as_str(), "application/json"), ("x-accel-buffering", "no")];
    Ok((headers, Body::from_stream(body)).into_response())
}

#[derive(Default)]
struct Reply {
    reasoning: String,
    content: String,
    scores: Vec<TokenLogprobs>,
    calls: Vec<Value>,
    reason: String,
}

async fn collect(mut replies: Replies) -> Result<Pieces> {
    let mut all: Vec<_> = (0..replies.choices).map(|_| Reply::default()).collect();
    while let Some((index, step)) = replies.next().await? {
        let reply = &mut all[index];
        match step {
            ReplyEvent::Reasoning(text) => reply.reasoning += &text,
            ReplyEvent::Content { text, logprobs: scores } => {
                reply.content += &text;
                reply.scores.extend(scores);
            }
            ReplyEvent::ToolCall { name, arguments } => reply.calls.push(call(&name, &arguments)),
            ReplyEvent::Finished { reason, .. } => reply.reason = reason.to_string(),
        }
    }
    let choice = |(index, mut reply): (usize, Reply)| {
        let scores = Scores::default().json(&replies, std::mem::take(&mut reply.scores));
        let reason = reply.reason.clone();
        let body = match replies.is_chat {
            true => message(reply),
            false => (replies.style.echo.clone() + &reply.content).into(),
        };
        replies.choice(index, &body, Some(scores), Some(&reason))
    };
    let choices = all.into_iter().enumerate().map(choice).collect();
    let pieces = replies.envelope(choices, &[replies.usage(), replies.engine()]);
    // The replies keep their share of memory until the last piece has gone.
    Ok(Box::new(pieces.inspect(move |_| _ = &replies)))
}

fn message(Reply { reasoning, content, calls, .. }: Reply) -> Value {
    // Clients expect a string unless there are calls, even if the reply ended before any text.
    let content = Some(content).filter(|text| !text.is_empty() || calls.is_empty());
    let mut message = json!({"role": "assistant", "content": content, "refusal": null});
    if !reasoning.is_empty() {
        message["reasoning_content"] = reasoning.into();
    }
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    message
}
