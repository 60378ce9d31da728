//! Threads, in which a client sends only its new messages and the server is to hold the earlier ones.
//!
//! This server holds none. A client that is told that its thread is lost sends the whole history as a
//! new thread, and the prefix cache then spares all but the new tokens.

use serde_json::{Value, json};

use crate::api::{ApiError, ErrorKind, Result, invalid};
use crate::protocols::fields::Fields;

const PREVIOUS: &str = "thread.previous_message_id";

/// Accepts a request that has the whole history, with or without a new thread.
pub(super) fn require_whole_history(fields: Fields) -> Result<()> {
    match fields.get("thread.type", "create or continue", Value::as_str)? {
        Some("create") => Ok(()),
        None if fields.0["thread"].is_null() => Ok(()),
        Some("continue") => {
            let reason = "this server keeps no threads; send the whole history";
            Err(invalid(PREVIOUS, reason).with_kind(ErrorKind::NotFound))
        }
        _ => Err(invalid("thread.type", "must be create or continue")),
    }
}

/// The `details` by which clients recognise a lost thread, if that is what `error` is about.
pub(super) fn error_details(error: &ApiError) -> Option<Value> {
    (error.param.as_deref() == Some(PREVIOUS)).then(|| json!({"error_code": "thread_not_found"}))
}
