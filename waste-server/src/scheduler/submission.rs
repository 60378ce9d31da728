//! How a request reaches the scheduler, and how its events go back.

use std::rc::Rc;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::watch;

use crate::api::{ReplyEvent, ReplyProgress, Result};
use crate::prepare::{PreparedPrompt, PreparedRequest};

/// A request, with the channel for its events. The client has left once that channel is closed.
pub(super) struct Submission {
    pub request: PreparedRequest,
    /// Each event comes with the index of its reply.
    pub events: UnboundedSender<Result<(usize, ReplyEvent)>>,
    /// When the first token of any reply was chosen, for the response to report.
    pub first_token: Arc<OnceLock<Instant>>,
    /// Where the progress of its only reply goes, if its client watches that.
    pub progress: Option<watch::Sender<ReplyProgress>>,
}

/// The scheduler's handle on one of the replies that a request asks for.
#[derive(Clone)]
pub(super) struct ReplyHandle {
    pub submission: Rc<Submission>,
    /// Its place among the replies to all prompts of the request.
    pub index: usize,
}

impl ReplyHandle {
    pub fn request(&self) -> &PreparedRequest {
        &self.submission.request
    }

    /// The prompt that it answers.
    pub fn prompt(&self) -> &PreparedPrompt {
        &self.request().prompts[self.index / self.request().choices]
    }

    /// Its place among the replies to its own prompt.
    pub fn choice_index(&self) -> usize {
        self.index % self.request().choices
    }

    /// Whether the client has left.
    pub fn is_abandoned(&self) -> bool {
        self.submission.events.is_closed()
    }

    /// Sends an event to the client. If it has left, the scheduler notices before the next layer.
    pub fn send(&self, event: Result<ReplyEvent>) {
        let _ = self.submission.events.send(event.map(|event| (self.index, event)));
    }
}
