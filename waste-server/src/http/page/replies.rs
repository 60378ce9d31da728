//! Starting, following, stopping and forgetting the replies that outlive their connections.

use std::convert::Infallible;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::or_error;
use crate::api::{ApiError, ErrorKind, Result};
use crate::http::app::Context;
use crate::http::generate::admit;
use crate::http::respond::{self, NO_BUFFERING, Permits};
use crate::http::{body, guard, routes};
use crate::prepare::prepare;
use crate::protocols::sse;
use crate::web::{Follower, KeptReplies, Recorder, ReplyId, Update, read_request};

/// The id in a path that starts with `/ui/replies/`.
fn reply_id(uri: &Uri) -> Result<ReplyId> {
    uri.path().split('/').nth(3).unwrap_or_default().parse()
}

fn unknown() -> ApiError {
    ApiError::new(ErrorKind::NotFound, "the server does not have this reply, or no longer has it")
}

/// Starts a reply, unless its id is known. So a page that has missed the answer can simply ask again.
pub(super) async fn start(State(cx): State<Context>, request: Request) -> Response {
    let id = reply_id(request.uri());
    let status = match id {
        Err(error) => return guard::refuse(&cx, request, &error),
        Ok(id) if cx.app.page_replies.follow(id).is_some() => {
            body::discard(request.into_body());
            Ok(StatusCode::OK)
        }
        Ok(id) => queue(&cx, id, request).await,
    };
    or_error(&cx, status.map(|status| (status, respond::json("{}")).into_response()))
}

async fn queue(cx: &Context, id: ReplyId, request: Request) -> Result<StatusCode> {
    let app = &cx.app;
    let prepared = routes::with_input(app, request, |shared, json| {
        prepare(shared, read_request(shared, json)?)
    });
    let (mut request, grammar) = prepared.await?;
    let permits = admit(app, &mut request, grammar).await?;
    let ahead = app.shared.metrics.waiting.get() as usize;
    // Another tab may have sent the same id while this request was being checked.
    let Some(recorder) = app.page_replies.start(id, &app.queue, request, ahead)? else {
        return Ok(StatusCode::OK);
    };
    tokio::spawn(record(cx.clone(), id, recorder, permits));
    Ok(StatusCode::ACCEPTED)
}

/// Runs a reply to its end. The `permits` cover its text until the store counts that.
async fn record(cx: Context, id: ReplyId, recorder: Recorder, permits: Permits) {
    let ending = recorder.run().await.unwrap_or_else(|error| error_event(&cx, &error)).to_string();
    // The file comes first, so that it is there for whoever sees the end and then deletes the reply.
    let copy = ending.clone();
    on_disk(&cx, move |replies| replies.write_file(id, &copy)).await;
    let evicted = cx.app.page_replies.finish(id, ending);
    drop(permits);
    on_disk(&cx, move |replies| replies.remove_files(&evicted)).await;
}

/// Does `work` on the files of replies, if there are any, away from the thread that handles HTTP.
async fn on_disk(cx: &Context, work: impl FnOnce(&KeptReplies) + Send + 'static) {
    if cx.app.page_replies.has_files() {
        let app = cx.app.clone();
        // Only a panic fails this, and that has been reported already.
        let _ = tokio::task::spawn_blocking(move || work(&app.page_replies)).await;
    }
}

fn error_event(cx: &Context, error: &ApiError) -> Value {
    json!({
        "type": "error",
        "status": respond::status(error.kind).as_u16(),
        "code": (cx.conventions.error_body)(error)["error"]["code"],
        "message": error.message,
    })
}

/// Sends a reply from its start, and then as it grows.
pub(super) async fn follow(State(cx): State<Context>, uri: Uri) -> Response {
    let found = reply_id(&uri).and_then(|id| cx.app.page_replies.follow(id).ok_or_else(unknown));
    or_error(&cx, found.map(|follower| event_stream(cx.clone(), follower)))
}

fn event_stream(cx: Context, follower: Follower) -> Response {
    let events = stream::unfold(Some((cx, follower)), |open| async {
        let (cx, mut follower) = open?;
        let update = timeout(cx.app.shared.settings.keep_alive, follower.next()).await;
        let (text, goes_on) = match update {
            Err(_) => (sse::KEEP_ALIVE.into(), true),
            Ok(Update::Event(event)) => (sse::event(event), true),
            Ok(Update::Ending(event)) => (sse::event(event), false),
            Ok(Update::Forgotten) => (sse::event(error_event(&cx, &unknown())), false),
        };
        Some((Ok::<String, Infallible>(text), goes_on.then_some((cx, follower))))
    });
    let headers = [(header::CONTENT_TYPE.as_str(), sse::CONTENT_TYPE), NO_BUFFERING];
    (headers, Body::from_stream(events)).into_response()
}

/// Stops a reply, and keeps its text.
pub(super) async fn stop(State(cx): State<Context>, uri: Uri) -> Response {
    match reply_id(&uri) {
        Ok(id) if cx.app.page_replies.stop(id).await => StatusCode::NO_CONTENT.into_response(),
        Ok(_) => respond::error(&cx, &unknown()),
        Err(error) => respond::error(&cx, &error),
    }
}

/// Stops a reply and forgets it. One that is unknown is no error, since each tab may ask for this.
pub(super) async fn delete(State(cx): State<Context>, uri: Uri) -> Response {
    let id = match reply_id(&uri) {
        Ok(id) => id,
        Err(error) => return respond::error(&cx, &error),
    };
    if cx.app.page_replies.stop(id).await {
        cx.app.page_replies.forget(id);
        on_disk(&cx, move |replies| replies.remove_files(&[id])).await;
    }
    StatusCode::NO_CONTENT.into_response()
}
