//! The threads that write checkpoints, so that the scheduler never waits for a write.

use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{Builder, Scope};

use crossbeam_channel::{Receiver, Sender, unbounded};
use waste_model::{PendingSave, Session};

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
    /// The borrowed session. Only the scheduler drops it, so a session never stops being lent between
    /// two of the scheduler's checks.
    session: Option<Arc<Session>>,
}

impl Write {
    pub fn has_session(&self) -> bool {
        self.session.is_some()
    }
}

/// The scheduler's handle on the threads, which end when it is dropped.
pub(super) struct Writers {
    queue: Sender<Write>,
    finished: Receiver<Write>,
    /// The job of each write that has not come back.
    in_flight: Vec<u64>,
}

impl Writers {
    /// Starts the threads, if the server has a folder for checkpoints.
    pub fn spawn<'scope>(
        scope: &'scope Scope<'scope, '_>,
        shared: &'scope Shared,
    ) -> io::Result<Self> {
        let ((queue, writes), (results, finished)) = (unbounded::<Write>(), unbounded());
        let threads = if shared.settings.state_dir.is_some() { THREADS } else { 0 };
        for _ in 0..threads {
            let (writes, results) = (writes.clone(), results.clone());
            Builder::new().name("checkpoints".into()).spawn_scoped(scope, move || {
                for mut write in writes {
                    write.save.write(write.session.as_deref());
                    // This fails only if the scheduler has ended.
                    let _ = results.send(write);
                    shared.has_new_work.store(true, SeqCst);
                }
            })?;
        }
        Ok(Self { queue, finished, in_flight: Vec::new() })
    }

    /// Queues a save. A session that is `lent` stays as it is until the write has ended.
    pub fn start(&mut self, job: u64, save: PendingSave, lent: Option<&LendableSession>) {
        let session = lent.map(|session| session.0.clone());
        self.queue.send(Write { job, save, session }).expect("a folder has writers");
        self.in_flight.push(job);
    }

    /// The channel on which writes come back, for the scheduler to wait on.
    pub fn finished(&self) -> &Receiver<Write> {
        &self.finished
    }

    /// A write that has ended, if there is one.
    pub fn try_take(&mut self) -> Option<Write> {
        self.finished.try_recv().ok().inspect(|write| self.forget(write))
    }

    /// Waits for a write to end, unless none is under way.
    pub fn take(&mut self) -> Option<Write> {
        if self.is_idle() {
            return None;
        }
        self.finished.recv().ok().inspect(|write| self.forget(write))
    }

    fn forget(&mut self, write: &Write) {
        let position = self.in_flight.iter().position(|&job| job == write.job);
        self.in_flight.swap_remove(position.expect("a write that was started"));
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight.is_empty()
    }

    pub fn is_writing_for(&self, job: u64) -> bool {
        self.in_flight.contains(&job)
    }
}
