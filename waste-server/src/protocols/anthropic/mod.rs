//! Anthropic's protocol: messages, and counting their tokens.

mod call_ids;
mod content;
mod error;
mod messages;
mod request;
mod response;
mod stream;
mod threads;
mod tools;

use axum::http::Method;
use serde_json::Value;

use super::keys::bearer_token;
use super::protocol::{Conventions, Protocol, Route};

pub(super) fn protocol() -> Protocol {
    Protocol {
        routes: vec![
            Route::generate("/v1/messages", request::create),
            Route::query(Method::POST, "/v1/messages/count_tokens", request::count_tokens),
        ],
        conventions: Conventions {
            // Every route of the server takes `x-api-key` as well.
            api_key: bearer_token,
            api_key_example: "x-api-key: KEY",
            error_body: error::body,
        },
    }
}

/// Moves a member out of an object. The result is null if there is no such member, or no object.
fn take(object: &mut Value, key: &str) -> Value {
    object.get_mut(key).map(Value::take).unwrap_or_default()
}
