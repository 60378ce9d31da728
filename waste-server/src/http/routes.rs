//! The router, built from the table of protocols, and the routes that belong to no protocol.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::http::{Method, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, on};
use axum::{RequestExt, Router, middleware};
use serde_json::{Value, json};

use super::app::{App, Context};
use super::generate::generate;
use super::{body, guard, page, respond};
use crate::api::{ApiError, ErrorKind, Result};
use crate::prepare::prepare;
use crate::protocols::{Generation, Handler, Listing, Outcome, Protocol, Route};
use crate::shared::Shared;

/// Each protocol's routes are guarded, and fail, by that protocol's conventions. The first protocol
/// also covers the page's routes and all other paths.
pub(super) fn router(app: &Arc<App>, protocols: Vec<Protocol>) -> Router {
    let routers = protocols.into_iter().enumerate().map(|(number, protocol)| {
        let mut router = Router::new();
        if number == 0 {
            router = add_route(page::routes(), "/health", get(health));
            router = add_route(router, "/metrics", get(metrics)).fallback(unknown);
        }
        for Route { method, path, handler } in protocol.routes {
            let filter = method.try_into().expect("a standard method");
            let handle = |State(cx): State<Context>, request| async move {
                let response = handle(&cx, request, handler).await;
                response.unwrap_or_else(|error| respond::error(&cx, &error))
            };
            router = add_route(router, path, on(filter, handle));
        }
        let cx = Context { app: app.clone(), conventions: protocol.conventions };
        let guard = middleware::from_fn_with_state(cx.clone(), guard::guard);
        router.method_not_allowed_fallback(wrong_method).layer(guard).with_state(cx)
    });
    routers.reduce(Router::merge).expect("at least one protocol")
}

/// Adds a route, which may also be written with a slash at its end.
fn add_route(
    router: Router<Context>,
    path: &str,
    handler: MethodRouter<Context>,
) -> Router<Context> {
    let router = router.route(path, handler.clone());
    // A parameter for the rest of the path already takes the slash.
    if path.contains("{*") { router } else { router.route(&format!("{path}/"), handler) }
}

/// Answers a request for one of a protocol's routes.
async fn handle(cx: &Context, request: Request, handler: Handler) -> Result<Response> {
    match handler {
        Handler::Query(answer) => {
            let json = with_input(&cx.app, request, move |shared, input| answer(shared, input));
            Ok(respond::json(json.await?))
        }
        Handler::Listing(answer) => {
            let listing = with_input(&cx.app, request, move |shared, input| answer(shared, input));
            let Listing { bytes, parts } = listing.await?;
            Ok(respond::parts(parts, cx.app.take_response_memory(bytes).await?))
        }
        Handler::Generate(read) => {
            let prepared = with_input(&cx.app, request, move |shared, input| {
                let Generation { request, encoder } = match read(shared, input)? {
                    Outcome::Generate(generation) => *generation,
                    Outcome::Answer(json) => return Ok(Outcome::Answer(json)),
                };
                Ok(Outcome::Generate((prepare(shared, request)?, encoder)))
            });
            match prepared.await? {
                Outcome::Generate(((request, grammar), encoder)) => {
                    generate(cx, request, grammar, encoder).await
                }
                Outcome::Answer(json) => Ok(respond::json(json)),
            }
        }
        // Browsers get the page at the path at which Ollama's clients look for a text.
        Handler::Text(_) if page::is_for_index(&request) => page::index(request.headers()),
        Handler::Text(text) => Ok(([(header::VARY, "accept")], text).into_response()),
        Handler::Missing(reason) => {
            let message = format!("{}: {reason}", no_route(&request));
            Ok(guard::refuse(cx, request, &ApiError::new(ErrorKind::NotFound, message)))
        }
    }
}

/// Calls `work` with a route's input. For a `POST` or a `PUT` that is the body, and a worker thread
/// does the work. For any other method it is an object of the path's parameters.
pub(super) async fn with_input<T: Send + 'static>(
    app: &App,
    mut request: Request,
    work: impl FnOnce(&Arc<Shared>, Value) -> Result<T> + Send + 'static,
) -> Result<T> {
    if ![Method::POST, Method::PUT].contains(request.method()) {
        let parameters = request.extract_parts::<Path<BTreeMap<String, String>>>().await;
        let parameters = parameters.map(|Path(parameters)| parameters).unwrap_or_default();
        return work(&app.shared, parameters.into_iter().collect());
    }
    let (bytes, body_permit) = body::read(app, request).await?;
    let light_permit = body::reserve_light_work(app, &bytes);
    let pool = if light_permit.is_some() { &app.workers.light } else { &app.workers.heavy };
    let shared = app.shared.clone();
    let result = pool.run(move || {
        let _permits = (body_permit, light_permit);
        tracing::debug!("checking a request of {} bytes", bytes.len());
        work(&shared, body::parse(&shared, bytes)?)
    });
    result.await
}

async fn unknown(State(cx): State<Context>, request: Request) -> Response {
    let error = ApiError::new(ErrorKind::NotFound, no_route(&request));
    guard::refuse(&cx, request, &error)
}

fn no_route(request: &Request) -> String {
    format!("there is no route {} {}", request.method(), request.uri().path())
}

/// The router adds the `Allow` header, which lists the methods that the route has.
async fn wrong_method(State(cx): State<Context>, request: Request) -> Response {
    let message = format!("{} does not take {}", request.uri().path(), request.method());
    guard::refuse(&cx, request, &ApiError::new(ErrorKind::MethodNotAllowed, message))
}

async fn health(State(Context { app, .. }): State<Context>) -> Response {
    respond::json(json!({
        "status": "ok",
        "model": app.shared.model_id,
        "engine": waste_model::build_line(app.shared.model.backend()),
        "uptime_s": app.started.elapsed().as_secs(),
    }))
}

async fn metrics(State(Context { app, .. }): State<Context>) -> Response {
    let text = app.shared.metrics.text(&app.shared.model);
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response()
}
