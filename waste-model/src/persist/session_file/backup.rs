//! A copy of the state that cannot rewind, which lets a session go back to the end of a turn.

use std::io;
use std::path::Path;

use crate::state::{Session, Stash};
use crate::{Loan, Model};

pub(crate) struct Backup {
    /// How many tokens the session had seen.
    pub positions: usize,
    pub has_logits: bool,
    /// The state, as a session file has it.
    pub(super) state: Stash,
    loan: Option<Loan>,
}

impl Backup {
    /// Copies the state to memory if the budget has room for that once the session has grown to `end`
    /// positions, and else to the folder of the file `beside`. It gives `None` if neither can be done.
    pub fn take(
        model: &Model,
        session: &Session,
        end: usize,
        beside: Option<&Path>,
    ) -> io::Result<Option<Self>> {
        // A session that can rewind needs only its logits, which the program's own share covers.
        let has_room =
            session.can_rewind() || model.can_lend(Self::bytes(session) as u64, session, end);
        if !has_room && beside.is_none() {
            return Ok(None);
        }
        Self::new(model, session, beside.filter(|_| !has_room)).map(Some)
    }

    /// Copies the state to the folder of the file `beside`, or without one to borrowed memory.
    pub fn new(model: &Model, session: &Session, beside: Option<&Path>) -> io::Result<Self> {
        let (positions, has_logits) = (session.tokens().len(), session.has_logits);
        let bytes = Self::bytes(session);
        let loan = beside.is_none().then(|| model.borrow(bytes as u64));
        let state = Stash::new(bytes, beside, |out| session.write_state(has_logits, out))?;
        Ok(Self { positions, has_logits, state, loan })
    }

    /// The size of a copy of the state as it is now.
    pub fn bytes(session: &Session) -> usize {
        session.state_bytes(session.tokens().len(), session.has_logits, session.kv_bits())
    }

    pub fn is_in_memory(&self) -> bool {
        self.loan.is_some()
    }

    /// Takes `session` back to where the copy was made. A failure leaves it without tokens.
    pub fn restore(&self, session: &mut Session) -> io::Result<()> {
        session.cut_back(self.positions);
        let bits = session.kv_bits();
        self.state
            .read(|source| session.read_state(self.positions, self.has_logits, bits, source))
            .inspect_err(|_| session.restart())
    }
}
