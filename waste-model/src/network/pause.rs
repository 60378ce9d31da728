//! A pass that is set aside between two layers.
//!
//! Cutting a long prompt into short passes would read every expert once for each. Cutting one pass
//! between its layers reads nothing twice, and needs only the residual stream to be kept.

use waste_io::AlignedBuf;

use super::scratch::Scratch;
use crate::state::{LayerState, Pause, Segment};

/// Sets aside a batch of whole `segments`, with rows of `width`, before `layer`. If the system
/// refuses the memory, the pass is merely cancelled.
pub(crate) fn keep(segments: &mut [Segment], layer: usize, width: usize, scratch: &mut Scratch) {
    let (count, mut start) = (1 + scratch.blocks.len(), 0);
    for Segment { session, tokens, .. } in segments {
        let len = tokens.len() * width;
        session.pause = AlignedBuf::zeroed(4 * count * len).ok().map(|mut rows| {
            let parts = bytemuck::cast_slice_mut(&mut rows).chunks_mut(len);
            for (part, stream) in parts.zip(scratch.streams()) {
                part.copy_from_slice(&stream[start..][..len]);
            }
            Pause { tokens: tokens.to_vec(), layer, rows }
        });
        start += len;
    }
}

/// The layer at which a pass over `segments` starts. Above 0, their rows are back in `scratch`.
///
/// Whatever else an earlier pass left is undone. Doing that here, and not as a pass fails, covers an
/// observer's panic too.
pub(crate) fn resume(segments: &mut [Segment], is_allowed: bool, scratch: &mut Scratch) -> usize {
    let reached = |Segment { session, tokens, .. }: &Segment| {
        session.pause.as_ref().filter(|pause| pause.tokens == *tokens).map_or(0, |p| p.layer)
    };
    let layer = reached(&segments[0]);
    let is_shared = segments.iter().all(|segment| reached(segment) == layer);
    let layer = if is_allowed && is_shared { layer } else { 0 };

    let (count, mut start) = (1 + scratch.blocks.len(), 0);
    for Segment { session, .. } in segments {
        let Some(pause) = session.pause.take().filter(|_| layer > 0) else {
            session.states.iter_mut().for_each(LayerState::roll_back);
            continue;
        };
        let rows: &[f32] = bytemuck::cast_slice(&pause.rows);
        let len = rows.len() / count;
        for (part, stream) in rows.chunks(len).zip(scratch.streams()) {
            stream[start..][..len].copy_from_slice(part);
        }
        start += len;
    }
    layer
}
