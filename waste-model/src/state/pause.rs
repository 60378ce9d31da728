//! A paused pass as bytes, so that the layers which it has done outlast the process.
//! `docs/format.md` gives the layout.

use std::io::{self, Error, ErrorKind, Read, Result, Write};
use std::ops::Range;
use std::path::Path;

use bytemuck::{cast_slice, cast_slice_mut};
use waste_kernels::KvBits;

use super::{Pause, Session, Stash, StateSnapshot};

fn damaged() -> Error {
    Error::new(ErrorKind::InvalidData, "its paused pass is damaged")
}

fn copy(bytes: usize, source: &mut dyn Read, out: &mut dyn Write) -> Result<()> {
    let copied = io::copy(&mut source.take(bytes as u64), out)?;
    if copied == bytes as u64 { Ok(()) } else { Err(ErrorKind::UnexpectedEof.into()) }
}

fn skip(bytes: usize, source: &mut dyn Read) -> Result<()> {
    copy(bytes, source, &mut io::sink())
}

fn numbers<const N: usize>(source: &mut dyn Read) -> Result<[usize; N]> {
    let mut numbers = [0u32; N];
    source.read_exact(cast_slice_mut(&mut numbers))?;
    Ok(numbers.map(|number| number as usize))
}

impl Session {
    /// The positions that a pass over so many `tokens` adds.
    fn next_positions(&self, tokens: usize) -> Range<usize> {
        self.tokens.len()..self.tokens.len() + tokens
    }

    /// The size of a pass over `positions` that has done so many `layers`, without its snapshots.
    fn pass_bytes(&self, positions: Range<usize>, layers: usize, bits: KvBits) -> usize {
        let parts = self.parts_at(layers, bits);
        let added = parts.map(|(part, bits)| part.added_bytes(positions.clone(), bits));
        positions.len() * (4 + self.model.paused_token_bytes) + added.sum::<usize>()
    }

    /// The snapshots that the pass over `positions` fills, each with what so many `layers` have put in it.
    fn begun_snapshots(
        &self,
        positions: Range<usize>,
        layers: usize,
    ) -> impl Iterator<Item = (usize, &[u8])> {
        let begun = self.snapshots.iter().filter(move |s| positions.contains(&(s.position - 1)));
        begun.map(move |StateSnapshot { position, state }| {
            (*position, &state[..self.checkpoint_bytes(layers, *position, self.kv_bits())])
        })
    }

    /// The size of the paused pass, or 0 if there is none.
    pub(crate) fn pause_bytes(&self) -> usize {
        let Some(Pause { tokens, layer, .. }) = &self.pause else { return 0 };
        let positions = self.next_positions(tokens.len());
        let snapshots = self.begun_snapshots(positions.clone(), *layer);
        let snapshots: usize = snapshots.map(|(_, state)| 4 + state.len()).sum();
        12 + self.pass_bytes(positions, *layer, self.kv_bits()) + snapshots
    }

    /// Writes the paused pass at the session's own width, or nothing if there is none.
    pub(crate) fn write_pause(&self, out: &mut dyn Write) -> Result<()> {
        let Some(Pause { tokens, layer, rows }) = &self.pause else { return Ok(()) };
        let positions = self.next_positions(tokens.len());
        let snapshots = || self.begun_snapshots(positions.clone(), *layer);
        let counts = [tokens.len(), *layer, snapshots().count()].map(|count| count as u32);
        out.write_all(cast_slice(&counts))?;
        out.write_all(cast_slice(tokens))?;
        rows.copy_to(out)?;
        for (part, bits) in self.parts_at(*layer, self.kv_bits()) {
            part.write_added(positions.clone(), bits, out)?;
        }
        snapshots().try_for_each(|(position, state)| {
            out.write_all(&(position as u32).to_le_bytes())?;
            out.write_all(state)
        })
    }

    /// Reads a pass that was paused after the session's tokens, in a session of the width `bits`.
    ///
    /// A pass of another width, or of more tokens than a batch or the context now holds, is read
    /// and left out, so that its batch starts over. After that or a failure, none is paused.
    /// Of the checkpoints that the session has been asked for within the pass, it keeps those
    /// that the stored pass was taking too. Its activations go to the folder of the file `beside`,
    /// if there is one, and else to memory.
    pub(crate) fn read_pause(
        &mut self,
        bits: KvBits,
        beside: Option<&Path>,
        source: &mut dyn Read,
    ) -> Result<()> {
        self.abandon_pass();
        let [count, layer, snapshots] = numbers(source)?;
        if count == 0 || !(1..self.states.len()).contains(&layer) || snapshots > count {
            return Err(damaged());
        }
        let positions = self.next_positions(count);
        if bits != self.kv_bits() || count > self.model.batch_tokens.min(self.room()) {
            skip(self.pass_bytes(positions, layer, bits), source)?;
            return (0..snapshots).try_for_each(|_| {
                let [position] = numbers(source)?;
                skip(self.checkpoint_bytes(layer, position, bits), source)
            });
        }
        let pause = self.read_pass(positions.clone(), layer, beside, source).and_then(|pause| {
            self.read_snapshots(snapshots, positions, layer, source).map(|()| pause)
        });
        self.pause = Some(pause.inspect_err(|_| self.abandon_pass())?);
        Ok(())
    }

    fn read_pass(
        &mut self,
        positions: Range<usize>,
        layer: usize,
        beside: Option<&Path>,
        source: &mut dyn Read,
    ) -> Result<Pause> {
        let mut tokens = vec![0u32; positions.len()];
        source.read_exact(cast_slice_mut(&mut tokens))?;
        if tokens.iter().any(|&id| id as usize >= self.logits.len()) {
            return Err(damaged());
        }
        self.make_room(positions.end).map_err(Error::other)?;
        let bytes = positions.len() * self.model.paused_token_bytes;
        let rows = Stash::new(bytes, beside, |out| {
            self.copy_activations(positions.clone(), layer, source, out)
        })?;
        let bits = self.kv_bits();
        for (part, bits) in self.states[..layer].iter_mut().flat_map(|own| own.parts_at_mut(bits)) {
            part.read_added(positions.clone(), bits, source)?;
        }
        Ok(Pause { tokens, layer, rows })
    }

    /// Copies what the tokens at `positions` carry into `layer`. It refuses choices that no indexer
    /// could have made, since attention would follow them out of its cache.
    fn copy_activations(
        &self,
        positions: Range<usize>,
        layer: usize,
        source: &mut dyn Read,
        out: &mut dyn Write,
    ) -> Result<()> {
        let choices = self.model.choices[layer - 1];
        let numbers: usize = choices.iter().map(|buffer| buffer.width).sum();
        copy(positions.len() * (self.model.paused_token_bytes - 4 * numbers), source, out)?;
        for buffer in choices.into_iter().filter(|buffer| buffer.width > 0) {
            let mut row = vec![0u32; buffer.width];
            for position in positions.clone() {
                source.read_exact(cast_slice_mut(&mut row))?;
                if !buffer.allows(position, &row) {
                    return Err(damaged());
                }
                out.write_all(cast_slice(&row))?;
            }
        }
        Ok(())
    }

    fn read_snapshots(
        &mut self,
        count: usize,
        positions: Range<usize>,
        layers: usize,
        source: &mut dyn Read,
    ) -> Result<()> {
        let (is_passed, mut stored) = (|len| positions.start < len && len <= positions.end, vec![]);
        for _ in 0..count {
            let [position] = numbers(source)?;
            if !is_passed(position) {
                return Err(damaged());
            }
            let bytes = self.checkpoint_bytes(layers, position, self.kv_bits());
            match self.snapshots.iter_mut().find(|snapshot| snapshot.position == position) {
                Some(snapshot) => source.read_exact(&mut snapshot.state[..bytes])?,
                None => skip(bytes, source)?,
            }
            stored.push(position);
        }
        self.snapshots.retain(|s| !is_passed(s.position) || stored.contains(&s.position));
        Ok(())
    }
}
