//! Opening a server, and running its threads.

use std::net::TcpListener;
use std::path::Path;
use std::sync::Arc;
use std::{fmt, io, thread};

use waste_model::{Model, Observer, Options, Plan, Prefixes, Sampler};

use crate::http::{self, App, WorkerPools};
use crate::memory::{Budget, Purpose};
use crate::protocols::{self, Protocol};
use crate::replay::ReplyStore;
use crate::shared::Shared;
use crate::{Settings, scheduler};

/// Why a server does not start, or stops by itself.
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
    pub(crate) shared: Arc<Shared>,
    pub(crate) prefixes: Prefixes,
    pub(crate) budget: Budget,
}

impl Server {
    /// The memory plan of a server, without opening it. Its scratch memory and its floor include
    /// the least that the server needs. What the server takes above that comes out of the expert cache.
    /// Its context is the server's [own](Self::context).
    pub fn plan(
        dir: impl AsRef<Path>,
        options: &Options,
        settings: &Settings,
    ) -> Result<Plan, Error> {
        Ok(Budget::for_container(dir.as_ref(), options, settings)?.plan)
    }

    /// Opens the container in `dir`, which must have a tokenizer. The budget of `options` covers the
    /// server too.
    pub fn open(
        dir: impl AsRef<Path>,
        options: &Options,
        settings: Settings,
        observer: &mut dyn Observer,
    ) -> Result<Self, Error> {
        let (dir, mut options) = (dir.as_ref(), options.clone());
        let mut budget = Budget::for_container(dir, &options, &settings)?;
        let model = budget.open_model(dir, &mut options, &settings, observer)?;
        model.tokenizer()?;
        let mut prefixes = match &settings.state_dir {
            Some(folder) => Prefixes::open(&model, folder, settings.state_limit, observer)?,
            None => Prefixes::new(&model),
        };
        if model.plan().grows || settings.is_batch {
            prefixes.borrow_from(&model);
        }
        let model_id = settings.model_id.clone().unwrap_or_else(|| default_model_id(dir));
        let (seed, capacity) = (prefixes.key().digest(0), budget.limits.bytes(Purpose::Replies));
        let replies = ReplyStore::open(seed, capacity, settings.state_dir.as_deref());
        let shared = Shared::new(model, model_id, settings, options, &budget, replies);
        Sampler::new(&shared.sampling(), shared.vocab()).map_err(waste_model::Error::from)?;
        Ok(Self { shared: shared.into(), prefixes, budget })
    }

    /// The model.
    pub fn model(&self) -> &Model {
        &self.shared.model
    }

    /// The most positions in a prompt and its reply. If the context [grows](Plan::grows), this may be
    /// less than the model's own plan says, since long requests take memory besides their state.
    pub fn context(&self) -> usize {
        self.shared.limits.context
    }

    /// The model's name in responses.
    pub fn model_id(&self) -> &str {
        &self.shared.model_id
    }

    /// Serves until `should_stop` returns true; it is called twenty times a second. Work then stops
    /// within a layer and is saved, and each open request gets an error.
    pub fn run(self, listener: TcpListener, should_stop: impl Fn() -> bool) -> Result<(), Error> {
        self.serve(protocols::all(), listener, should_stop)
    }

    pub(crate) fn serve(
        self,
        protocols: Vec<Protocol>,
        listener: TcpListener,
        should_stop: impl Fn() -> bool,
    ) -> Result<(), Error> {
        let Self { shared, prefixes, budget } = self;
        thread::scope(|scope| {
            // Its tasks keep the workers alive, so it must be dropped before the scope waits for them.
            let mut runtime = tokio::runtime::Builder::new_current_thread();
            // Its one thread for blocking work writes and removes the page's replies, in order.
            let runtime = runtime.max_blocking_threads(1).enable_all().build()?;
            let workers = WorkerPools::spawn(scope, &shared.limits)?;
            let scheduler = scheduler::spawn(scope, &shared, prefixes, budget.state)?;
            let (thread, stop_guard) = (scheduler.thread, scheduler.stop_guard);
            let app = App::new(shared.clone(), scheduler.queue, workers, listener.local_addr()?);
            let is_over = || should_stop() || thread.is_finished();
            // Clients are told of the shutdown when the scheduler has finished its layer.
            let stop_work = async || {
                drop(stop_guard);
                while !thread.is_finished() {
                    tokio::time::sleep(http::POLL_INTERVAL).await;
                }
            };
            let served =
                runtime.block_on(http::serve(app, protocols, listener, is_over, stop_work));
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            Ok(served?)
        })
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("model", self.model()).finish_non_exhaustive()
    }
}

/// The name of the container's folder, without `.waste`.
fn default_model_id(dir: &Path) -> String {
    let whole = dir.canonicalize().unwrap_or_default();
    let name = dir.file_name().or(whole.file_name()).unwrap_or_default().to_string_lossy();
    name.strip_suffix(".waste").unwrap_or(&name).to_owned()
}
