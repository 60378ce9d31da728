//! A pass that is set aside between two layers.
//!
//! Cutting a long prompt into short passes would read every expert once for each. Cutting one pass
//! between its layers reads nothing twice, and needs only the residual stream to be kept, with
//! whatever the tokens carry beside it.

use waste_io::AlignedBuf;

use super::carried::Buffer;
use super::scratch::Scratch;
use crate::state::{PartState, Pause, Segment};

/// Sets aside a batch of whole `segments`, with rows of `width`, before `layer`. If the system
/// refuses the memory, the pass is merely cancelled.
pub(crate) fn keep(segments: &mut [Segment], layer: usize, width: usize, scratch: &mut Scratch) {
    let (blocks, mut start) = (scratch.blocks.len(), 0);
    let floats: usize = scratch.lasting(width, blocks).map(|buffer| buffer.width).sum();
    for Segment { session, tokens, .. } in segments {
        let len = tokens.len();
        session.pause = AlignedBuf::zeroed(4 * floats * len).ok().map(|mut rows| {
            let mut rest = bytemuck::cast_slice_mut(&mut rows);
            for Buffer { values, width } in scratch.lasting(width, blocks) {
                let part = rest.split_off_mut(..len * width).expect("counted above");
                part.copy_from_slice(&values[start * width..][..len * width]);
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
    let layer = if is_allowed && is_shared { layer } else { 0 };

    let (blocks, mut start) = (scratch.blocks.len(), 0);
    for Segment { session, .. } in segments {
        let Some(pause) = session.pause.take().filter(|_| layer > 0) else {
            session.parts_mut().for_each(PartState::roll_back);
            continue;
        };
        let (mut rest, len): (&[f32], _) = (bytemuck::cast_slice(&pause.rows), pause.tokens.len());
        for Buffer { values, width } in scratch.lasting(width, blocks) {
            let part = rest.split_off(..len * width).expect("kept from the same buffers");
            values[start * width..][..len * width].copy_from_slice(part);
        }
        start += len;
    }
    layer
}
