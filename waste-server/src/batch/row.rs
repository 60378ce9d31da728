//! Writing a row of the output, in the shape of OpenAI's Batch API.

use std::io::{self, Write};
use std::iter::once;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::digest::Digest;
use super::spool::Entry;
use super::stamp::Stamper;
use crate::api::ApiError;
use crate::http;
use crate::protocols::{Conventions, JsonParts};

/// How every row starts.
pub(super) const ROW_START: &str = r#"{"id":"batch_req_"#;

/// Why a line gets an error row.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Fault {
    pub code: String,
    pub message: String,
    pub param: Option<String>,
    /// The status and the body that the server would send, if the line has reached a route.
    pub response: Option<(u16, Box<Value>)>,
}

impl Fault {
    /// A fault of the line itself.
    pub fn new(code: &str, param: Option<&str>, message: impl Into<String>) -> Self {
        let param = param.map(str::to_owned);
        Self { code: code.into(), message: message.into(), param, response: None }
    }

    /// A line that is not JSON, or not within the limits on JSON. A parser counts it as line 1.
    pub fn of_json(message: &str) -> Self {
        Self::new("invalid_json_line", None, message.replace(" at line 1 column ", " at byte "))
    }

    /// A request that a route with these `conventions` has refused.
    pub fn of_request(error: &ApiError, conventions: Conventions) -> Self {
        let body = (conventions.error_body)(error);
        let member = |key| body["error"][key].as_str();
        let code = member("code").or(member("type")).unwrap_or("invalid_request_error");
        let param = member("param").or(error.param.as_deref());
        let fault = Self::new(code, param, member("message").unwrap_or(&error.message));
        Self { response: Some((http::status(error.kind).as_u16(), body.into())), ..fault }
    }
}

/// Writes the row for a line that has the response `body`, or else a fault.
pub(super) fn write(
    out: &mut impl Write,
    stamper: &Stamper,
    entry: &Entry,
    body: Result<JsonParts, Fault>,
) -> io::Result<()> {
    let Entry { line, custom_id, digest, .. } = entry;
    let stamp = serde_json::to_string(&stamper.stamp(entry, body.is_err()))?;
    let (response, error) = match body {
        Ok(parts) => (Some((200, parts)), Value::Null),
        Err(Fault { code, message, param, response }) => {
            let parts = |body: &Value| Box::new(once(body.to_string())) as JsonParts;
            let error = json!({"code": code, "message": message, "param": param, "line": line});
            (response.map(|(status, body)| (status, parts(&body))), error)
        }
    };
    let id = Digest::of(format!("{} {line} {digest}", stamper.model));
    write!(out, r#"{ROW_START}{id}","custom_id":{custom_id},"line":{line},"response":"#)?;
    match response {
        Some((status, mut parts)) => {
            write!(out, r#"{{"status_code":{status},"request_id":"req_{id}","body":"#)?;
            parts.try_for_each(|part| out.write_all(part.as_bytes()))?;
            out.write_all(b"}")?;
        }
        None => out.write_all(b"null")?,
    }
    writeln!(out, r#","error":{error},"waste":{stamp}}}"#)
}
