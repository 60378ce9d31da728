//! The state that all threads of a server share.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use waste_model::tokenizer::Tokenizer;
use waste_model::{Grammars, Model, Options};

use crate::Settings;
use crate::memory::{Budget, GrammarPool, RequestLimits, RequestMemory};
use crate::metrics::Metrics;
use crate::replay::ReplyStore;
use crate::turns::TurnFormat;

/// The model, the settings and the counters of one server.
pub(crate) struct Shared {
    pub model: Model,
    pub model_id: String,
    pub settings: Settings,
    /// The options that the server was given, without its own share of the budget.
    pub options: Options,
    pub limits: RequestLimits,
    pub request_memory: RequestMemory,
    pub turn_format: TurnFormat,
    pub replies: ReplyStore,
    pub metrics: Metrics,
    /// Set when a request arrives or a write ends, so that a long pass pauses for the scheduler.
    pub has_new_work: AtomicBool,
    pub is_stopping: AtomicBool,
    pub grammar_pool: Arc<GrammarPool>,
    grammars: OnceLock<Grammars>,
    /// Held while the vocabulary is indexed, since the budget has room to do that only once.
    indexing: Mutex<()>,
}

impl Shared {
    pub fn new(
        model: Model,
        model_id: String,
        settings: Settings,
        options: Options,
        budget: &Budget,
        replies: ReplyStore,
    ) -> Self {
        let limits = budget.limits;
        Self {
            request_memory: RequestMemory::new(&model, budget.reserved, limits),
            turn_format: model.tokenizer().ok().and_then(TurnFormat::of).unwrap_or_default(),
            model,
            model_id,
            settings,
            options,
            limits,
            replies,
            metrics: Metrics::default(),
            has_new_work: false.into(),
            is_stopping: false.into(),
            grammar_pool: GrammarPool::new(limits.grammar_pool_bytes),
            grammars: OnceLock::new(),
            indexing: Mutex::new(()),
        }
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        self.model.tokenizer().expect("checked by `Server::open`")
    }

    /// How tokens are chosen for a request that does not say.
    pub fn sampling(&self) -> waste_model::Sampling {
        (self.settings.sampling)(self.model.sampling())
    }

    pub fn layers(&self) -> usize {
        self.model.manifest().model().layers.len()
    }

    pub fn vocab(&self) -> usize {
        self.model.manifest().model().vocab
    }

    /// What compiles grammars. The vocabulary is indexed only when the first one comes, since many
    /// servers never see any.
    pub fn grammars(&self) -> waste_model::Result<&Grammars> {
        let _turn = self.indexing.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(grammars) = self.grammars.get() {
            return Ok(grammars);
        }
        let grammars = Grammars::new(&self.model)?.limit(self.limits.constraint_bytes);
        Ok(self.grammars.get_or_init(|| grammars))
    }
}
