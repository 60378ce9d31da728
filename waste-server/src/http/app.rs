//! The state that the handlers of all routes share.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::workers::WorkerPools;
use crate::api::{ApiError, ErrorKind, Result};
use crate::memory::Purpose;
use crate::protocols::Conventions;
use crate::scheduler::RequestQueue;
use crate::shared::Shared;
use crate::web::KeptReplies;

/// The HTTP side of a server: its workers, its way to the scheduler, and the memory that is free.
pub(crate) struct App {
    pub(super) shared: Arc<Shared>,
    pub(super) queue: RequestQueue,
    pub(super) workers: WorkerPools,
    /// It has a permit for each byte that bodies may take until they have been prepared.
    pub(super) body_memory: Arc<Semaphore>,
    /// It has a permit for each slot in the queue.
    queue_slots: Arc<Semaphore>,
    /// The memory of the requests in those slots.
    queued_bytes: Arc<AtomicUsize>,
    /// It has a permit for each KiB that large responses may take until they have been sent.
    response_memory: Arc<Semaphore>,
    pub(super) started: Instant,
    pub(super) page_replies: KeptReplies,
    /// Whether only this machine can reach the server.
    pub(super) is_on_loopback: bool,
}

impl App {
    pub fn new(
        shared: Arc<Shared>,
        queue: RequestQueue,
        workers: WorkerPools,
        address: SocketAddr,
    ) -> Self {
        let limits = shared.limits;
        Self {
            page_replies: KeptReplies::open(&shared),
            is_on_loopback: address.ip().to_canonical().is_loopback(),
            shared,
            queue,
            workers,
            body_memory: Semaphore::new(limits.bytes(Purpose::Reading)).into(),
            queue_slots: Semaphore::new(limits.queue_slots).into(),
            queued_bytes: Arc::default(),
            response_memory: Semaphore::new(limits.bytes(Purpose::Responses) >> 10).into(),
            started: Instant::now(),
        }
    }

    /// Sees to it that `purpose` has `bytes` of memory.
    pub(super) async fn cover(&self, purpose: Purpose, bytes: usize) -> Result<()> {
        if !self.shared.request_memory.lacks(purpose, bytes) {
            return Ok(());
        }
        let shared = self.shared.clone();
        let cover = move || {
            shared.request_memory.cover(purpose, bytes);
            Ok(())
        };
        self.workers.light.run(cover).await
    }

    /// The memory that bodies have taken.
    pub(super) fn body_bytes(&self) -> usize {
        self.shared.limits.bytes(Purpose::Reading) - self.body_memory.available_permits()
    }

    /// Takes so many `slots` of the queue, for something that holds `bytes`.
    pub(super) async fn take_slots(&self, slots: usize, bytes: usize) -> Result<QueueSlots> {
        let _permit = acquire(&self.queue_slots, slots)?;
        let all = self.queued_bytes.fetch_add(bytes, SeqCst) + bytes;
        let slots = QueueSlots { _permit, bytes, all: self.queued_bytes.clone() };
        self.cover(Purpose::Queue, all).await.map(|()| slots)
    }

    /// Takes the memory for a response of up to `bytes`.
    pub(super) async fn take_response_memory(&self, bytes: usize) -> Result<OwnedSemaphorePermit> {
        let permit = acquire(&self.response_memory, bytes >> 10)?;
        let free = self.response_memory.available_permits() << 10;
        let taken = self.shared.limits.bytes(Purpose::Responses) - free;
        self.cover(Purpose::Responses, taken).await.map(|()| permit)
    }
}

/// Takes `count` permits, or refuses the request if they are not free now.
fn acquire(permits: &Arc<Semaphore>, count: usize) -> Result<OwnedSemaphorePermit> {
    let full = |_| ApiError::new(ErrorKind::QueueFull, "the queue is full");
    permits.clone().try_acquire_many_owned(count as u32).map_err(full)
}

/// Slots of the queue, which are free again when this is dropped.
pub(super) struct QueueSlots {
    _permit: OwnedSemaphorePermit,
    bytes: usize,
    all: Arc<AtomicUsize>,
}

impl Drop for QueueSlots {
    fn drop(&mut self) {
        self.all.fetch_sub(self.bytes, SeqCst);
    }
}

/// What a handler is given: the app, and the conventions of the protocol that its route belongs to.
#[derive(Clone)]
pub(super) struct Context {
    pub app: Arc<App>,
    pub conventions: Conventions,
}
