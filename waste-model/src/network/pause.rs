//! A pass that is set aside between two layers.
//!
//! Cutting a long prompt into short passes would read every expert once for each. Cutting one pass
//! between its layers reads nothing twice, and needs only the residual stream to be kept, with
//! whatever the tokens carry beside it.

use bytemuck::{cast_slice, cast_slice_mut};

use super::carried::Buffer;
use super::scratch::Scratch;
use crate::state::{PartState, Pause, Segment, Stash};

/// Sets aside a batch of whole `segments`, with rows of `width`, before `layer`. If the system
/// refuses the memory or the disk space, the pass is merely cancelled.
pub(crate) fn keep(segments: &mut [Segment], layer: usize, width: usize, scratch: &mut Scratch) {
    let (blocks, mut start) = (scratch.blocks.len(), 0);
    let floats: usize = scratch.lasting(width, blocks).map(|buffer| buffer.width).sum();
    for Segment { session, tokens, pause_beside, .. } in segments {
        let len = tokens.len();
        let rows = Stash::new(4 * floats * len, *pause_beside, |out| {
            scratch.lasting(width, blocks).try_for_each(|Buffer { values, width }| {
                out.write_all(cast_slice(&values[start * width..][..len * width]))
            })
        });
        session.pause = rows.ok().map(|rows| Pause { tokens: tokens.to_vec(), layer, rows });
        start += len;
    }
}

/// The layer at which a pass over `segments` starts. Above 0, their rows are back in `scratch`.
///
/// Whatever else an earlier pass left is undone. Doing that here, and not as a pass fails, covers an
/// observer's panic too.
pub(crate) fn resume(
    segments: &mut [Segment],
    is_allowed: bool,
    width: usize,
    scratch: &mut Scratch,
) -> usize {
    let reached = |Segment { session, tokens, .. }: &Segment| {
        session.pause.as_ref().filter(|pause| pause.tokens == *tokens).map_or(0, |p| p.layer)
    };
    let layer = reached(&segments[0]);
    let is_shared = segments.iter().all(|segment| reached(segment) == layer);
    let mut goes_on = is_allowed && is_shared && layer > 0;

    let (blocks, mut start) = (scratch.blocks.len(), 0);
    for Segment { session, tokens, .. } in &mut *segments {
        let Some(pause) = session.pause.take().filter(|_| goes_on) else { continue };
        let restored = pause.rows.read(|source| {
            scratch.lasting(width, blocks).try_for_each(|Buffer { values, width }| {
                let rows = &mut values[start * width..][..tokens.len() * width];
                source.read_exact(cast_slice_mut(rows))
            })
        });
        (goes_on, start) = (restored.is_ok(), start + tokens.len());
    }
    if goes_on {
        return layer;
    }
    segments.iter_mut().flat_map(|own| own.session.parts_mut()).for_each(PartState::roll_back);
    0
}
