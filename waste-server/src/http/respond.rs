//! Sending responses: errors, whole replies and streams, with keep-alives while the model works.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{sleep, timeout};

use super::app::{Context, QueueSlots};
use crate::api::{ApiError, ErrorKind, Result};
use crate::protocols::{JsonParts, StreamEncoder, WholeEncoder};
use crate::scheduler::EventStream;

/// How long the headers of a whole response wait, so that a quick failure still has its status.
const HEADER_DELAY: Duration = Duration::from_secs(1);
/// This header keeps nginx from holding back the parts of a response.
pub(super) const NO_BUFFERING: (&str, &str) = ("x-accel-buffering", "no");

/// A request's shares of the server's limits. They are held until its response has been sent.
pub(super) struct Permits {
    pub _queue_slots: QueueSlots,
    pub _response_memory: OwnedSemaphorePermit,
}

pub(super) fn json(json: impl ToString) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], json.to_string()).into_response()
}

/// JSON that is written as the client reads it. The `permit` is held until then.
pub(super) fn parts(parts: JsonParts, permit: OwnedSemaphorePermit) -> Response {
    let body = stream::iter(parts).map(move |text| {
        let _held = &permit;
        Ok::<_, Infallible>(text)
    });
    ([(header::CONTENT_TYPE, "application/json")], Body::from_stream(body)).into_response()
}

/// An error, in the shape of the route's protocol.
pub(super) fn error(cx: &Context, error: &ApiError) -> Response {
    let body = json((cx.conventions.error_body)(error));
    let mut response = (status(error.kind), body).into_response();
    let (name, value) = match error.kind {
        ErrorKind::Unauthorized => (header::WWW_AUTHENTICATE, "Bearer"),
        ErrorKind::QueueFull | ErrorKind::Unavailable => (header::RETRY_AFTER, "5"),
        _ => return response,
    };
    response.headers_mut().insert(name, HeaderValue::from_static(value));
    response
}

pub(crate) fn status(kind: ErrorKind) -> StatusCode {
    match kind {
        ErrorKind::InvalidRequest
        | ErrorKind::ContextLengthExceeded
        | ErrorKind::UnsupportedChatFormat
        | ErrorKind::UnsupportedParameter
        | ErrorKind::VisionDisabled => StatusCode::BAD_REQUEST,
        ErrorKind::Unauthorized => StatusCode::UNAUTHORIZED,
        ErrorKind::OriginNotAllowed => StatusCode::FORBIDDEN,
        ErrorKind::NotFound => StatusCode::NOT_FOUND,
        ErrorKind::MethodNotAllowed => StatusCode::METHOD_NOT_ALLOWED,
        ErrorKind::BodyTimeout => StatusCode::REQUEST_TIMEOUT,
        ErrorKind::LengthRequired => StatusCode::LENGTH_REQUIRED,
        ErrorKind::BodyTooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        ErrorKind::QueueFull => StatusCode::TOO_MANY_REQUESTS,
        ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        ErrorKind::Engine => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

/// A response that is sent event by event.
pub(super) fn stream(
    cx: &Context,
    events: EventStream,
    mut encoder: Box<dyn StreamEncoder>,
    permits: Permits,
) -> Response {
    let headers = [
        (header::CONTENT_TYPE.as_str(), encoder.content_type()),
        (header::CACHE_CONTROL.as_str(), "no-cache"),
        NO_BUFFERING,
    ];
    let first = stream::iter([encoder.start(events.state())]);
    let keep_alive = cx.app.shared.settings.keep_alive;
    let open = OpenStream { events, encoder, keep_alive, has_ended: false, _permits: permits };
    let rest = stream::unfold(open, |mut open| async { Some((open.next().await?, open)) });
    (headers, Body::from_stream(first.chain(rest).map(Ok::<_, Infallible>))).into_response()
}

/// A streamed response that is being sent.
struct OpenStream {
    events: EventStream,
    encoder: Box<dyn StreamEncoder>,
    keep_alive: Duration,
    /// Whether the encoder has been told to end the stream.
    has_ended: bool,
    _permits: Permits,
}

impl OpenStream {
    /// Returns the next text to send, unless all has been sent.
    async fn next(&mut self) -> Option<String> {
        let backlog = self.encoder.backlog();
        if backlog.is_some() || self.has_ended {
            return backlog;
        }
        let next = timeout(self.keep_alive, self.events.next()).await;
        self.has_ended = matches!(next, Ok(Ok(None) | Err(_)));
        Some(match next {
            Err(_) => self.encoder.keep_alive(),
            Ok(Ok(Some((index, event)))) => self.encoder.event(self.events.state(), index, event),
            Ok(Ok(None)) => self.encoder.finish(self.events.state()),
            Ok(Err(error)) => self.encoder.fail(&error),
        })
    }
}

/// How far a whole response has come, once its headers have been sent.
enum Stage<F> {
    Waiting(F),
    Sending(JsonParts),
    Failed,
}

/// A response that is one JSON value.
///
/// If the replies are slow, the headers go early and are followed by spaces. JSON allows those before
/// a value, and they keep clients and proxies from giving up.
pub(super) async fn whole(
    cx: &Context,
    mut events: EventStream,
    encoder: WholeEncoder,
    permits: Permits,
) -> Result<Response> {
    let (keep_alive, error_body) = (cx.app.shared.settings.keep_alive, cx.conventions.error_body);
    let is_large = events.state().has_logprobs;
    let mut finished = Box::pin(async move {
        let replies = events.collect().await?;
        let parts = encoder(events.state(), replies);
        // The closure owns the permits, so they are held until the last part has been sent.
        Ok::<JsonParts, ApiError>(Box::new(parts.inspect(move |_| {
            let _held = &permits;
        })))
    });
    let first = match timeout(HEADER_DELAY.min(keep_alive), &mut finished).await {
        Ok(parts) if is_large => Stage::Sending(parts?),
        Ok(parts) => return Ok(json(parts?.collect::<String>())),
        Err(_) => Stage::Waiting(finished),
    };
    let body = stream::unfold(first, move |stage| async move {
        match stage {
            Stage::Waiting(mut finished) => Some(match timeout(keep_alive, &mut finished).await {
                Err(_) => (Ok(" ".into()), Stage::Waiting(finished)),
                Ok(Ok(parts)) => (Ok(String::new()), Stage::Sending(parts)),
                Ok(Err(error)) => (Ok(error_body(&error).to_string()), Stage::Failed),
            }),
            Stage::Sending(mut parts) => {
                let text: String = parts.by_ref().take(16).collect();
                (!text.is_empty()).then_some((Ok(text), Stage::Sending(parts)))
            }
            // The status has already said 200. So that no client takes the error for a reply, the
            // connection is broken once the error is on its way.
            Stage::Failed => {
                sleep(Duration::from_millis(20)).await;
                Some((Err(io::Error::other("the reply failed")), Stage::Failed))
            }
        }
    });
    let headers = [(header::CONTENT_TYPE.as_str(), "application/json"), NO_BUFFERING];
    Ok((headers, Body::from_stream(body)).into_response())
}
