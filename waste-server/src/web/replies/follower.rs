//! Reading a reply from its start, and then as it grows.

use serde_json::{Value, json};
use tokio::sync::watch;

use super::transcript::Transcript;
use crate::api::ReplyStage;

/// What a follower has to pass on next.
pub(crate) enum Update {
    /// The JSON of an event, after which more will come.
    Event(String),
    /// The JSON of the last event.
    Ending(String),
    /// The reply was forgotten before all of it had been read.
    Forgotten,
}

/// One reader's place in a reply. A slow reader gets more text in each event, and misses stages.
pub(crate) struct Follower {
    transcript: watch::Receiver<Transcript>,
    /// How much of the text it has passed on.
    offset: usize,
    /// The last stage that it has seen.
    stage: Option<ReplyStage>,
}

impl Follower {
    pub(super) fn new(transcript: watch::Receiver<Transcript>) -> Self {
        Self { transcript, offset: 0, stage: None }
    }

    /// Waits for the next update. None is lost if this future is dropped, as by a timeout.
    pub async fn next(&mut self) -> Update {
        loop {
            if let Some(update) = self.pending() {
                return update;
            } else if self.transcript.changed().await.is_err() {
                return Update::Forgotten;
            }
        }
    }

    /// Waits until the reply has ended.
    pub async fn ended(mut self) {
        drop(self.transcript.wait_for(|transcript| transcript.ending.is_some()).await);
    }

    fn pending(&mut self) -> Option<Update> {
        let transcript = self.transcript.borrow_and_update();
        if transcript.goes_beyond(self.offset) {
            let event = transcript.next_event(&mut self.offset);
            Some(event.map_or(Update::Forgotten, |event| Update::Event(event.to_string())))
        } else if let Some(ending) = &transcript.ending {
            Some(Update::Ending(ending.clone()))
        } else if self.stage.replace(transcript.stage) != Some(transcript.stage) {
            stage_event(transcript.stage).map(|event| Update::Event(event.to_string()))
        } else {
            None
        }
    }
}

/// The event for a stage. That of generating needs none, since its text shows it.
fn stage_event(stage: ReplyStage) -> Option<Value> {
    match stage {
        ReplyStage::Queued { ahead } => Some(json!({"type": "queued", "ahead": ahead})),
        ReplyStage::Prefill { done, total, cached, time_left } => Some(json!({
            "type": "prefill", "done": done, "total": total, "cached": cached,
            "seconds_left": time_left.map(|time| time.as_secs_f64()),
        })),
        ReplyStage::Generating => None,
    }
}
