//! The tokens that pass through the layers together.

use std::ops::Range;

use crate::state::{LayerState, Segment};

/// A run of one segment's tokens in a batch.
#[derive(Clone, Debug)]
pub(crate) struct BatchSpan {
    pub segment: usize,
    /// The tokens of the segment.
    pub tokens: Range<usize>,
    /// Their rows in the batch.
    pub rows: Range<usize>,
}

/// Moves `spans` on to the next `limit` tokens of `segments`. False when none are left.
pub(crate) fn next_batch(spans: &mut Vec<BatchSpan>, segments: &[Segment], limit: usize) -> bool {
    let (first, mut start) = spans.last().map_or((0, 0), |last| (last.segment, last.tokens.end));
    let mut rows = 0;
    spans.clear();
    for (segment, Segment { tokens, .. }) in segments.iter().enumerate().skip(first) {
        let count = (tokens.len() - start).min(limit - rows);
        if count > 0 {
            spans.push(BatchSpan {
                segment,
                tokens: start..start + count,
                rows: rows..rows + count,
            });
        }
        (rows, start) = (rows + count, 0);
    }
    rows > 0
}

/// The tokens of one batch: spans of segments, one after another.
pub(crate) struct Batch<'a, 's> {
    pub segments: &'a mut [Segment<'s>],
    pub spans: &'a [BatchSpan],
    /// Calibration has no sessions. It gives one state instead, which is cleared for each span.
    pub fresh_state: Option<&'a mut LayerState>,
}

impl<'a> Batch<'a, '_> {
    pub fn tokens(&self) -> usize {
        self.spans.last().map_or(0, |span| span.rows.end)
    }

    /// For each row, its segment and its token's place in that segment.
    pub fn rows(&self) -> impl Iterator<Item = (usize, usize)> + Send + use<'a> {
        self.spans.iter().flat_map(|span| span.tokens.clone().map(|token| (span.segment, token)))
    }

    /// The position in its session of a segment's token.
    pub fn position(&self, segment: usize, token: usize) -> usize {
        self.segments[segment].session.tokens().len() + token
    }

    /// Replaces the rows of `x` that belong to images.
    pub fn place_images(&self, x: &mut [f32]) {
        for ((number, token), row) in self.rows().zip(x.chunks_mut(x.len() / self.tokens())) {
            let Segment { session, tokens, .. } = &self.segments[number];
            if let Some(embedding) = session.image_row(self.position(number, token), tokens[token])
            {
                row.copy_from_slice(embedding);
            }
        }
    }

    /// If the batch is a draft, adds these to its replay log.
    pub fn record(&mut self, parts: &[&[f32]]) {
        for replay_log in self.segments.iter_mut().filter_map(|segment| segment.replay_log.as_mut())
        {
            for part in parts {
                replay_log
                    .split_off_mut(..part.len())
                    .expect("in `replay_floats`")
                    .copy_from_slice(part);
            }
        }
    }

    /// Calls `work` with each span's rows and its session's state in `layer`.
    pub fn for_states(
        &mut self,
        layer: usize,
        mut work: impl FnMut(Range<usize>, &mut LayerState),
    ) {
        for span in self.spans {
            if let Some(fresh_state) = &mut self.fresh_state {
                fresh_state.clear();
                work(span.rows.clone(), fresh_state);
            } else {
                let first = self.position(span.segment, span.tokens.start);
                let session = &mut self.segments[span.segment].session;
                session.advance(layer, first, span.rows.clone(), &mut work);
            }
        }
    }
}
