//! Errors in Anthropic's shape.

use serde_json::{Value, json};

use super::threads;
use crate::api::{ApiError, ErrorKind, FieldNames, Overflow};

pub(super) fn body(error: &ApiError) -> Value {
    let kind = match error.kind {
        ErrorKind::Unauthorized => "authentication_error",
        ErrorKind::OriginNotAllowed => "permission_error",
        ErrorKind::NotFound => "not_found_error",
        ErrorKind::BodyTooLarge => "request_too_large",
        ErrorKind::QueueFull => "rate_limit_error",
        ErrorKind::Unavailable => "overloaded_error",
        ErrorKind::Engine => "api_error",
        _ => "invalid_request_error",
    };
    let message = error.overflow.map_or_else(|| message(error), too_long);
    let mut body = json!({"type": "error", "error": {"type": kind, "message": message}});
    if let Some(details) = threads::error_details(error) {
        body["error"]["details"] = details;
    }
    body
}

/// The fields that are always renamed are restated here, which also covers the errors of a grammar.
/// Those arise after a request has been prepared.
fn message(error: &ApiError) -> String {
    let mut names = FieldNames::default();
    names.add("stop", "stop_sequences");
    names.add("tool_choice.function", "tool_choice");
    names.add("response_format", "output_config.format");
    names.add("response_format.json_schema", "output_config.format");
    match error.kind {
        // Such a field is in the body under the name that the error has.
        ErrorKind::UnsupportedParameter => error.message.clone(),
        _ => names.restate(error.clone()).message,
    }
}

/// Clients recognise an overflow by the first sentence, which is Anthropic's, and compact their history.
fn too_long(Overflow { tokens, is_exact, context, remedy }: Overflow) -> String {
    let most = context.saturating_sub(1);
    let remark = if is_exact { "" } else { " The rest of it was not counted." };
    format!("prompt is too long: {tokens} tokens > {most} maximum.{remark} {remedy}")
}
