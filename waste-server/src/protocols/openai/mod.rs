//! OpenAI's protocol: chat completions, completions and the list of models. It also has the
//! routes for tokens, which other servers have added to it.

mod calls;
mod error;
mod logprobs;
mod models;
mod request;
mod response;
mod stream;
mod tokens;

use std::sync::Arc;

use axum::http::Method;
use serde_json::Value;

pub(super) use self::error::body as error_body;
pub(super) use self::logprobs::scored_tokens;
use super::keys::bearer_token;
use super::protocol::{Conventions, Protocol, Route};
use super::stamps::unix_time;
use crate::api::{Request, Result};
use crate::shared::Shared;

pub(super) fn protocol() -> Protocol {
    // Clients are told that the model was created when the server started.
    let created = unix_time();
    Protocol {
        routes: vec![
            Route::generate("/v1/chat/completions", request::chat),
            Route::generate("/v1/completions", request::completion),
            Route::query(Method::GET, "/v1/models", move |shared, _| {
                Ok(models::list(shared, created))
            }),
            Route::query(Method::GET, "/v1/models/{*id}", move |shared, path| {
                models::find(shared, path["id"].as_str(), created)
            }),
            Route::listing(Method::POST, "/tokenize", tokens::tokenize),
            Route::listing(Method::POST, "/detokenize", tokens::detokenize),
            Route::query(Method::GET, "/tokenizer_info", |shared, _| Ok(tokens::info(shared))),
        ],
        conventions: Conventions {
            api_key: bearer_token,
            api_key_example: "Authorization: Bearer KEY",
            error_body: error::body,
        },
    }
}

/// Reads the body of a chat completion, for a protocol that has translated its own into one.
pub(crate) fn chat_request(shared: &Arc<Shared>, json: Value) -> Result<Request> {
    Ok(request::chat(shared, json)?.request)
}
