//! The threads that write checkpoints, so that the scheduler never waits for a write.

use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{Builder, Scope};

use crossbeam_channel::{Receiver, Sender, unbounded};
use waste_model::{PendingSave, Session};

use crate::http::Orders;
use crate::shared::Shared;

/// There are several, so that a small checkpoint need not wait for a large one.
const THREADS: usize = 4;

/// A session that can be lent to a writer. Meanwhile it can be read, but not changed.
pub(super) struct LendableSession(Arc<Session>);

impl LendableSession {
    pub fn new(session: Session) -> Self {
        Self(session.into())
    }

    pub fn is_lent(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    pub fn into_inner(self) -> Session {
        Arc::into_inner(self.0).expect("a session that is not lent")
    }
}

impl Deref for LendableSession {
    type Target = Session;

    fn deref(&self) -> &Session {
        &self.0
    }
}

impl DerefMut for LendableSession {
    fn deref_mut(&mut self) -> &mut Session {
        Arc::get_mut(&mut self.0).expect("a session that is not lent")
    }
}

/// A save on its way to a writer, or back from one.
pub(super) struct Write {
    /// The id of the job whose session is saved.
    pub job: u64,
    pub save: PendingSave,
    /// The loan ends only when the scheduler drops this, so it never ends between two of its checks.
    session: Option<Arc<Session>>,
}

impl Write {
    pub fn has_session(&self) -> bool {
        self.session.is_some()
    }
}

/// The scheduler's handle on the threads, which end when it is dropped.
pub(crate) struct Writers {
    queue: Sender<Write>,
    finished: Receiver<Write>,
    /// The job of each write that has not come back.
    under_way: Vec<u64>,
}

impl Writers {
    /// Each write that ends wakes the scheduler through `orders`.
    pub fn spawn<'scope>(
        scope: &'scope Scope<'scope, '_>,
        shared: &'scope Shared,
        orders: &Orders,
    ) -> io::Result<Self> {
        let ((queue, writes), (results, finished)) = (unbounded::<Write>(), unbounded());
        let threads = if shared.settings.state_dir.is_some() { THREADS } else { 0 };
        for _ in 0..threads {
            let (writes, results, orders) = (writes.clone(), results.clone(), orders.clone());
            Builder::new().name("checkpoints".into()).spawn_scoped(scope, move || {
                for mut write in writes {
                    write.save.write(write.session.as_deref());
                    // Either fails only if the scheduler has ended.
                    let _ = results.send(write);
                    let _ = orders.send(None);
                    shared.has_news.store(true, SeqCst);
                }
            })?;
        }
        Ok(Self { queue, finished, under_way: Vec::new() })
    }

    /// Queues a save, and lends it the session if it needs that.
    pub(super) fn start(&mut self, job: u64, save: PendingSave, session: &LendableSession) {
        let session = save.needs_session().then(|| session.0.clone());
        self.queue.send(Write { job, save, session }).expect("a folder has writers");
        self.under_way.push(job);
    }

    /// A write that has ended, if there is one.
    pub(super) fn try_take(&mut self) -> Option<Write> {
        self.finished.try_recv().ok().inspect(|write| self.forget(write))
    }

    /// Waits for a write to end, unless none is under way.
    pub(super) fn take(&mut self) -> Option<Write> {
        if self.is_idle() {
            return None;
        }
        self.finished.recv().ok().inspect(|write| self.forget(write))
    }

    fn forget(&mut self, write: &Write) {
        let place = self.under_way.iter().position(|&job| job == write.job);
        self.under_way.swap_remove(place.expect("a write that was started"));
    }

    pub(super) fn is_idle(&self) -> bool {
        self.under_way.is_empty()
    }

    pub(super) fn is_writing_for(&self, job: u64) -> bool {
        self.under_way.contains(&job)
    }
}
