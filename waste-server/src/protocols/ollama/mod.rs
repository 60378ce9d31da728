//! Ollama's protocol: chats, single prompts, and descriptions of the model.

mod chat;
mod context;
mod error;
mod generate;
mod messages;
mod models;
mod options;
mod response;
mod stream;

use axum::http::Method;
use serde_json::json;

use super::keys::bearer_token;
use super::protocol::{Conventions, Protocol, Route};

/// The release of Ollama whose API this follows. Clients turn features off if it is too low.
const VERSION: &str = "0.14.0";

pub(super) fn protocol() -> Protocol {
    let mut routes = vec![
        Route::generate_or_answer("/api/chat", chat::read),
        Route::generate_or_answer("/api/generate", generate::read),
        Route::query(Method::GET, "/api/version", |_, _| Ok(json!({"version": VERSION}))),
        // Front ends ask for this to find out whether a server is up, and some compare the text.
        Route::text("/", "Ollama is running"),
    ];
    routes.extend(models::routes());
    routes.extend(missing_routes());
    Protocol {
        routes,
        conventions: Conventions {
            api_key: bearer_token,
            api_key_example: "Authorization: Bearer KEY",
            error_body: error::body,
        },
    }
}

/// Ollama's other routes, each with the reason why this server lacks it.
fn missing_routes() -> impl Iterator<Item = Route> {
    const NO_EMBEDDINGS: &str = "this server computes no embeddings";
    const ONE_MODEL: &str =
        "this server has only the model that `waste serve` was started with, which /api/tags lists";
    const OTHERS: &str = "of Ollama's routes, this server has /api/chat, /api/generate, \
                          /api/tags, /api/show, /api/ps and /api/version";
    let all = [
        (Method::POST, "/api/embed", NO_EMBEDDINGS),
        (Method::POST, "/api/embeddings", NO_EMBEDDINGS),
        (Method::POST, "/api/pull", ONE_MODEL),
        (Method::POST, "/api/push", ONE_MODEL),
        (Method::POST, "/api/create", ONE_MODEL),
        (Method::POST, "/api/copy", ONE_MODEL),
        (Method::DELETE, "/api/delete", ONE_MODEL),
        (Method::GET, "/api/{*rest}", OTHERS),
        (Method::POST, "/api/{*rest}", OTHERS),
    ];
    all.into_iter().map(|(method, path, reason)| Route::missing(method, path, reason))
}
