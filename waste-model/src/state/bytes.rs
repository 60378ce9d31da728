//! A session's state as bytes, in the order of the stored formats: layer by layer, as `f32`.
//!
//! *Rows* are what the layers with a history hold for each position. The *state* is what the
//! recurrent layers and the sliding windows hold after the last position, and then the logits if
//! they are asked for.

use std::io::{Read, Result, Write};
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use waste_attn::KvCache;

use super::{LayerState, Session, StateSnapshot};

fn checkpoint_floats(states: &[LayerState], len: usize) -> usize {
    states.iter().map(|state| state.checkpoint_floats(len)).sum()
}

impl Session {
    fn histories(&self) -> impl Iterator<Item = &KvCache> {
        self.states.iter().filter_map(|state| match state {
            LayerState::Recurrent(_) | LayerState::Window(_) => None,
            LayerState::KvCache(history) => Some(history),
        })
    }

    pub(super) fn histories_mut(&mut self) -> impl Iterator<Item = &mut KvCache> {
        self.states.iter_mut().filter_map(|state| match state {
            LayerState::Recurrent(_) | LayerState::Window(_) => None,
            LayerState::KvCache(history) => Some(history),
        })
    }

    pub(crate) fn row_bytes(&self) -> usize {
        4 * self.histories().map(KvCache::position_floats).sum::<usize>()
    }

    /// The size of the state after `len` positions.
    pub(crate) fn state_bytes(&self, len: usize, with_logits: bool) -> usize {
        let floats = checkpoint_floats(&self.states, len);
        4 * (floats + if with_logits { self.logits.len() } else { 0 })
    }

    pub(crate) fn write_rows(&self, positions: Range<usize>, out: &mut dyn Write) -> Result<()> {
        let mut row = vec![0.0; self.row_bytes() / 4];
        for position in positions {
            let mut rest = &mut row[..];
            for history in self.histories() {
                let part = rest.split_off_mut(..history.position_floats());
                history.read(position, part.expect("a row has a part for each history"));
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
        source: &mut dyn Read,
    ) -> Result<()> {
        let mut row = vec![0.0; self.row_bytes() / 4];
        for position in positions {
            source.read_exact(cast_slice_mut(&mut row))?;
            let mut rest = &row[..];
            for history in self.histories_mut().filter(|_| wanted.contains(&position)) {
                let part = rest.split_off(..history.position_floats());
                history.push(part.expect("a row has a part for each history"));
            }
        }
        Ok(())
    }

    pub(crate) fn write_state(&self, with_logits: bool, out: &mut dyn Write) -> Result<()> {
        for state in &self.states {
            match state {
                LayerState::Recurrent(state) => out.write_all(cast_slice(state.committed()))?,
                LayerState::KvCache(_) => {}
                LayerState::Window(window) => {
                    let mut row = vec![0.0; window.position_floats()];
                    for position in window.held(self.tokens.len()) {
                        window.read(position, &mut row);
                        out.write_all(cast_slice(&row))?;
                    }
                }
            }
        }
        if with_logits { out.write_all(cast_slice(&self.logits)) } else { Ok(()) }
    }

    /// Reads the state after `len` positions.
    pub(crate) fn read_state(
        &mut self,
        len: usize,
        with_logits: bool,
        source: &mut dyn Read,
    ) -> Result<()> {
        let mut fill = |floats: &mut [f32]| source.read_exact(cast_slice_mut(floats));
        for state in &mut self.states {
            match state {
                LayerState::Recurrent(state) => fill(state.committed_mut())?,
                LayerState::KvCache(_) => {}
                LayerState::Window(window) => window.restore(len, &mut fill)?,
            }
        }
        self.has_logits = with_logits;
        if with_logits { fill(&mut self.logits) } else { Ok(()) }
    }

    /// Ends the reading of rows and state into an empty session, with the tokens that led to them.
    pub(crate) fn adopt(&mut self, tokens: &[u32]) {
        self.states.iter_mut().for_each(LayerState::commit);
        self.tokens.extend_from_slice(tokens);
    }

    /// Copies a layer's state, as it is in the middle of a pass, to one of the snapshots.
    pub(super) fn take_snapshot(&mut self, number: usize, layer: usize) {
        let StateSnapshot { position: len, state } = &mut self.snapshots[number];
        let floats: &mut [f32] = cast_slice_mut(state);
        let floats = &mut floats[checkpoint_floats(&self.states[..layer], *len)..];
        match &self.states[layer] {
            LayerState::Recurrent(state) => {
                floats[..state.latest().len()].copy_from_slice(state.latest());
            }
            LayerState::KvCache(_) => {}
            LayerState::Window(window) => {
                let rows = floats.chunks_mut(window.position_floats());
                window.held(*len).zip(rows).for_each(|(position, row)| window.read(position, row));
            }
        }
    }
}
