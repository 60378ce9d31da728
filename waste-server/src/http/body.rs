//! Reading a request's body, within the limits on its size and shape.

use std::path::Path;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{StatusCode, header};
use futures_util::StreamExt;
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout, timeout_at};
use waste_model::format::decode_text;

use super::App;
use crate::failure::{Failure, Result};
use crate::memory::SMALL_BODY;

const DEPTH: usize = 64;
/// A body may be silent for this long. In all it has a second more for each 256 KiB.
const PATIENCE: Duration = Duration::from_secs(10);

/// Reads on for a while without keeping anything. Closing a socket with unread bytes resets it,
/// and a client that is still sending would never see its refusal.
pub(super) fn discard(body: Body) {
    let chunks = body.into_data_stream().take_while(|chunk| std::future::ready(chunk.is_ok()));
    tokio::spawn(timeout(PATIENCE, chunks.count()));
}

/// The bytes, and the share of the budget for them.
pub(super) async fn read(app: &App, request: Request) -> Result<(Vec<u8>, OwnedSemaphorePermit)> {
    let declared = request.headers().get(header::CONTENT_LENGTH);
    let declared = declared.and_then(|value| value.to_str().ok()?.parse::<u64>().ok());
    let limit = app.shared.intake.body_bytes;
    let Some(len) = declared.filter(|&len| len <= limit as u64).map(|len| len as usize) else {
        discard(request.into_body());
        return Err(match declared {
            None => Failure::new(StatusCode::LENGTH_REQUIRED, "the body needs a Content-Length"),
            Some(len) => too_large(format!("the body has {len} bytes, and the limit is {limit}")),
        });
    };
    let share =
        app.reading.clone().acquire_many_owned(if len > SMALL_BODY { len as u32 } else { 0 });
    let Ok(Ok(share)) = timeout(2 * PATIENCE, share).await else {
        discard(request.into_body());
        return Err(Failure::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "other large bodies are being read",
        ));
    };
    let (mut bytes, mut chunks) = (Vec::with_capacity(len), request.into_body().into_data_stream());
    let end = Instant::now() + PATIENCE + Duration::from_secs(len as u64 >> 18);
    while bytes.len() < len {
        match timeout_at(end.min(Instant::now() + PATIENCE), chunks.next()).await {
            Ok(Some(Ok(chunk))) => bytes.extend_from_slice(&chunk),
            Ok(_) => return Err(malformed("is shorter than its Content-Length")),
            Err(_) => {
                return Err(Failure::new(StatusCode::REQUEST_TIMEOUT, "the body came too slowly"));
            }
        }
    }
    Ok((bytes, share))
}

fn too_large(message: String) -> Failure {
    Failure::new(StatusCode::PAYLOAD_TOO_LARGE, message)
}

fn malformed(reason: impl std::fmt::Display) -> Failure {
    Failure::new(StatusCode::BAD_REQUEST, format_args!("the body {reason}"))
}

/// A JSON object in UTF-8 or UTF-16, of at most `most_values`.
pub(super) fn parse(bytes: Vec<u8>, most_values: usize) -> Result<Value> {
    let text = decode_text(&bytes, Path::new("")).map_err(|_| malformed("is not valid UTF-16"))?;
    let (depth, values) = measure(&text);
    if depth > DEPTH {
        return Err(malformed(format_args!("is nested deeper than the limit of {DEPTH}")));
    } else if values > most_values {
        return Err(too_large(format!("the body has over {most_values} JSON values")));
    }
    match serde_json::from_slice(&text) {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err(malformed("must be a JSON object")),
        Err(cause) => Err(malformed(format_args!("is not valid JSON: {cause}"))),
    }
}

/// The deepest nesting and about the number of values, before any memory is spent on them.
fn measure(json: &[u8]) -> (usize, usize) {
    let (mut depth, mut deepest, mut values) = (0_usize, 0, 1);
    let (mut bytes, mut in_string) = (json.iter(), false);
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => drop(bytes.next()),
            _ if in_string => {}
            b'[' | b'{' => {
                (depth, deepest, values) = (depth + 1, deepest.max(depth + 1), values + 1)
            }
            b']' | b'}' => depth = depth.saturating_sub(1),
            b',' => values += 1,
            _ => {}
        }
    }
    (deepest, values)
}

#[cfg(test)]
mod tests {
    #[test]
    fn brackets_and_commas_in_strings_do_not_count() {
        assert_eq!(super::measure(br#"{"a": [1, 2, {"b": "[[,\"[,\\"}], "c": 3}"#), (3, 7));
    }
}
