//! The state that the handlers of all routes share.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::Semaphore;

use super::workers::WorkerPools;
use crate::protocols::Conventions;
use crate::scheduler::RequestQueue;
use crate::shared::Shared;

/// The HTTP side of a server: its workers, its way to the scheduler, and the memory that is free.
pub(crate) struct App {
    pub(super) shared: Arc<Shared>,
    pub(super) queue: RequestQueue,
    pub(super) workers: WorkerPools,
    /// It has a permit for each byte that bodies may take until they have been prepared.
    pub(super) body_memory: Arc<Semaphore>,
    /// It has a permit for each slot in the queue.
    pub(super) queue_slots: Arc<Semaphore>,
    /// It has a permit for each KiB that large responses may take until they have been sent.
    pub(super) response_memory: Arc<Semaphore>,
    pub(super) started: Instant,
}

impl App {
    pub fn new(shared: Arc<Shared>, queue: RequestQueue, workers: WorkerPools) -> Self {
        let limits = shared.limits;
        Self {
            shared,
            queue,
            workers,
            body_memory: Semaphore::new(limits.reading_bytes()).into(),
            queue_slots: Semaphore::new(limits.queue_slots).into(),
            response_memory: Semaphore::new(limits.response_bytes >> 10).into(),
            started: Instant::now(),
        }
    }
}

/// What a handler is given: the app, and the conventions of the protocol that its route belongs to.
#[derive(Clone)]
pub(super) struct Context {
    pub app: Arc<App>,
    pub conventions: Conventions,
}
