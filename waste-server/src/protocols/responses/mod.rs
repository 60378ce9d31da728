//! OpenAI's Responses protocol, in which a conversation is a list of items.
//!
//! `history` gathers the items of a request, from its body and from the `store`. `messages` and
//! `tools` turn them into the library's conversation. The reply becomes the items of `output`, which
//! `response` writes whole and `stream` event by event.

mod content;
mod error;
mod history;
mod json_parts;
mod messages;
mod output;
mod request;
mod response;
mod store;
mod stream;
mod tools;

use std::sync::Arc;

use axum::http::Method;
use serde_json::{Value, json};

use self::store::Store;
pub(crate) use self::store::may_name_stored;
use super::keys::bearer_token;
use super::protocol::{Conventions, Protocol, Route};
use crate::api::{ApiError, ErrorKind};

pub(super) fn protocol() -> Protocol {
    const ONE: &str = "/v1/responses/{id}";
    let [creating, counting, reading, deleting] = {
        let store = Arc::new(Store::default());
        [(); 4].map(|()| store.clone())
    };
    Protocol {
        routes: vec![
            Route::generate("/v1/responses", move |shared, json| {
                request::create(shared, &creating, json)
            }),
            Route::query(Method::POST, "/v1/responses/input_tokens", move |shared, json| {
                let tokens = request::count_tokens(shared, &counting, json)?;
                Ok(json!({"object": "response.input_tokens", "input_tokens": tokens}))
            }),
            Route::listing(Method::GET, ONE, move |_, path| {
                reading.get(id(&path)).map(|record| record.listing()).ok_or_else(not_found)
            }),
            Route::query(Method::DELETE, ONE, move |_, path| match deleting.delete(id(&path)) {
                true => Ok(json!({"id": id(&path), "object": "response", "deleted": true})),
                false => Err(not_found()),
            }),
        ],
        conventions: Conventions {
            api_key: bearer_token,
            api_key_example: "Authorization: Bearer KEY",
            error_body: error::body,
        },
    }
}

fn id(path: &Value) -> &str {
    path["id"].as_str().unwrap_or_default()
}

fn not_found() -> ApiError {
    ApiError::new(ErrorKind::NotFound, "no response with this id is stored")
}
