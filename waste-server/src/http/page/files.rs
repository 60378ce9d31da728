//! Sending the page and its files, with the headers that confine them.

use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderName, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};

use super::or_error;
use crate::api::{ApiError, ErrorKind, Result};
use crate::http::app::Context;
use crate::web::{INDEX, PageFile};

const PREFIX: &str = "/ui/files/";

/// If a model's text ever got past the page's sanitiser, it could still run nothing, load nothing from
/// elsewhere and submit no form.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self' data: blob:; connect-src 'self'; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'";

/// Whether a request needs no key. The files are the same for everyone, and the page asks for the key.
pub(in crate::http) fn is_public(request: &Request) -> bool {
    is_for_index(request) || (is_read(request) && request.uri().path().starts_with(PREFIX))
}

/// Whether a request is a browser's for the page itself.
pub(in crate::http) fn is_for_index(request: &Request) -> bool {
    let is_html = |range: &str| {
        range.split(';').next().is_some_and(|name| name.trim().eq_ignore_ascii_case("text/html"))
    };
    is_read(request)
        && request.uri().path() == "/"
        && list(request.headers(), header::ACCEPT).any(is_html)
}

fn is_read(request: &Request) -> bool {
    [Method::GET, Method::HEAD].contains(request.method())
}

/// The items of a header that is a list.
fn list(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &str> {
    let lines = headers.get_all(name).into_iter().filter_map(|line| line.to_str().ok());
    lines.flat_map(|line| line.split(',')).map(str::trim)
}

/// The page itself, for a request with these `headers`.
pub(in crate::http) fn index(headers: &HeaderMap) -> Result<Response> {
    Ok(([(header::VARY, "accept")], send(INDEX, headers)?).into_response())
}

pub(super) async fn file(State(cx): State<Context>, request: Request) -> Response {
    let path = request.uri().path().strip_prefix(PREFIX).unwrap_or_default();
    or_error(&cx, send(path, request.headers()))
}

/// A browser may keep a file, but must ask each time whether it has changed. So after an upgrade it
/// never mixes the files of two releases.
fn send(path: &str, asked: &HeaderMap) -> Result<Response> {
    let missing =
        || ApiError::new(ErrorKind::NotFound, format_args!("the page has no file {path}"));
    let file = PageFile::find(path).ok_or_else(missing)?;
    let etag = file.etag();
    let headers = [
        (header::ETAG, etag.as_str()),
        (header::CACHE_CONTROL, "no-cache"),
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::X_FRAME_OPTIONS, "DENY"),
        (header::REFERRER_POLICY, "no-referrer"),
        // The policy does not cover the look-up of the names in a reply's links.
        (header::X_DNS_PREFETCH_CONTROL, "off"),
    ];
    // A proxy that compresses makes the tag a weak one.
    if list(asked, header::IF_NONE_MATCH).any(|tag| tag.trim_start_matches("W/") == etag) {
        return Ok((StatusCode::NOT_MODIFIED, headers).into_response());
    }
    Ok((headers, [(header::CONTENT_TYPE, file.content_type())], file.bytes).into_response())
}
