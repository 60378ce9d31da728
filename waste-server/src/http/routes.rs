//! The routes.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Router, middleware};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::{App, body, guard, json_response};
use crate::api::{ApiError, Result, invalid};
use crate::prepare::{self, Checked, Grammar, GrammarSource};
use crate::respond::Replies;
use crate::scheduler::Submission;
use crate::shared::Shared;

type Context = State<Arc<App>>;

pub(super) fn router(app: Arc<App>) -> Router {
    let routes = [
        ("/health", get(health)),
        ("/metrics", get(metrics)),
        ("/v1/models", get(models)),
        ("/v1/chat/completions", post(|app, request| generate(app, request, prepare::chat))),
        ("/v1/completions", post(|app, request| generate(app, request, prepare::completion))),
    ];
    let mut router = Router::new().route("/v1/models/{*id}", get(model));
    for (path, handler) in routes {
        router = router.route(path, handler.clone()).route(&format!("{path}/"), handler);
    }
    let guard = middleware::from_fn_with_state(app.clone(), guard::guard);
    router.method_not_allowed_fallback(unknown).fallback(unknown).layer(guard).with_state(app)
}

async fn unknown(request: Request) -> Response {
    let message = format!("there is no route {} {}", request.method(), request.uri().path());
    guard::refuse(request, ApiError::new(StatusCode::NOT_FOUND, message))
}

async fn health(State(app): Context) -> Response {
    json_response(json!({
        "status": "ok",
        "model": app.shared.model_id,
        "engine": waste_model::build_line(app.shared.model.backend()),
        "uptime_s": app.started.elapsed().as_secs(),
    }))
}

async fn metrics(State(app): Context) -> Response {
    let text = app.shared.metrics.text(&app.shared.model);
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response()
}

async fn models(State(app): Context) -> Response {
    json_response(json!({"object": "list", "data": [describe(&app)]}))
}

async fn model(State(app): Context, id: Result<Path<String>, PathRejection>) -> Result<Response> {
    let known = &app.shared.model_id;
    match id {
        Ok(id) if id.trim_end_matches('/') == known => Ok(json_response(describe(&app))),
        _ => Err(ApiError::new(StatusCode::NOT_FOUND, format_args!("the only model is {known}"))),
    }
}

fn describe(app: &App) -> Value {
    let manifest = app.shared.model.manifest();
    let model = manifest.model();
    json!({
        "id": app.shared.model_id, "object": "model", "created": app.created, "owned_by": "waste",
        "waste": {
            "n_layers": model.layers.len(),
            "n_experts": model.moe().experts,
            "top_k": model.moe().top_k,
            "hidden": model.hidden,
            "ctx_max": app.shared.model.plan().ctx,
            "params_total": manifest.params_total(),
            "params_active": manifest.params_active(),
            "arch": model.arch,
            "quant_summary": manifest.quantization(),
        },
    })
}

async fn generate(
    State(app): Context,
    request: Request,
    check: fn(&Shared, Value) -> Result<Checked>,
) -> Result<Response> {
    let (bytes, share) = body::read(&app, request).await?;
    let (shared, intake) = (app.shared.clone(), app.shared.intake);
    let light_share = body::light_share(&app, &bytes);
    let pool = if light_share.is_some() { &app.checkers.light } else { &app.checkers.heavy };
    let checked = pool.run(move || {
        let _shares = (share, light_share);
        tracing::debug!("checking a request of {} bytes", bytes.len());
        check(&shared, body::parse(bytes, intake.values)?)
    });
    let Checked { mut order, style, grammar } = checked.await?;

    if order.reply_bytes() > intake.reply_bytes {
        let reason = "with this many replies and scores, the RAM budget needs a lower limit";
        return Err(invalid("max_tokens", reason));
    }
    let take = |permits: &Arc<Semaphore>, count: usize| {
        let full =
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, "the queue is full").code("queue_full");
        permits.clone().try_acquire_many_owned(count as u32).map_err(|_| full)
    };
    let weight = |bytes: usize| bytes.div_ceil(intake.place_bytes).min(intake.places);
    let own = weight(order.bytes() + style.echo.len());
    let shares = [take(&app.places, own)?, take(&app.replying, order.reply_bytes() >> 10)?];
    if let Some(GrammarSource { param, text }) = grammar {
        // The grammar's text takes room in the queue until it has been compiled.
        let places = take(&app.places, weight(order.bytes() + text.len()).saturating_sub(own))?;
        let (shared, replies) = (app.shared.clone(), order.choices);
        let compiled = app.checkers.grammars.run(move || {
            let _places = places;
            tracing::debug!("compiling a grammar of {} bytes", text.len());
            Grammar::compile(&shared, param, &text, replies)
        });
        order.grammar = Some(compiled.await?);
    }
    let (replies, steps) = Replies::new(app.shared.clone(), &order, style, shares);
    app.orders
        .send(Some(Submission { request: order, events: steps }))
        .map_err(|_| ApiError::stopping())?;
    app.shared.has_news.store(true, SeqCst);
    replies.respond().await
}
