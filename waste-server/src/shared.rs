//! The state that all threads of a server share.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use waste_model::tokenizer::Tokenizer;
use waste_model::{Constraint, Grammars, Model};

use crate::Settings;
use crate::memory::Intake;
use crate::metrics::Metrics;
use crate::prepare::GrammarPool;

/// What all threads see.
pub(crate) struct Shared {
    pub model: Model,
    pub model_id: String,
    pub settings: Settings,
    pub intake: Intake,
    pub metrics: Metrics,
    /// Set with each new order, so that a long pass makes way for it.
    pub has_news: AtomicBool,
    pub is_stopping: AtomicBool,
    pub grammar_pool: Arc<GrammarPool>,
    pub grammars: OnceLock<Grammars>,
    /// The budget has room to index the vocabulary once.
    pub indexing: Mutex<()>,
}

impl Shared {
    pub fn tokenizer(&self) -> &Tokenizer {
        self.model.tokenizer().expect("checked by `Server::open`")
    }

    pub fn layers(&self) -> usize {
        self.model.manifest().model().layers.len()
    }

    pub fn vocab(&self) -> usize {
        self.model.manifest().model().vocab
    }

    /// The vocabulary is indexed for the first grammar, which many servers never see.
    pub fn constraint(&self, grammar: &str) -> waste_model::Result<Constraint> {
        let turn = self.indexing.lock().unwrap_or_else(PoisonError::into_inner);
        let grammars = match self.grammars.get() {
            Some(grammars) => grammars,
            None => {
                let grammars = Grammars::new(&self.model)?.limit(self.intake.constraint_bytes);
                self.grammars.get_or_init(|| grammars)
            }
        };
        drop(turn);
        grammars.lark(grammar)
    }
}
