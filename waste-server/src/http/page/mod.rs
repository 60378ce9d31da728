//! The routes of the web page. They serve only the page of the same release, and are no stable API.

mod files;
mod replies;

use axum::Router;
use axum::extract::State;
use axum::http::{HeaderValue, Uri, header};
use axum::middleware::map_response;
use axum::response::Response;
use axum::routing::{get, post};

pub(super) use self::files::{index, is_for_index, is_public};
use super::app::Context;
use super::respond;
use crate::api::{Result, invalid};
use crate::web;

/// All routes but that of the page itself, which shares its path with a protocol.
pub(super) fn routes() -> Router<Context> {
    let reply = get(replies::follow).put(replies::start).delete(replies::delete);
    Router::new()
        .route("/ui/info", get(info))
        .route("/ui/engine", get(engine))
        .route("/ui/replies/{id}", reply)
        .route("/ui/replies/{id}/stop", post(replies::stop))
        .route_layer(map_response(keep_private))
        .route("/ui/files/{*path}", get(files::file))
}

/// Keeps a response out of all caches, and from being taken for anything but its type.
async fn keep_private(mut response: Response) -> Response {
    let headers = response.headers_mut();
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

fn or_error(cx: &Context, response: Result<Response>) -> Response {
    response.unwrap_or_else(|error| respond::error(cx, &error))
}

async fn info(State(cx): State<Context>) -> Response {
    let shared = cx.app.shared.clone();
    let info = cx.app.workers.light.run(move || Ok(web::info(&shared))).await;
    or_error(&cx, info.map(respond::json))
}

async fn engine(State(cx): State<Context>, uri: Uri) -> Response {
    let snapshot = |since| web::engine_snapshot(&cx.app.shared, cx.app.started.elapsed(), since);
    or_error(&cx, since(&uri).map(snapshot).map(respond::json))
}

/// The clock in the query. Without one, no expert counts as used.
fn since(uri: &Uri) -> Result<u64> {
    let mut pairs = uri.query().unwrap_or_default().split('&');
    let Some(clock) = pairs.find_map(|pair| pair.strip_prefix("since=")) else {
        return Ok(u64::MAX);
    };
    clock.parse().map_err(|_| invalid("since", "must be the `clock` of an earlier snapshot"))
}
