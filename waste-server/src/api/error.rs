//! Errors as OpenAI's protocol reports them.

use std::fmt::Display;

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use waste_model::tokenizer;

use crate::http::json_response;

#[derive(Clone, Debug)]
pub(crate) struct ApiError {
    status: StatusCode,
    message: String,
    param: Option<String>,
    code: Option<&'static str>,
}

pub(crate) type Result<T, E = ApiError> = std::result::Result<T, E>;

/// A 400 that names a field.
pub(crate) fn invalid(param: impl Into<String>, reason: impl Display) -> ApiError {
    let param = param.into();
    let failure = ApiError::new(StatusCode::BAD_REQUEST, format_args!("{param}: {reason}"));
    ApiError { param: Some(param), ..failure }
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: message.to_string(), param: None, code: None }
    }

    pub fn engine(cause: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, cause)
    }

    pub fn stopping() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "the server is shutting down")
    }

    pub fn code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    /// A refusal by the tokenizer, of `param` unless it names a field itself.
    pub fn of_text(param: &str, error: tokenizer::Error) -> Self {
        use tokenizer::Error::{NoChatFormat, Request, Unsupported};
        const UNSUPPORTED: &str = "unsupported_chat_format";
        match error {
            Request { field, reason, is_unsupported, .. } => {
                Self { code: is_unsupported.then_some(UNSUPPORTED), ..invalid(field, reason) }
            }
            NoChatFormat | Unsupported { .. } => {
                invalid(param, format_args!("{error}; /v1/completions needs none"))
                    .code(UNSUPPORTED)
            }
            other => invalid(param, other),
        }
    }

    pub fn to_json(&self) -> Value {
        let kind = match self.status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            429 => "rate_limit_error",
            503 => "unavailable_error",
            500.. => "engine_error",
            _ => "invalid_request_error",
        };
        let Self { message, param, code, .. } = self;
        json!({"error": {"message": message, "type": kind, "param": param, "code": code}})
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, json_response(self.to_json())).into_response();
        let (name, value) = match self.status.as_u16() {
            401 => (header::WWW_AUTHENTICATE, "Bearer"),
            429 | 503 => (header::RETRY_AFTER, "5"),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}
