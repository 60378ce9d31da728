//! A session's state as bytes, in the order of the stored formats: layer by layer, part by part, as
//! `f32`.
//!
//! *Rows* are what the histories hold for each position. A row that stands for several positions
//! belongs to the last of them. The *state* is what the parts that cannot rewind hold after the last
//! position, and then the logits if they are asked for.

use std::io::{Read, Result, Write};
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use waste_kernels::KvBits;

use super::{LayerState, Part, PartState, Session, StateSnapshot};

impl PartState {
    /// The floats that these positions add to a history.
    fn row_floats(&self, positions: Range<usize>) -> usize {
        match self {
            Self::KvCache(history) => positions.len() * history.position_floats(),
            Self::RowCache(history) => {
                let rows = history.rows_within(positions.start)..history.rows_within(positions.end);
                rows.len() * history.width()
            }
            Self::Recurrent(_) | Self::Window(_) | Self::RowWindow(_) => 0,
        }
    }

    /// The floats that a checkpoint after `len` positions has to copy, since they cannot be rewound.
    fn checkpoint_floats(&self, len: usize) -> usize {
        match self {
            Self::Recurrent(state) => state.committed().len(),
            Self::Window(window) => window.held(len).len() * window.position_floats(),
            Self::RowWindow(window) => window.held(len).len() * window.width(),
            Self::KvCache(_) | Self::RowCache(_) => 0,
        }
    }

    /// Copies those floats to `out` in the middle of a pass, if the part has come just as far as `len`.
    fn copy_latest(&self, len: usize, out: &mut [f32]) {
        match self {
            Self::Recurrent(state) => out.copy_from_slice(state.latest()),
            Self::Window(window) => {
                let rows = out.chunks_mut(window.position_floats());
                window.held(len).zip(rows).for_each(|(position, row)| window.read(position, row));
            }
            // A block may take a window only to read it, before or after it adds the tokens.
            Self::RowWindow(window) if window.positions() == len => {
                for (position, row) in window.held(len).zip(out.chunks_mut(window.width())) {
                    window.read_stored(position, cast_slice_mut(row));
                }
            }
            Self::RowWindow(_) | Self::KvCache(_) | Self::RowCache(_) => {}
        }
    }
}

impl Session {
    /// The size of the rows of these positions, if they are stored at the width `bits`.
    pub(crate) fn row_bytes(&self, positions: Range<usize>, _bits: KvBits) -> usize {
        4 * self.parts().map(|part| part.row_floats(positions.clone())).sum::<usize>()
    }

    /// The size of the state after `len` positions.
    pub(crate) fn state_bytes(&self, len: usize, with_logits: bool, _bits: KvBits) -> usize {
        let floats: usize = self.parts().map(|part| part.checkpoint_floats(len)).sum();
        4 * (floats + if with_logits { self.logits.len() } else { 0 })
    }

    pub(crate) fn write_rows(&self, positions: Range<usize>, out: &mut dyn Write) -> Result<()> {
        let mut row = Vec::new();
        for position in positions {
            row.resize(self.row_bytes(position..position + 1, self.kv_bits()) / 4, 0.0);
            let mut rest = &mut row[..];
            for part in self.parts() {
                let own = rest.split_off_mut(..part.row_floats(position..position + 1));
                match (part, own.expect("a row has room for each history")) {
                    (PartState::KvCache(history), own) => history.read(position, own),
                    (PartState::RowCache(history), own @ [_, ..]) => {
                        history.read(history.rows_within(position), own);
                    }
                    _ => {}
                }
            }
            out.write_all(cast_slice(&row))?;
        }
        Ok(())
    }

    /// Reads a row for each of `positions`, and adds those that are `wanted`. They must come next.
    pub(crate) fn read_rows(
        &mut self,
        positions: Range<usize>,
        wanted: Range<usize>,
        bits: KvBits,
        source: &mut dyn Read,
    ) -> Result<()> {
        let mut row = Vec::new();
        for position in positions {
            row.resize(self.row_bytes(position..position + 1, bits) / 4, 0.0);
            source.read_exact(cast_slice_mut(&mut row))?;
            let mut rest = &row[..];
            for part in self.parts_mut().filter(|_| wanted.contains(&position)) {
                let own = rest.split_off(..part.row_floats(position..position + 1));
                match (part, own.expect("a row has room for each history")) {
                    (PartState::KvCache(history), own) => history.push(own),
                    (PartState::RowCache(history), own) => history.extend(1, own),
                    _ => {}
                }
            }
        }
        Ok(())
    }

    pub(crate) fn write_state(&self, with_logits: bool, out: &mut dyn Write) -> Result<()> {
        for part in self.parts() {
            match part {
                PartState::Recurrent(state) => out.write_all(cast_slice(state.committed()))?,
                PartState::Window(window) => {
                    let mut row = vec![0.0; window.position_floats()];
                    for position in window.held(self.tokens.len()) {
                        window.read(position, &mut row);
                        out.write_all(cast_slice(&row))?;
                    }
                }
                PartState::RowWindow(window) => {
                    let mut row = vec![0; window.row_bytes()];
                    for position in window.held(self.tokens.len()) {
                        window.read_stored(position, &mut row);
                        out.write_all(&row)?;
                    }
                }
                PartState::KvCache(_) | PartState::RowCache(_) => {}
            }
        }
        if with_logits { out.write_all(cast_slice(&self.logits)) } else { Ok(()) }
    }

    /// Reads the state after `len` positions.
    pub(crate) fn read_state(
        &mut self,
        len: usize,
        with_logits: bool,
        _bits: KvBits,
        source: &mut dyn Read,
    ) -> Result<()> {
        let mut fill = |floats: &mut [f32]| source.read_exact(cast_slice_mut(floats));
        for part in self.parts_mut() {
            match part {
                PartState::Recurrent(state) => fill(state.committed_mut())?,
                PartState::Window(window) => window.restore(len, &mut fill)?,
                PartState::RowWindow(window) => {
                    window.restore_stored(len, window.bits(), |row| fill(cast_slice_mut(row)))?;
                }
                PartState::KvCache(_) | PartState::RowCache(_) => {}
            }
        }
        self.has_logits = with_logits;
        if with_logits { fill(&mut self.logits) } else { Ok(()) }
    }

    /// Ends the reading of rows and state into an empty session, with the tokens that led to them.
    pub(crate) fn adopt(&mut self, tokens: &[u32]) {
        self.parts_mut().for_each(PartState::commit);
        self.tokens.extend_from_slice(tokens);
    }

    /// Copies the parts of a layer that have been `taken`, as they are in the middle of a pass, to
    /// one of the snapshots.
    pub(super) fn take_snapshot(
        &mut self,
        number: usize,
        layer: usize,
        taken: [bool; Part::COUNT],
    ) {
        let StateSnapshot { position: len, state } = &mut self.snapshots[number];
        let earlier = self.states[..layer].iter().flat_map(LayerState::parts);
        let start: usize = earlier.map(|part| part.checkpoint_floats(*len)).sum();
        let mut rest = &mut cast_slice_mut::<u8, f32>(state)[start..];
        for (name, is_taken) in Part::ALL.into_iter().zip(taken) {
            let Some(part) = self.states[layer].get(name) else { continue };
            let own = rest.split_off_mut(..part.checkpoint_floats(*len));
            if is_taken {
                part.copy_latest(*len, own.expect("a snapshot has room for each part"));
            }
        }
    }
}
