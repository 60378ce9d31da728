//! Errors in Ollama's shape, with each field named as Ollama's requests spell it.

use serde_json::{Value, json};

use crate::api::ApiError;

/// The fields that are renamed here are those of both routes. A request's `field_names` has the rest.
pub(super) fn body(error: &ApiError) -> Value {
    let renamed = error.param.as_deref().and_then(|param| {
        let name = match param.split('.').next()? {
            "response_format" => "format",
            "grammar" => "options.grammar",
            "stop" => "options.stop",
            "max_tokens" => "options.num_predict",
            _ => return None,
        };
        Some(name.to_owned() + error.message.strip_prefix(param)?)
    });
    json!({"error": renamed.as_ref().unwrap_or(&error.message)})
}

/// The same error for a field that was read inside the object `outer`.
pub(super) fn inside(outer: &str, error: ApiError) -> ApiError {
    let Some(param) = error.param else { return error };
    let (message, param) = (format!("{outer}.{}", error.message), format!("{outer}.{param}"));
    ApiError { message, param: Some(param), ..error }
}
