//! Starting the scheduler's thread, and what other threads use to reach it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{Builder, Scope, ScopedJoinHandle};

use crossbeam_channel::{Sender, bounded, unbounded};
use tokio::sync::mpsc::unbounded_channel;
use tokio::sync::watch;
use waste_model::Prefixes;

use super::Scheduler;
use super::events::EventStream;
use super::submission::Submission;
use super::writers::Writers;
use crate::api::{ApiError, ReplyProgress, Result};
use crate::memory::StateMemory;
use crate::prepare::PreparedRequest;
use crate::shared::Shared;

/// The scheduler's stack. Following a grammar recurses, and unoptimised builds have large frames.
const STACK_BYTES: usize = 16 << 20;

/// A scheduler that is running.
pub(crate) struct SchedulerHandle<'scope> {
    pub queue: RequestQueue,
    pub thread: ScopedJoinHandle<'scope, ()>,
    pub stop_guard: StopGuard<'scope>,
}

/// Starts a scheduler that has `memory` for its sessions and for the prefix cache.
pub(crate) fn spawn<'scope>(
    scope: &'scope Scope<'scope, '_>,
    shared: &'scope Arc<Shared>,
    prefixes: Prefixes,
    memory: StateMemory,
) -> io::Result<SchedulerHandle<'scope>> {
    let (sender, inbox) = unbounded();
    let (stop_sender, stop) = bounded(0);
    let writers = Writers::spawn(scope, shared)?;
    let run = move || Scheduler::new(shared, prefixes, memory, writers).run(inbox, &stop);
    let builder = Builder::new().name("scheduler".into()).stack_size(STACK_BYTES);
    Ok(SchedulerHandle {
        thread: builder.spawn_scoped(scope, run)?,
        queue: RequestQueue { shared: shared.clone(), sender },
        stop_guard: StopGuard { shared, _sender: stop_sender },
    })
}

/// The entrance to the scheduler's queue.
pub(crate) struct RequestQueue {
    shared: Arc<Shared>,
    sender: Sender<Submission>,
}

impl RequestQueue {
    /// Queues a request, and returns the events of its replies.
    pub fn submit(&self, request: PreparedRequest) -> Result<EventStream> {
        self.submit_watched(request, None)
    }

    /// Does the same, and keeps `progress` up to date. That is meant for a request of one reply.
    pub fn submit_watched(
        &self,
        request: PreparedRequest,
        progress: Option<watch::Sender<ReplyProgress>>,
    ) -> Result<EventStream> {
        let (events, receiver) = unbounded_channel();
        let stream = EventStream::new(self.shared.clone(), &request, receiver);
        let first_token = stream.state().first_token.clone();
        let submission = Submission { request, events, first_token, progress };
        self.sender.send(submission).map_err(|_| ApiError::stopping())?;
        self.shared.has_new_work.store(true, SeqCst);
        Ok(stream)
    }
}

/// Stops the scheduler when it is dropped, so that no way out of serving leaves it running.
pub(crate) struct StopGuard<'a> {
    shared: &'a Shared,
    /// Nothing is sent on this channel. Closing it wakes a scheduler that is asleep.
    _sender: Sender<()>,
}

impl Drop for StopGuard<'_> {
    fn drop(&mut self) {
        self.shared.is_stopping.store(true, SeqCst);
    }
}
