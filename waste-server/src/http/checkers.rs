//! The threads that check requests.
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
use crate::memory::Intake;

const LIGHT_CHECKERS: usize = 2;

type Task = Box<dyn FnOnce() + Send>;

/// The threads end when this is dropped.
pub(crate) struct Checkers {
    /// For small bodies without images, which are most.
    pub(super) light: Pool,
    /// For every other body.
    pub(super) heavy: Pool,
    /// For compiling the grammars of requests that have passed their other checks.
    pub(super) grammars: Pool,
}

impl Checkers {
    pub fn spawn<'scope>(scope: &'scope Scope<'scope, '_>, intake: &Intake) -> io::Result<Self> {
        Ok(Self {
            light: Pool::spawn(scope, "light checks", LIGHT_CHECKERS)?,
            heavy: Pool::spawn(scope, "heavy checks", intake.heavy_checkers)?,
            grammars: Pool::spawn(scope, "grammars", intake.heavy_checkers)?,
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
                // A panic fails its own request, whose result never comes, and no other.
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
