//! Errors in OpenAI's shape.

use serde_json::{Value, json};

use crate::api::{ApiError, ErrorKind};

pub(in crate::protocols) fn body(ApiError { kind, message, param, .. }: &ApiError) -> Value {
    const INVALID: &str = "invalid_request_error";
    let (kind, code) = match kind {
        ErrorKind::InvalidRequest
        | ErrorKind::MethodNotAllowed
        | ErrorKind::BodyTimeout
        | ErrorKind::LengthRequired
        | ErrorKind::BodyTooLarge => (INVALID, None),
        ErrorKind::ContextLengthExceeded => (INVALID, Some("context_length_exceeded")),
        ErrorKind::UnsupportedChatFormat => (INVALID, Some("unsupported_chat_format")),
        ErrorKind::UnsupportedParameter => (INVALID, Some("unsupported_parameter")),
        ErrorKind::VisionDisabled => (INVALID, Some("vision_disabled")),
        ErrorKind::Unauthorized => ("authentication_error", None),
        ErrorKind::OriginNotAllowed => ("permission_error", Some("origin_not_allowed")),
        ErrorKind::NotFound => ("not_found_error", None),
        ErrorKind::QueueFull => ("rate_limit_error", Some("queue_full")),
        ErrorKind::Unavailable => ("unavailable_error", None),
        ErrorKind::Engine => ("engine_error", None),
    };
    json!({"error": {"message": message, "type": kind, "param": param, "code": code}})
}
