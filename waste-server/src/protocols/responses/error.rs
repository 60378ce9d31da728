//! Errors in the shapes of the Responses protocol.

use serde_json::Value;

use super::history::PREVIOUS;
use crate::api::{ApiError, ErrorKind, FieldNames};
use crate::protocols::openai;

/// The body of a refusal, which has the same shape as for a chat completion.
pub(super) fn body(error: &ApiError) -> Value {
    // Errors about these fields can come after the request has been prepared.
    let mut names = FieldNames::default();
    names.add("response_format", "text.format");
    names.add("response_format.json_schema", "text.format");
    names.add("max_tokens", "max_output_tokens");
    let mut body = openai::error_body(&names.restate(error.clone()));
    if error.param.as_deref() == Some(PREVIOUS) && error.kind == ErrorKind::InvalidRequest {
        body["error"]["code"] = "previous_response_not_found".into();
    }
    body
}

/// The `error` of a response that has failed. Its code is one of the few that clients know there.
pub(super) fn in_stream(error: &ApiError) -> Value {
    let mut json = body(error)["error"].take();
    let is_ours = matches!(error.kind, ErrorKind::Engine | ErrorKind::Unavailable);
    json["code"] = if is_ours { "server_error" } else { "invalid_prompt" }.into();
    json
}
