//! Who may use the server: the checks of the API key and of the origin of web pages.

use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::app::Context;
use super::{body, origin, page, respond};
use crate::Settings;
use crate::api::{ApiError, ErrorKind};

/// Lets a request through to its route or refuses it, and counts the response.
pub(super) async fn guard(State(cx): State<Context>, request: Request, next: Next) -> Response {
    let (settings, headers) = (&cx.app.shared.settings, request.headers());
    let verdict = origin::check(settings, cx.app.is_on_loopback, &request);
    let allowed = headers.get(header::ORIGIN).filter(|_| matches!(verdict, Ok(true))).cloned();
    let is_open =
        request.uri().path().trim_end_matches('/') == "/health" || page::is_public(&request);

    let mut response = if let Err(error) = &verdict {
        refuse(&cx, request, error)
    } else if allowed.is_some() && request.method() == Method::OPTIONS {
        preflight(headers)
    } else if is_open || has_right_key(&cx, headers) {
        next.run(request).await
    } else {
        let message =
            format!("the API key is missing or wrong; send `{}`", cx.conventions.api_key_example);
        refuse(&cx, request, &ApiError::new(ErrorKind::Unauthorized, message))
    };
    if let Some(origin) = allowed {
        let headers = response.headers_mut();
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, header::RETRY_AFTER.into());
        headers.append(header::VARY, header::ORIGIN.into());
    }
    cx.app.shared.metrics.count_response(response.status().as_u16());
    response
}

/// Answers with an error, without using the body of the request.
pub(super) fn refuse(cx: &Context, request: Request, error: &ApiError) -> Response {
    body::discard(request.into_body());
    respond::error(cx, error)
}

/// Every route also takes `x-api-key`, since clients that send it use routes of other protocols, such
/// as the list of models. Some send both headers with different keys, so either may be the right one.
fn has_right_key(cx: &Context, headers: &HeaderMap) -> bool {
    let keys =
        [(cx.conventions.api_key)(headers), headers.get("x-api-key").map(HeaderValue::as_bytes)];
    keys.into_iter().any(|key| is_right_key(&cx.app.shared.settings, key))
}

fn is_right_key(settings: &Settings, given: Option<&[u8]>) -> bool {
    let Some(expected) = &settings.key_digest else { return true };
    given.is_some_and(|key| Sha256::digest(key.trim_ascii())[..].ct_eq(expected).into())
}

/// The answer to a browser's CORS preflight request from an origin that is allowed.
fn preflight(asked: &HeaderMap) -> Response {
    let mut headers = HeaderMap::new();
    headers.insert(
        header::ACCESS_CONTROL_ALLOW_METHODS,
        HeaderValue::from_static("GET, POST, PUT, DELETE"),
    );
    headers.insert(header::ACCESS_CONTROL_MAX_AGE, 600.into());
    if let Some(names) = asked.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        headers.insert(header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone());
    }
    (StatusCode::NO_CONTENT, headers).into_response()
}
