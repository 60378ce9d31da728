//! The tokens that pass through the layers together.

use std::ops::Range;

use crate::compute::MAX_DECODE_TOKENS;
use crate::state::texts::Texts;
use crate::state::{Segment, SpanState};

/// A run of one segment's tokens in a batch.
#[derive(Clone, Debug)]
pub(crate) struct BatchSpan {
    pub segment: usize,
    /// The tokens of the segment.
    pub tokens: Range<usize>,
    /// Their rows in the batch.
    pub rows: Range<usize>,
    /// How many tokens the whole segment has, or the prompt of which that is one batch.
    pub segment_tokens: usize,
}

/// How many tokens the segment has that a batch's `row` belongs to.
pub(crate) fn segment_tokens(spans: &[BatchSpan], row: usize) -> usize {
    spans[spans.partition_point(|span| span.rows.end <= row)].segment_tokens
}

/// Moves `spans` on to the next `limit` tokens of `segments`. False when none are left.
pub(crate) fn next_batch(spans: &mut Vec<BatchSpan>, segments: &[Segment], limit: usize) -> bool {
    let (first, mut start) = spans.last().map_or((0, 0), |last| (last.segment, last.tokens.end));
    let mut rows = 0;
    spans.clear();
    for (segment, Segment { tokens, prompt_tokens, .. }) in segments.iter().enumerate().skip(first)
    {
        let count = (tokens.len() - start).min(limit - rows);
        if count > 0 {
            spans.push(BatchSpan {
                segment,
                tokens: start..start + count,
                rows: rows..rows + count,
                segment_tokens: tokens.len().max(*prompt_tokens),
            });
        }
        (rows, start) = (rows + count, 0);
    }
    rows > 0
}

/// The ids of one sequence up to some token, that token included.
#[derive(Clone, Copy)]
pub(crate) struct TokenHistory<'a> {
    committed: &'a [u32],
    /// The ids that this pass adds. There is at least one.
    new: &'a [u32],
}

impl<'a> TokenHistory<'a> {
    /// The token's own id.
    pub fn id(&self) -> u32 {
        self.new[self.new.len() - 1]
    }

    /// The ids from the token's own back to the start of the sequence.
    pub fn backwards(self) -> impl Iterator<Item = u32> + use<'a> {
        self.committed.iter().chain(self.new).rev().copied()
    }
}

/// The tokens of one batch: spans of segments, one after another.
pub(crate) struct Batch<'a, 's> {
    pub segments: &'a mut [Segment<'s>],
    pub spans: &'a [BatchSpan],
    /// Calibration has no sessions. It gives these instead, and each span is one whole text.
    pub texts: Option<&'a mut Texts<'s>>,
}

impl<'a> Batch<'a, '_> {
    pub fn tokens(&self) -> usize {
        self.spans.last().map_or(0, |span| span.rows.end)
    }

    pub fn has_sessions(&self) -> bool {
        self.texts.is_none()
    }

    /// For each row, its token's id and the ids before it.
    pub fn histories(&self) -> impl Iterator<Item = TokenHistory<'_>> + Clone {
        self.spans.iter().flat_map(|span| {
            let (committed, new) = match &self.texts {
                Some(texts) => (&[][..], &texts.ids[span.rows.clone()]),
                None => {
                    let Segment { session, tokens, .. } = &self.segments[span.segment];
                    (session.tokens(), *tokens)
                }
            };
            span.tokens.clone().map(move |token| TokenHistory { committed, new: &new[..=token] })
        })
    }

    /// For each row, its segment and its token's place in that segment.
    pub fn rows(&self) -> impl Iterator<Item = (usize, usize)> + Send + use<'a> {
        self.spans.iter().flat_map(|span| span.tokens.clone().map(|token| (span.segment, token)))
    }

    /// The position in its session of a segment's token.
    pub fn position(&self, segment: usize, token: usize) -> usize {
        token + if self.has_sessions() { self.segments[segment].session.tokens().len() } else { 0 }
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

    /// How many segments of one token the batch starts with, or 0 if they are too few to be worth
    /// treating together. The row of each is its place among the spans.
    pub fn singles(&self) -> usize {
        let count = self.spans.iter().take_while(|span| span.segment_tokens == 1).count();
        if self.has_sessions() && count > MAX_DECODE_TOKENS { count } else { 0 }
    }

    /// The states in `layer` of the first `count` [singles](Self::singles), which can be used all at once.
    /// This takes no snapshots, so [`for_states`](Self::for_states) must still visit a part that cannot
    /// rewind.
    pub fn single_states(
        &mut self,
        layer: usize,
        count: usize,
    ) -> impl Iterator<Item = SpanState<'_>> + Send {
        let segments = self.segments.iter_mut().skip(self.spans[0].segment).take(count);
        segments.map(move |Segment { session, .. }| {
            let first = session.tokens().len();
            session.lend(layer, first)
        })
    }

    /// Calls `work` with each span's rows and its session's state in `layer`.
    ///
    /// A span is cut wherever a snapshot is due, so `work` may get it in several parts, in order.
    /// [`SpanState::first`] is the position of the first row that it gets.
    pub fn for_states(&mut self, layer: usize, mut work: impl FnMut(Range<usize>, &mut SpanState)) {
        for span in self.spans {
            let first = self.position(span.segment, span.tokens.start);
            match &mut self.texts {
                Some(texts) => work(span.rows.clone(), &mut texts.lend(span.segment)),
                None => {
                    let session = &mut self.segments[span.segment].session;
                    session.advance(layer, first, span.rows.clone(), &mut work);
                }
            }
        }
    }

    /// As [`for_states`](Self::for_states), for `work` that takes only parts which can rewind. No
    /// span is cut, so its arithmetic may depend on a span's length, and a snapshot changes no bit.
    pub fn for_histories(
        &mut self,
        layer: usize,
        mut work: impl FnMut(Range<usize>, &mut SpanState),
    ) {
        for span in self.spans {
            let first = self.position(span.segment, span.tokens.start);
            let mut state = match &mut self.texts {
                Some(texts) => texts.lend(span.segment),
                None => self.segments[span.segment].session.lend(layer, first),
            };
            work(span.rows.clone(), &mut state);
        }
    }
}
