//! A session's state as bytes, in the order of the stored formats: layer by layer, as `f32`.
//!
//! *Rows* are what the layers with a history hold for each position. The *state* is what the
//! recurrent layers hold after the last position, and then the logits if they are asked for.

use std::io::{Read, Result, Write};
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use waste_attn::{KdaState, KvCache};

use super::{LayerState, Session};

fn recurrent(states: &[LayerState]) -> impl Iterator<Item = &KdaState> {
    states.iter().filter_map(|state| match state {
        LayerState::Recurrent(state) => Some(state),
        LayerState::KvCache(_) => None,
    })
}

impl Session {
    pub(super) fn recurrent(&self) -> impl Iterator<Item = &KdaState> {
        recurrent(&self.states)
    }

    fn histories(&self) -> impl Iterator<Item = &KvCache> {
        self.states.iter().filter_map(|state| match state {
            LayerState::Recurrent(_) => None,
            LayerState::KvCache(history) => Some(history),
        })
    }

    pub(super) fn histories_mut(&mut self) -> impl Iterator<Item = &mut KvCache> {
        self.states.iter_mut().filter_map(|state| match state {
            LayerState::Recurrent(_) => None,
            LayerState::KvCache(history) => Some(history),
        })
    }

    pub(crate) fn row_bytes(&self) -> usize {
        4 * self.histories().map(KvCache::position_floats).sum::<usize>()
    }

    pub(crate) fn state_bytes(&self, with_logits: bool) -> usize {
        let floats: usize = self.recurrent().map(|state| state.committed().len()).sum();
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
        let parts = self.recurrent().map(KdaState::committed);
        let mut parts = parts.chain(with_logits.then_some(&self.logits[..]));
        parts.try_for_each(|floats| out.write_all(cast_slice(floats)))
    }

    pub(crate) fn read_state(&mut self, with_logits: bool, source: &mut dyn Read) -> Result<()> {
        for state in &mut self.states {
            if let LayerState::Recurrent(state) = state {
                source.read_exact(cast_slice_mut(state.committed_mut()))?;
            }
        }
        self.has_logits = with_logits;
        if with_logits { source.read_exact(cast_slice_mut(&mut self.logits)) } else { Ok(()) }
    }

    /// Ends the reading of rows and state into an empty session, with the tokens that led to them.
    pub(crate) fn adopt(&mut self, tokens: &[u32]) {
        self.states.iter_mut().for_each(LayerState::commit);
        self.tokens.extend_from_slice(tokens);
    }

    /// Copies a recurrent layer's state, as it is in the middle of a pass, to one of the snapshots.
    pub(super) fn take_snapshot(&mut self, number: usize, layer: usize) {
        let start: usize = recurrent(&self.states[..layer]).map(|s| s.committed().len()).sum();
        if let LayerState::Recurrent(state) = &self.states[layer] {
            let floats: &mut [f32] = cast_slice_mut(&mut self.snapshots[number].state);
            floats[start..][..state.latest().len()].copy_from_slice(state.latest());
        }
    }
}
