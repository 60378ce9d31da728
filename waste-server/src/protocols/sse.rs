//! The framing of server-sent events.

use std::fmt::Display;
use std::iter::once;

use super::protocol::JsonParts;

/// The `Content-Type` of a stream of events.
pub(crate) const CONTENT_TYPE: &str = "text/event-stream";

/// A comment, which clients ignore.
pub(crate) const KEEP_ALIVE: &str = ": keep-alive\n\n";

/// An event without a name. `data` must be one line, as compact JSON is.
pub(crate) fn event(data: impl Display) -> String {
    format!("data: {data}\n\n")
}

/// An event with a name. `data` must be one line, as compact JSON is.
pub(super) fn named_event(name: &str, data: impl Display) -> String {
    format!("event: {name}\ndata: {data}\n\n")
}

/// An event with a name, whose data may be too large to be in memory all at once.
pub(super) fn named_event_in_parts(name: &str, data: JsonParts) -> JsonParts {
    Box::new(once(format!("event: {name}\ndata: ")).chain(data).chain(["\n\n".into()]))
}
