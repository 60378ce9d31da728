//! Taking memory for a session as it grows, and giving it back.

use super::footprint::BLOCK;
use super::session::no_memory;
use super::{PartState, Session};
use crate::{Error, Result};

impl Session {
    /// Borrows and reserves the memory for this many positions in all. It must be called before rows
    /// are added, by any route.
    pub(crate) fn make_room(&mut self, positions: usize) -> Result<()> {
        if positions > self.context {
            let (needed, room) = (positions - self.tokens.len(), self.room());
            return Err(Error::ContextFull { needed, room, context: self.context });
        }
        if positions > self.loan.positions() {
            self.loan.cover(positions);
        }
        self.reserve(positions)
    }

    /// Has the system set pages aside. A context that does not grow always has all of its own.
    pub(super) fn reserve(&mut self, positions: usize) -> Result<()> {
        let positions = if self.loan.grows() { positions } else { self.context };
        let reserved = self.parts_mut().try_for_each(|part| part.try_reserve(positions));
        reserved.ok_or_else(|| no_memory(positions))?;
        self.tokens.reserve(positions)
    }

    /// Forgets what a failed or paused pass has computed, and gives its memory back.
    pub(crate) fn abandon_pass(&mut self) {
        self.pause = None;
        self.parts_mut().for_each(PartState::roll_back);
        self.give_back();
    }

    /// Gives back the memory past the last token, if a pass has left more than a draft would.
    pub(super) fn give_back_surplus(&mut self) {
        if self.loan.positions() > self.tokens.len() + BLOCK {
            self.give_back();
        }
    }

    /// Gives back the memory past the last token.
    pub(super) fn give_back(&mut self) {
        let (len, covered) = (self.tokens.len(), self.loan.positions());
        if len.div_ceil(BLOCK) >= covered.div_ceil(BLOCK) {
            return;
        }
        self.parts_mut().for_each(PartState::shrink_to_fit);
        self.loan.cover(len);
        // A refusal shows when the pages are needed.
        let _ = self.reserve(len);
    }
}
