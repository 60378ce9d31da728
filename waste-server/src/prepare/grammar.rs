//! Compiling the grammar of a request, and keeping it until its replies start.

use std::fmt;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use sha2::{Digest, Sha256};
use waste_model::Constraint;

use super::gbnf;
use super::rules::ReplyRules;
use crate::api::{ApiError, ErrorKind, Result, invalid};
use crate::memory::Reservation;
use crate::shared::Shared;

/// How long a request waits for queued grammars to make room, before it is told to retry.
const MAX_WAIT: Duration = Duration::from_secs(2);

/// A grammar that has not been compiled.
pub(crate) enum GrammarSource {
    /// The tools and the format of a conversation.
    Rules(ReplyRules),
    /// The client's own grammar for the answer, and in a chat the frame around that.
    Gbnf { grammar: String, frame: Option<String> },
}

impl GrammarSource {
    /// The texts that say what the grammar is.
    pub fn texts(&self) -> [&str; 2] {
        match self {
            Self::Rules(rules) => [rules.text(), ""],
            Self::Gbnf { grammar, frame } => [grammar, frame.as_deref().unwrap_or_default()],
        }
    }

    pub fn bytes(&self) -> usize {
        self.texts().iter().map(|text| text.len()).sum()
    }

    fn compile(&self, shared: &Shared) -> Result<Option<Constraint>> {
        match self {
            Self::Rules(rules) => rules.compile(shared),
            Self::Gbnf { grammar, frame } => {
                let compiled =
                    shared.grammars().and_then(|g| g.gbnf_within(grammar, frame.as_deref()));
                compiled.map(Some).map_err(|error| invalid(gbnf::PARAM, error))
            }
        }
    }
}

/// A compiled grammar, from which each reply to a request gets its constraint.
pub(crate) struct Grammar {
    /// The digest of its text.
    digest: [u8; 32],
    /// This is `None` once the last reply has started.
    compiled: Mutex<Option<Compiled>>,
}

/// A compiled grammar whose replies have not all started, with the memory that it takes.
struct Compiled {
    constraint: Constraint,
    /// The replies that have not started.
    replies: usize,
    _reservation: Reservation,
}

impl Grammar {
    /// Compiles a grammar for a number of `replies`, unless they have to do without one.
    pub fn compile(
        shared: &Shared,
        source: &GrammarSource,
        replies: usize,
    ) -> Result<Option<Self>> {
        let full = || {
            let reason = "the memory for grammars is taken by requests in the queue";
            ApiError::new(ErrorKind::QueueFull, reason)
        };
        let reservation = shared.grammar_pool.reserve(shared.limits.constraint_bytes, MAX_WAIT);
        let mut reservation = reservation.ok_or_else(full)?;
        let Some(constraint) = source.compile(shared)? else { return Ok(None) };
        reservation.shrink_to(constraint.memory_estimate());
        let compiled = Some(Compiled { constraint, replies, _reservation: reservation });
        let digest = source.texts().into_iter().fold(Sha256::new(), Sha256::chain_update);
        Ok(Some(Self { digest: digest.finalize().into(), compiled: compiled.into() }))
    }

    /// The constraint for a reply that starts. From here on it counts towards that reply's memory.
    pub fn start(&self) -> Constraint {
        let mut slot = self.compiled.lock().unwrap_or_else(PoisonError::into_inner);
        let mut compiled = slot.take().expect("each reply starts once");
        compiled.replies -= 1;
        match compiled.replies {
            0 => compiled.constraint,
            _ => slot.insert(compiled).constraint.clone(),
        }
    }
}

/// Two grammars print alike only if their texts are equal. The scheduler recognises a retry by that.
impl fmt::Debug for Grammar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Grammar").field(&self.digest).finish()
    }
}
