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
use super::{Replies, call};
use crate::failure::Result;
use crate::http::json_response;
use crate::order::{Scored, Step};

/// How long the headers wait, so that a quick failure still has its status.
const GRACE: Duration = Duration::from_secs(1);

enum Stage<F> {
    Waiting(F),
    Failed,
    Done,
}

/// A slow reply gets its headers early and then white space, which JSON allows before a value and
/// which keeps clients and proxies from giving up.
pub(super) async fn respond(replies: Replies) -> Result<Response> {
    let keep_alive = replies.shared.settings.keep_alive;
    let mut whole = Box::pin(collect(replies));
    if let Ok(result) = timeout(GRACE.min(keep_alive), &mut whole).await {
        return result.map(json_response);
    }
    let body = stream::unfold(Stage::Waiting(whole), move |stage| async move {
        match stage {
            Stage::Waiting(mut whole) => Some(match timeout(keep_alive, &mut whole).await {
                Err(_) => (Ok(" ".into()), Stage::Waiting(whole)),
                Ok(Ok(json)) => (Ok(json), Stage::Done),
                Ok(Err(failure)) => (Ok(failure.to_json().to_string()), Stage::Failed),
            }),
            // The status has said that all is well. Breaking the connection, once the error is on its
            // way, keeps a client from taking that for a reply.
            Stage::Failed => {
                sleep(Duration::from_millis(20)).await;
                Some((Err(io::Error::other("the reply failed")), Stage::Done))
            }
            Stage::Done => None,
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
    scores: Vec<Scored>,
    calls: Vec<Value>,
    reason: &'static str,
}

async fn collect(mut replies: Replies) -> Result<String> {
    let mut all: Vec<_> = (0..replies.choices).map(|_| Reply::default()).collect();
    while let Some((index, step)) = replies.next().await? {
        let reply = &mut all[index];
        match step {
            Step::Reasoning(text) => reply.reasoning += &text,
            Step::Content(text, scores) => {
                reply.content += &text;
                reply.scores.extend(scores);
            }
            Step::Call { name, arguments } => reply.calls.push(call(&name, &arguments)),
            Step::End { reason, .. } => reply.reason = reason,
        }
    }
    let choice = |(index, reply): (usize, Reply)| {
        let (scores, reason) = (Scores::default().json(&replies, &reply.scores), reply.reason);
        let body = match replies.is_chat {
            true => message(reply),
            false => (replies.style.echo.clone() + &reply.content).into(),
        };
        replies.choice(index, &body, &scores, Some(reason))
    };
    let choices = all.into_iter().enumerate().map(choice).collect::<Vec<_>>().join(",");
    Ok(replies.envelope(&choices, &[replies.usage(), replies.engine()]))
}

fn message(Reply { reasoning, content, calls, .. }: Reply) -> Value {
    let content = Some(content).filter(|text| !text.is_empty());
    let mut message = json!({"role": "assistant", "content": content});
    if !reasoning.is_empty() {
        message["reasoning_content"] = reasoning.into();
    }
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    message
}
