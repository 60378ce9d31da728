//! Reading a request's body, within the limits on its size and shape.

use std::path::Path;
use std::time::Duration;

use axum::body::{Body, BodyDataStream};
use axum::extract::Request;
use axum::http::{HeaderMap, header};
use futures_util::StreamExt;
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout, timeout_at};
use waste_model::format::decode_text;

use super::app::App;
use super::repair;
use crate::api::{ApiError, ErrorKind, Result};
use crate::memory::{Purpose, SMALL_BODY_BYTES, light_work_bytes};
use crate::prepare::too_long;
use crate::protocols::may_name_stored;
use crate::shared::Shared;

/// The deepest nesting of a body's JSON.
const MAX_DEPTH: usize = 64;
/// The most memory that preparing a body may need and still count as light work.
const MAX_LIGHT_WORK_BYTES: usize = 768 << 10;
/// A body may be silent for this long. The whole of it may take this long, and a second more for each
/// 256 KiB.
const READ_TIMEOUT: Duration = Duration::from_secs(10);

/// Reads on for a while without keeping anything. Closing a socket with unread bytes resets it,
/// and a client that is still sending would never see its refusal.
pub(super) fn discard(body: Body) {
    let chunks = body.into_data_stream().take_while(|chunk| std::future::ready(chunk.is_ok()));
    tokio::spawn(timeout(READ_TIMEOUT, chunks.count()));
}

/// Reads a whole body. The permit is its share of the budget, and must be kept while the bytes are.
pub(super) async fn read(app: &App, request: Request) -> Result<(Vec<u8>, OwnedSemaphorePermit)> {
    let declared = declared_length(request.headers(), app.shared.limits.body_bytes());
    let mut chunks = request.into_body().into_data_stream();
    let body = match declared {
        Ok(declared) => receive(app, declared, &mut chunks).await,
        Err(error) => Err(error),
    };
    if body.is_err() {
        discard(Body::from_stream(chunks));
    }
    body
}

/// The length that the headers give, or `None` for a body that comes in chunks.
fn declared_length(headers: &HeaderMap, limit: usize) -> Result<Option<usize>> {
    // hyper has refused any encoding that does not end in `chunked`, and it takes the chunks apart.
    if headers.contains_key(header::TRANSFER_ENCODING) {
        return Ok(None);
    }
    let declared = headers.get(header::CONTENT_LENGTH);
    match declared.and_then(|value| value.to_str().ok()?.parse::<u64>().ok()) {
        Some(len) if len <= limit as u64 => Ok(Some(len as usize)),
        Some(len) => Err(too_large(format!("the body has {len} bytes, and the limit is {limit}"))),
        None => Err(ApiError::new(
            ErrorKind::LengthRequired,
            "the body needs a Content-Length, or Transfer-Encoding: chunked",
        )),
    }
}

async fn receive(
    app: &App,
    declared: Option<usize>,
    chunks: &mut BodyDataStream,
) -> Result<(Vec<u8>, OwnedSemaphorePermit)> {
    let limit = app.shared.limits.body_bytes();
    let mut room = declared.unwrap_or(SMALL_BODY_BYTES);
    let mut permit = reserve(app, room).await?;
    let (mut bytes, mut started) = (Vec::with_capacity(room), Instant::now());
    loop {
        let allowance = Duration::from_secs(declared.unwrap_or(bytes.len()) as u64 >> 18);
        let deadline = Instant::now().min(started + allowance) + READ_TIMEOUT;
        let too_slow = |_| ApiError::new(ErrorKind::BodyTimeout, "the body came too slowly");
        let chunk = match timeout_at(deadline, chunks.next()).await.map_err(too_slow)? {
            None => break,
            Some(Ok(chunk)) => chunk,
            Some(Err(_)) if declared.is_some() => {
                return Err(malformed("is shorter than its Content-Length"));
            }
            Some(Err(_)) => return Err(malformed("has a chunk that is malformed or cut short")),
        };
        if bytes.len() + chunk.len() > limit {
            return Err(too_large(format!("the body has more bytes than the limit of {limit}")));
        } else if bytes.len() + chunk.len() > room {
            // It reserves the whole limit at once, since bodies that grew bit by bit could deadlock.
            (room, permit, started) = (limit, reserve(app, limit).await?, Instant::now());
            bytes.reserve_exact(room - bytes.len());
        }
        bytes.extend_from_slice(&chunk);
    }
    bytes.shrink_to_fit();
    drop(permit.split(permit.num_permits().saturating_sub(bytes.len())));
    Ok((bytes, permit))
}

/// Waits for the share of the budget that a body of `len` bytes needs.
async fn reserve(app: &App, len: usize) -> Result<OwnedSemaphorePermit> {
    let permits = if len > SMALL_BODY_BYTES { len as u32 } else { 0 };
    let permit =
        timeout(2 * READ_TIMEOUT, app.body_memory.clone().acquire_many_owned(permits)).await;
    let busy = || ApiError::new(ErrorKind::Unavailable, "other large bodies are being read");
    let permit = permit.ok().and_then(Result::ok).ok_or_else(busy)?;
    if permits > 0 {
        app.cover(Purpose::Reading, app.body_bytes()).await?;
    }
    Ok(permit)
}

/// Reserves the memory for preparing a body, if that is sure to be light work and the memory is free.
pub(super) fn reserve_light_work(app: &App, bytes: &[u8]) -> Option<OwnedSemaphorePermit> {
    // JSON has zero bytes only in UTF-16, which cannot be measured until it is decoded.
    if light_work_bytes(bytes.len(), 0) > MAX_LIGHT_WORK_BYTES || bytes.contains(&0) {
        return None;
    }
    let needed = light_work_bytes(bytes.len(), count_values(bytes));
    // A small file can be a large image.
    let may_have_image =
        app.shared.model.takes_images() && bytes.windows(6).any(|word| word == b"\"image");
    let is_light = needed <= MAX_LIGHT_WORK_BYTES && !may_have_image && !may_name_stored(bytes);
    let is_covered = !app.shared.request_memory.lacks(Purpose::Reading, app.body_bytes() + needed);
    (is_light && is_covered)
        .then(|| app.body_memory.clone().try_acquire_many_owned(needed as u32).ok())?
}

fn too_large(message: String) -> ApiError {
    ApiError::new(ErrorKind::BodyTooLarge, message)
}

fn malformed(reason: impl std::fmt::Display) -> ApiError {
    ApiError::new(ErrorKind::InvalidRequest, format_args!("the body {reason}"))
}

/// Parses a JSON object within the limits, in UTF-8 or in UTF-16 with a byte order mark.
pub(crate) fn parse(shared: &Shared, bytes: Vec<u8>) -> Result<Value> {
    let max_values = shared.limits.json_values();
    shared.request_memory.cover_body(bytes.len(), 0);
    let text = decode_text(&bytes, Path::new("the body"))
        .map_err(|error| ApiError::new(ErrorKind::InvalidRequest, error))?
        .into_owned();
    drop(bytes);
    let text = repair::characters(text);
    let JsonSize { depth, values, prompt_ids } = measure(&text);
    if depth > MAX_DEPTH {
        return Err(malformed(format_args!("is nested deeper than the limit of {MAX_DEPTH}")));
    } else if prompt_ids > shared.limits.context && values > max_values {
        return Err(too_long(shared, "prompt", prompt_ids, true));
    } else if values > max_values {
        return Err(too_large(format!("the body has over {max_values} JSON values")));
    }
    shared.request_memory.cover_body(text.len(), values);
    match serde_json::from_slice(&text) {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err(malformed("must be a JSON object")),
        Err(cause) => Err(malformed(format_args!("is not valid JSON: {cause}"))),
    }
}

/// An estimate of the number of values in JSON text.
pub(crate) fn count_values(json: &[u8]) -> usize {
    measure(json).values
}

#[derive(Debug, PartialEq)]
struct JsonSize {
    /// The deepest nesting.
    depth: usize,
    /// An estimate of the number of values.
    values: usize,
    /// The length of the longest list of numbers in the field `prompt`.
    prompt_ids: usize,
}

/// Measures JSON text without parsing it, and so before any memory is spent on its values.
fn measure(json: &[u8]) -> JsonSize {
    let (mut depth, mut deepest, mut values) = (0_usize, 0, 1);
    let (mut bytes, mut in_string) = (json.iter(), false);
    let (mut in_prompt, mut numbers, mut prompt_ids) = (false, 0, 0);
    while let Some(byte) = bytes.next() {
        match byte {
            _ if in_string => {}
            b'"' if depth == 1 => in_prompt = bytes.as_slice().starts_with(b"prompt\""),
            b'[' => numbers = 1,
            b',' if numbers > 0 => numbers += 1,
            b']' if in_prompt => prompt_ids = prompt_ids.max(std::mem::take(&mut numbers)),
            b'"' | b'{' | b']' => numbers = 0,
            _ => {}
        }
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
    JsonSize { depth: deepest, values, prompt_ids }
}

#[cfg(test)]
mod tests {
    #[test]
    fn brackets_and_commas_in_strings_do_not_count() {
        assert_eq!(
            super::measure(br#"{"a": [1, 2, {"b": "[[,\"[,\\"}], "c": 3}"#),
            super::JsonSize { depth: 3, values: 7, prompt_ids: 0 }
        );
    }
}
