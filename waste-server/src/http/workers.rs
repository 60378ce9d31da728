//! The worker threads that parse and prepare requests, away from the thread that handles HTTP.
//!
//! Each kind of work that can be slow has threads of its own, so that it holds up only its own kind.
//! That also keeps the memory bounded: the budget has room for what each thread may take, and what
//! an allocator keeps back for a thread is used again by the same kind of work.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::Scope;

use crossbeam_channel::{Sender, unbounded};
use tokio::sync::oneshot;
use waste_model::tokenizer::spawn_with_large_stack;

use crate::api::{ApiError, Result};
use crate::memory::RequestLimits;

const LIGHT_WORKERS: usize = 2;

type Task = Box<dyn FnOnce() + Send>;

/// A pool for each kind of work. The threads end when this is dropped.
pub(crate) struct WorkerPools {
    /// Prepares small bodies without images, as most are.
    pub(super) light: Pool,
    /// Prepares every other body.
    pub(super) heavy: Pool,
    /// Compiles the grammars of requests that have passed their other checks.
    pub(super) grammars: Pool,
}

impl WorkerPools {
    pub fn spawn<'scope>(
        scope: &'scope Scope<'scope, '_>,
        limits: &RequestLimits,
    ) -> io::Result<Self> {
        Ok(Self {
            light: Pool::spawn(scope, "light checks", LIGHT_WORKERS)?,
            heavy: Pool::spawn(scope, "heavy checks", limits.heavy_workers)?,
            grammars: Pool::spawn(scope, "grammars", limits.heavy_workers)?,
        })
    }
}

/// Threads that take tasks from one queue, in order.
pub(super) struct Pool(Sender<Task>);

impl Pool {
    fn spawn<'scope>(
        scope: &'scope Scope<'scope, '_>,
        name: &str,
        threads: usize,
    ) -> io::Result<Self> {
        let (queue, tasks) = unbounded::<Task>();
        for tasks in std::iter::repeat_n(tasks, threads) {
            spawn_with_large_stack(scope, name, move || {
                // A panic drops the sender of the result, which fails that one request.
                tasks.iter().for_each(|task| drop(catch_unwind(AssertUnwindSafe(task))));
            })?;
        }
        Ok(Self(queue))
    }

    /// Runs `work` on one of the threads, unless the client has left before its turn.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (sender, result) = oneshot::channel();
        let task = move || {
            if !sender.is_closed() {
                drop(sender.send(work()));
            }
        };
        self.0.send(Box::new(task)).map_err(|_| ApiError::stopping())?;
        result.await.map_err(|_| ApiError::engine("checking the request failed"))?
    }
}
