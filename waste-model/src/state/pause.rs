//! A paused pass as bytes. For now none is stored, so its batch starts over.

use std::io::{Read, Result, Write};

use waste_kernels::KvBits;

use super::{PartState, Session};

impl Session {
    /// The size of the paused pass, or 0 if there is none.
    pub(crate) fn pause_bytes(&self) -> usize {
        0
    }

    /// Writes the paused pass at the session's own width, or nothing if there is none.
    pub(crate) fn write_pause(&self, _out: &mut dyn Write) -> Result<()> {
        Ok(())
    }

    /// Reads a pass that was paused after the session's tokens, in a session of the width `bits`.
    /// Call it after [`adopt`](Self::adopt), and only if the stored size was not 0.
    ///
    /// A pass of another width, or of more tokens than a batch or the context now holds, is read
    /// and left out, so that its batch starts over. After that or a failure, none is paused.
    pub(crate) fn read_pause(&mut self, _bits: KvBits, _source: &mut dyn Read) -> Result<()> {
        self.drop_pause();
        Ok(())
    }

    /// Forgets the paused pass, if there is one, and what it has added to the layers.
    pub(crate) fn drop_pause(&mut self) {
        self.pause = None;
        self.parts_mut().for_each(PartState::roll_back);
    }
}
