//! A session's state as bytes, in the order of the stored formats: layer by layer, and part by part.
//!
//! *Rows* are what the histories hold for each position. A row that stands for several positions
//! belongs to the last of them. The *state* is what the parts that cannot rewind hold after the last
//! position, and then the logits if they are asked for.
//!
//! A session writes at its own width. It reads any width, and rounds or widens that to its own.

use std::io::{Read, Result, Write};
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use waste_kernels::KvBits;

use super::{Part, PartState, Session};

/// In all of these, `bits` is the [part's width](Part::bits) in the session that stores the bytes.
impl PartState {
    /// The size of one stored row, or of a recurrent state.
    fn unit_bytes(&self, bits: KvBits) -> usize {
        match self {
            Self::Recurrent(state) => size_of_val(state.committed()),
            Self::KvCache(history) => history.shape().bits(bits).position_bytes(),
            Self::Window(window) => window.shape().bits(bits).position_bytes(),
            Self::RowCache(history) => bits.row_bytes(history.width()),
            Self::RowWindow(window) => bits.row_bytes(window.width()),
        }
    }

    /// The rows that these positions add to a history.
    fn rows(&self, positions: Range<usize>) -> Range<usize> {
        match self {
            Self::KvCache(_) => positions,
            Self::RowCache(history) => {
                history.rows_within(positions.start)..history.rows_within(positions.end)
            }
            Self::Recurrent(_) | Self::Window(_) | Self::RowWindow(_) => 0..0,
        }
    }

    /// The units that a checkpoint after `len` positions has to copy, since they cannot be rewound.
    fn held(&self, len: usize) -> Range<usize> {
        match self {
            Self::Recurrent(_) => 0..1,
            Self::Window(window) => window.held(len),
            Self::RowWindow(window) => window.held(len),
            Self::KvCache(_) | Self::RowCache(_) => 0..0,
        }
    }

    /// The units that a pass over `positions` leaves in the part.
    fn added(&self, positions: Range<usize>) -> Range<usize> {
        let held = self.held(positions.end);
        match self {
            Self::Recurrent(_) => held,
            Self::Window(_) | Self::RowWindow(_) => held.start.max(positions.start)..held.end,
            Self::KvCache(_) | Self::RowCache(_) => self.rows(positions),
        }
    }

    /// Copies some units to `out`, which has just the room. Of a recurrent state they are the latest.
    fn copy(&self, units: Range<usize>, out: &mut [u8]) {
        let Some(size) = out.len().checked_div(units.len()) else { return };
        for (unit, out) in units.zip(out.chunks_mut(size)) {
            match self {
                Self::Recurrent(state) => out.copy_from_slice(cast_slice(state.latest())),
                Self::KvCache(history) => history.read_stored(unit, out),
                Self::Window(window) => window.read_stored(unit, out),
                Self::RowCache(history) => history.read_stored(unit, out),
                Self::RowWindow(window) => window.read_stored(unit, out),
            }
        }
    }

    /// Writes some rows of a part that is not recurrent.
    fn write(&self, rows: Range<usize>, bits: KvBits, out: &mut dyn Write) -> Result<()> {
        let mut stored = vec![0; self.unit_bytes(bits)];
        rows.into_iter().try_for_each(|row| {
            self.copy(row..row + 1, &mut stored);
            out.write_all(&stored)
        })
    }

    /// Adds a tentative position to a history. `row` is empty if the position completes none.
    fn push(&mut self, row: &[u8], bits: KvBits) {
        match self {
            Self::KvCache(history) => history.push_stored(row, bits),
            Self::RowCache(history) => history.push_stored(row, bits),
            Self::Recurrent(_) | Self::Window(_) | Self::RowWindow(_) => {}
        }
    }

    fn checkpoint_bytes(&self, len: usize, bits: KvBits) -> usize {
        self.held(len).len() * self.unit_bytes(bits)
    }

    /// The size of what a pass over `positions` leaves in the part.
    pub(super) fn added_bytes(&self, positions: Range<usize>, bits: KvBits) -> usize {
        self.added(positions).len() * self.unit_bytes(bits)
    }

    /// Writes what the tentative `positions` have left in the part.
    pub(super) fn write_added(
        &self,
        positions: Range<usize>,
        bits: KvBits,
        out: &mut dyn Write,
    ) -> Result<()> {
        match self {
            Self::Recurrent(state) => out.write_all(cast_slice(state.latest())),
            _ => self.write(self.added(positions), bits, out),
        }
    }

    /// Reads that into a part of the same width, which holds the positions before them.
    pub(super) fn read_added(
        &mut self,
        positions: Range<usize>,
        bits: KvBits,
        source: &mut dyn Read,
    ) -> Result<()> {
        let (count, mut fill) = (positions.len(), |bytes: &mut [u8]| source.read_exact(bytes));
        match self {
            Self::Recurrent(state) => fill(cast_slice_mut(state.tentative_mut())),
            Self::Window(window) => window.restore_tentative(count, fill),
            Self::RowWindow(window) => window.restore_tentative(count, fill),
            Self::KvCache(_) | Self::RowCache(_) => {
                let mut row = Vec::new();
                positions.into_iter().try_for_each(|position| {
                    row.resize(self.added_bytes(position..position + 1, bits), 0);
                    fill(&mut row).map(|()| self.push(&row, bits))
                })
            }
        }
    }
}

impl Session {
    /// The parts of the first `layers`, each with its width in a session of `bits`.
    pub(super) fn parts_at(
        &self,
        layers: usize,
        bits: KvBits,
    ) -> impl Iterator<Item = (&PartState, KvBits)> {
        self.states[..layers].iter().flat_map(move |layer| layer.parts_at(bits))
    }

    /// The size of the rows of these positions, at the width `bits`.
    pub(crate) fn row_bytes(&self, positions: Range<usize>, bits: KvBits) -> usize {
        let parts = self.parts_at(self.states.len(), bits);
        parts.map(|(part, bits)| part.rows(positions.clone()).len() * part.unit_bytes(bits)).sum()
    }

    /// The size of the state of the first `layers` after `len` positions.
    pub(super) fn checkpoint_bytes(&self, layers: usize, len: usize, bits: KvBits) -> usize {
        self.parts_at(layers, bits).map(|(part, bits)| part.checkpoint_bytes(len, bits)).sum()
    }

    /// The size of the state after `len` positions, at the width `bits`.
    pub(crate) fn state_bytes(&self, len: usize, with_logits: bool, bits: KvBits) -> usize {
        let logits = if with_logits { size_of_val(&self.logits[..]) } else { 0 };
        self.checkpoint_bytes(self.states.len(), len, bits) + logits
    }

    pub(crate) fn write_rows(&self, positions: Range<usize>, out: &mut dyn Write) -> Result<()> {
        let mut stored = Vec::new();
        for position in positions {
            stored.resize(self.row_bytes(position..position + 1, self.kv_bits()), 0);
            let mut rest = &mut stored[..];
            for (part, bits) in self.parts_at(self.states.len(), self.kv_bits()) {
                let rows = part.rows(position..position + 1);
                let own = rest.split_off_mut(..rows.len() * part.unit_bytes(bits));
                part.copy(rows, own.expect("a row has room for each history"));
            }
            out.write_all(&stored)?;
        }
        Ok(())
    }

    /// Reads a row of the width `bits` for each of `positions`, and adds those that are `wanted`. They
    /// must come next.
    pub(crate) fn read_rows(
        &mut self,
        positions: Range<usize>,
        wanted: Range<usize>,
        bits: KvBits,
        source: &mut dyn Read,
    ) -> Result<()> {
        let mut stored = Vec::new();
        for position in positions {
            stored.resize(self.row_bytes(position..position + 1, bits), 0);
            source.read_exact(&mut stored)?;
            let mut rest = &stored[..];
            let layers = self.states.iter_mut().filter(|_| wanted.contains(&position));
            for (part, bits) in layers.flat_map(|layer| layer.parts_at_mut(bits)) {
                let size = part.rows(position..position + 1).len() * part.unit_bytes(bits);
                part.push(rest.split_off(..size).expect("a row has room for each history"), bits);
            }
        }
        Ok(())
    }

    pub(crate) fn write_state(&self, with_logits: bool, out: &mut dyn Write) -> Result<()> {
        for (part, bits) in self.parts_at(self.states.len(), self.kv_bits()) {
            match part {
                PartState::Recurrent(state) => out.write_all(cast_slice(state.committed()))?,
                _ => part.write(part.held(self.tokens.len()), bits, out)?,
            }
        }
        if with_logits { out.write_all(cast_slice(&self.logits)) } else { Ok(()) }
    }

    /// Reads the state after `len` positions, which has the width `bits`.
    pub(crate) fn read_state(
        &mut self,
        len: usize,
        with_logits: bool,
        bits: KvBits,
        source: &mut dyn Read,
    ) -> Result<()> {
        let mut fill = |bytes: &mut [u8]| source.read_exact(bytes);
        for (part, bits) in self.states.iter_mut().flat_map(|layer| layer.parts_at_mut(bits)) {
            match part {
                PartState::Recurrent(state) => fill(cast_slice_mut(state.committed_mut()))?,
                PartState::Window(window) => window.restore_stored(len, bits, &mut fill)?,
                PartState::RowWindow(window) => window.restore_stored(len, bits, &mut fill)?,
                PartState::KvCache(_) | PartState::RowCache(_) => {}
            }
        }
        self.has_logits = with_logits;
        if with_logits { fill(cast_slice_mut(&mut self.logits)) } else { Ok(()) }
    }

    /// Ends the reading of rows and state into an empty session, with the tokens that led to them.
    pub(crate) fn adopt(&mut self, tokens: &[u32]) {
        self.parts_mut().for_each(PartState::commit);
        self.tokens.extend(tokens).expect("room was made for their rows");
    }

    /// Copies the parts of a layer that have been `taken`, as they are in the middle of a pass, to
    /// one of the snapshots.
    pub(super) fn take_snapshot(
        &mut self,
        number: usize,
        layer: usize,
        taken: [bool; Part::COUNT],
    ) {
        let (len, bits) = (self.snapshots[number].position, self.kv_bits());
        let start = self.checkpoint_bytes(layer, len, bits);
        let mut rest = &mut self.snapshots[number].state[start..];
        for (name, is_taken) in Part::ALL.into_iter().zip(taken) {
            let Some(part) = self.states[layer].get(name) else { continue };
            let own = rest.split_off_mut(..part.checkpoint_bytes(len, name.bits(bits)));
            // A block may take a window of rows only to read it, before or after it adds the tokens.
            let is_elsewhere =
                matches!(part, PartState::RowWindow(rows) if rows.positions() != len);
            if is_taken && !is_elsewhere {
                part.copy(part.held(len), own.expect("a snapshot has room for each part"));
            }
        }
    }
}
