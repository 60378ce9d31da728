//! Requests, events and errors in a form that belongs to no wire protocol.

mod error;
mod event;

pub(crate) use self::error::{ApiError, Result, invalid};
pub(crate) use self::event::{FinishReason, Logprob, ReplyEvent, TokenLogprobs};
