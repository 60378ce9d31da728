//! Compiling the grammar of a request, and keeping it until its replies start.

use std::fmt;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use sha2::{Digest, Sha256};
use waste_model::Constraint;

use crate::api::{ApiError, ErrorKind, Result, invalid};
use crate::memory::Reservation;
use crate::shared::Shared;

/// How long a request waits for queued grammars to make room, before it is told to retry.
const MAX_WAIT: Duration = Duration::from_secs(2);

/// A grammar that has not been compiled.
pub(crate) struct GrammarSource {
    /// The field of the request that a refusal names.
    pub param: &'static str,
    pub text: String,
    /// The tokens of an answer that the reply goes on with. The grammar starts before them.
    pub prefix: Vec<u32>,
    /// The client's own grammar for the answer. `text` is then the frame around it, or is empty.
    pub gbnf: Option<String>,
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
    /// Compiles a grammar for a number of `replies`.
    pub fn compile(shared: &Shared, source: &GrammarSource, replies: usize) -> Result<Self> {
        let GrammarSource { param, text, prefix, gbnf } = source;
        let full = || {
            let reason = "the memory for grammars is taken by requests in the queue";
            ApiError::new(ErrorKind::QueueFull, reason)
        };
        let reservation = shared.grammar_pool.reserve(shared.limits.constraint_bytes, MAX_WAIT);
        let mut reservation = reservation.ok_or_else(full)?;
        let compiled = shared.grammars().and_then(|grammars| match gbnf {
            Some(gbnf) => grammars.gbnf_within(gbnf, Some(&**text).filter(|text| !text.is_empty())),
            None => grammars.lark(text),
        });
        let mut constraint = compiled.map_err(|error| invalid(*param, error))?;
        if prefix.iter().any(|&token| constraint.accept(token).is_err()) {
            let reason = "does not allow the message that the reply is to go on with";
            return Err(invalid(*param, reason));
        }
        reservation.shrink_to(constraint.memory_estimate());
        let compiled = Some(Compiled { constraint, replies, _reservation: reservation });
        let digest =
            Sha256::new_with_prefix(text).chain_update(gbnf.as_deref().unwrap_or_default());
        Ok(Self { digest: digest.finalize().into(), compiled: compiled.into() })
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
