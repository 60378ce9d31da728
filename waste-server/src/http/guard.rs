//! Who may use the server.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::{App, body};
use crate::Settings;
use crate::api::ApiError;

/// A browser names the page's origin in every request that can change anything. This server has no
/// pages, so no origin is its own, even one that resolves to its address.
pub(super) async fn guard(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let (settings, headers) = (&app.shared.settings, request.headers());
    let origin = headers.get(header::ORIGIN).cloned();
    let is_foreign = origin.as_ref().is_some_and(|origin| !is_allowed(settings, origin));
    let is_open = request.uri().path().trim_end_matches('/') == "/health";

    let mut response = if is_foreign {
        let message = "requests from web pages are refused; --allow-origin allows an origin";
        refuse(request, ApiError::new(StatusCode::FORBIDDEN, message).code("origin_not_allowed"))
    } else if origin.is_some() && request.method() == Method::OPTIONS {
        preflight(headers)
    } else if is_open || has_key(settings, headers) {
        next.run(request).await
    } else {
        let message = "the API key is missing or wrong; send `Authorization: Bearer KEY`";
        refuse(request, ApiError::new(StatusCode::UNAUTHORIZED, message))
    };
    if let Some(origin) = origin.filter(|_| !is_foreign) {
        let headers = response.headers_mut();
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, header::RETRY_AFTER.into());
        headers.insert(header::VARY, header::ORIGIN.into());
    }
    app.shared.metrics.count_response(response.status().as_u16());
    response
}

pub(super) fn refuse(request: Request, failure: ApiError) -> Response {
    body::discard(request.into_body());
    failure.into_response()
}

fn is_allowed(settings: &Settings, origin: &HeaderValue) -> bool {
    let matches = |known: &String| known.as_bytes().eq_ignore_ascii_case(origin.as_bytes());
    settings.origins.iter().any(|known| known == "*" || matches(known))
}

fn has_key(settings: &Settings, headers: &HeaderMap) -> bool {
    let Some(expected) = &settings.key_digest else { return true };
    let given = headers.get(header::AUTHORIZATION).and_then(|v| v.as_bytes().split_at_checked(7));
    given.is_some_and(|(scheme, key)| {
        let is_right = Sha256::digest(key.trim_ascii())[..].ct_eq(expected);
        scheme.eq_ignore_ascii_case(b"Bearer ") && is_right.into()
    })
}

fn preflight(asked: &HeaderMap) -> Response {
    let mut headers = HeaderMap::new();
    headers.insert(header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST"));
    headers.insert(header::ACCESS_CONTROL_MAX_AGE, 600.into());
    if let Some(names) = asked.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        headers.insert(header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone());
    }
    (StatusCode::NO_CONTENT, headers).into_response()
}
