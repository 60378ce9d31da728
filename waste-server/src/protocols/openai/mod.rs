//! OpenAI's protocol: chat completions, completions and the list of models.

mod error;
mod logprobs;
mod models;
mod request;
mod response;
mod stream;

use axum::http::Method;

use super::keys::bearer_token;
use super::protocol::{Conventions, Protocol, Route};
use super::stamps::unix_time;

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
        ],
        conventions: Conventions {
            api_key: bearer_token,
            api_key_example: "Authorization: Bearer KEY",
            error_body: error::body,
        },
    }
}
