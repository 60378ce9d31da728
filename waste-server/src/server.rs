//! Opening a server, and running its threads.

use std::net::TcpListener;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::{fmt, io, thread};

use waste_model::{Model, Observer, Options, Plan, Prefixes};

use crate::Settings;
use crate::http::{self, App, Checkers};
use crate::memory::Memory;
use crate::metrics::Metrics;
use crate::prepare::GrammarPool;
use crate::scheduler::{Scheduler, Writers};
use crate::shared::Shared;

/// The scheduler's stack. Following a grammar recurses, and unoptimised builds have large frames.
const STACK_BYTES: usize = 16 << 20;

/// Why a server does not start, or stops unasked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model, or the folder of checkpoints, cannot be opened.
    #[error(transparent)]
    Model(#[from] waste_model::Error),
    /// The system refuses a thread or the socket.
    #[error("cannot serve: {0}")]
    System(#[from] io::Error),
}

/// A model that is ready to be served.
pub struct Server {
    shared: Arc<Shared>,
    prefixes: Prefixes,
    memory: Memory,
}

impl Server {
    /// The memory plan of such a server. Its scratch memory and its floor include the least that the
    /// server needs. What it takes above the floor is missing from the expert cache.
    pub fn plan(
        dir: impl AsRef<Path>,
        options: &Options,
        settings: &Settings,
    ) -> Result<Plan, Error> {
        Ok(Memory::divide(dir.as_ref(), options, settings)?.plan)
    }

    /// Opens the container in `dir`, which must have a tokenizer. The budget of `options` covers the
    /// server too.
    pub fn open(
        dir: impl AsRef<Path>,
        options: &Options,
        settings: Settings,
        observer: &mut dyn Observer,
    ) -> Result<Self, Error> {
        let dir = dir.as_ref();
        let memory = Memory::divide(dir, options, &settings)?;
        let model = Model::open_with(dir, &memory.options, observer)?;
        model.tokenizer()?;
        let prefixes = match &settings.state_dir {
            Some(folder) => Prefixes::open(&model, folder, settings.state_limit, observer)?,
            None => Prefixes::new(&model),
        };
        let shared = Shared {
            model,
            model_id: settings.model_id.clone().unwrap_or_else(|| name(dir)),
            settings,
            intake: memory.intake,
            metrics: Metrics::default(),
            has_news: false.into(),
            is_stopping: false.into(),
            grammar_pool: GrammarPool::new(memory.intake.grammar_pool_bytes),
            grammars: OnceLock::new(),
            indexing: Mutex::new(()),
        };
        Ok(Self { shared: shared.into(), prefixes, memory })
    }

    /// The model.
    pub fn model(&self) -> &Model {
        &self.shared.model
    }

    /// Its name in responses.
    pub fn model_id(&self) -> &str {
        &self.shared.model_id
    }

    /// Serves until `should_stop`, which is asked twenty times a second. Work then stops within a
    /// layer and is saved, and each open request gets an error.
    pub fn run(self, listener: TcpListener, should_stop: impl Fn() -> bool) -> Result<(), Error> {
        let Self { shared, prefixes, memory } = self;
        let (orders, inbox) = mpsc::channel();
        thread::scope(|scope| {
            // Its tasks keep the checkers going, so it must be dropped before the scope waits for them.
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let checkers = Checkers::spawn(scope, &shared.intake)?;
            let app = App::new(shared.clone(), orders.clone(), checkers);
            let builder = thread::Builder::new().name("scheduler".into()).stack_size(STACK_BYTES);
            let writers = Writers::spawn(scope, &shared, &orders)?;
            let schedule = || Scheduler::new(&shared, prefixes, memory.state, writers).run(inbox);
            let scheduler = builder.spawn_scoped(scope, schedule)?;
            let stopper = Stopper(&shared, orders);
            let is_over = || should_stop() || scheduler.is_finished();
            // Requests hear of the shutdown when the scheduler has finished its layer.
            let stop_work = async || {
                drop(stopper);
                while !scheduler.is_finished() {
                    tokio::time::sleep(http::POLL).await;
                }
            };
            let served = runtime.block_on(http::serve(app, listener, is_over, stop_work));
            scheduler.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            Ok(served?)
        })
    }
}

/// Stops the scheduler when dropped, so that no way out of serving leaves it running.
struct Stopper<'a>(&'a Shared, http::Orders);

impl Drop for Stopper<'_> {
    fn drop(&mut self) {
        self.0.is_stopping.store(true, SeqCst);
        // It only wakes the scheduler, which may have ended already.
        let _ = self.1.send(None);
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("model", self.model()).finish_non_exhaustive()
    }
}

fn name(dir: &Path) -> String {
    let whole = dir.canonicalize().unwrap_or_default();
    let name = dir.file_name().or(whole.file_name()).unwrap_or_default().to_string_lossy();
    name.strip_suffix(".waste").unwrap_or(&name).to_owned()
}
