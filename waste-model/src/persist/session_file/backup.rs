//! A copy of the state that cannot rewind, which lets a session go back to the end of a turn.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;

use parking_lot::Mutex;
use waste_io::AlignedBuf;

use crate::state::Session;
use crate::{Loan, Model};

pub(crate) struct Backup {
    /// How many tokens the session had seen.
    positions: usize,
    pub has_logits: bool,
    place: Place,
}

enum Place {
    Memory {
        state: AlignedBuf,
        _loan: Loan,
    },
    /// A file without a name, which goes when it is closed.
    Disk(Mutex<File>),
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
        let (positions, has_logits) = (session.tokens().len(), session.has_logits);
        let bytes = session.state_bytes(positions, has_logits, session.kv_bits());
        // A session that can rewind needs only its logits, which the program's own share covers.
        let place = if session.can_rewind() || model.can_lend(bytes as u64, session, end) {
            let loan = model.borrow(bytes as u64);
            let mut state = AlignedBuf::zeroed(bytes).map_err(io::Error::other)?;
            session.write_state(has_logits, &mut &mut state[..])?;
            Place::Memory { state, _loan: loan }
        } else if let Some(path) = beside {
            let path = std::path::absolute(path)?;
            let mut out = BufWriter::new(tempfile::tempfile_in(path.parent().unwrap_or(&path))?);
            session.write_state(has_logits, &mut out).and_then(|()| out.flush())?;
            Place::Disk(Mutex::new(out.into_parts().0))
        } else {
            return Ok(None);
        };
        Ok(Some(Self { positions, has_logits, place }))
    }

    /// Gives the state to `read`, as a session file has it.
    pub(super) fn read(
        &self,
        read: impl FnOnce(&mut dyn Read) -> io::Result<()>,
    ) -> io::Result<()> {
        match &self.place {
            Place::Memory { state, .. } => read(&mut &state[..]),
            Place::Disk(file) => {
                let mut file = file.lock();
                file.rewind()?;
                read(&mut BufReader::new(&mut *file))
            }
        }
    }

    /// Takes `session` back to where the copy was made. A failure leaves it without tokens.
    pub fn restore(&self, session: &mut Session) -> io::Result<()> {
        session.cut_back(self.positions);
        let bits = session.kv_bits();
        self.read(|source| session.read_state(self.positions, self.has_logits, bits, source))
            .inspect_err(|_| session.restart())
    }
}
