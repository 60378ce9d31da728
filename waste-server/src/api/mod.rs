//! Requests, events and errors in a form that belongs to no wire protocol.
//!
//! Each module in `protocols` translates between these types and its own JSON. The rest of the
//! server sees only these.

mod error;
mod event;
mod field_names;
mod progress;
mod request;
mod response;

pub(crate) use self::error::{ApiError, ErrorKind, Overflow, Remedy, Result, invalid, unsupported};
pub(crate) use self::event::{FinishReason, ReplyEvent};
pub(crate) use self::field_names::FieldNames;
pub(crate) use self::progress::{ReplyProgress, ReplyStage};
pub(crate) use self::request::{Chat, Completion, Input, Prompt, Request, Thinking};
pub(crate) use self::response::{Reply, ResponseState, Usage};
