//! Replies that outlive their connections, so that the page may be reloaded or closed meanwhile.
//!
//! A [`Recorder`] takes the place of the client: it holds the request's events, and adds them to a
//! transcript. Any number of [`Follower`]s read that, each from its start. [`KeptReplies`] finds the
//! transcripts by id and bounds the finished ones, which `folder` also keeps on disk.

mod folder;
mod follower;
mod id;
mod recorder;
mod store;
mod transcript;

use std::sync::Arc;

use serde_json::Value;

pub(crate) use self::follower::{Follower, Update};
pub(crate) use self::id::ReplyId;
pub(crate) use self::recorder::Recorder;
pub(crate) use self::store::KeptReplies;
pub(super) use self::store::MAX_KEPT_REPLIES;
use crate::api::{Request, Result, unsupported};
use crate::protocols::chat_request;
use crate::shared::Shared;

/// Reads the body of a chat completion, and refuses what a transcript cannot hold.
pub(crate) fn read_request(shared: &Arc<Shared>, json: Value) -> Result<Request> {
    let is_listed = |name: &&str| json[*name].as_array().is_some_and(|list| !list.is_empty());
    let tools = ["tools", "functions"].into_iter().find(is_listed);
    let request = chat_request(shared, json)?;
    let refused = tools.or((request.choices > 1).then_some("n"));
    match refused.or(request.logprobs.map(|_| "logprobs")) {
        Some(name) => Err(unsupported(name, "is not for the page; use /v1/chat/completions")),
        None => Ok(request),
    }
}
