//! Ranges of a file, laid out for direct reads with no copy.

use std::ops::Range;

use crate::ALIGN;

/// The layout of some ranges of a file in one buffer. The ranges need no alignment: each is widened
/// to whole blocks, so a byte's place in the buffer equals its offset in the file modulo [`ALIGN`].
#[derive(Clone, Debug, Default)]
pub struct Window {
    /// The merged ranges in order, each with its place in the buffer. Their starts are aligned, and
    /// their ends need not be.
    extents: Vec<(Range<u64>, usize)>,
    bytes: usize,
}

fn round_up(offset: u64) -> u64 {
    offset.next_multiple_of(ALIGN as u64)
}

impl Window {
    /// The ranges may come in any order, overlap, or be empty.
    pub fn new(ranges: impl IntoIterator<Item = Range<u64>>) -> Self {
        let mut ranges: Vec<_> = ranges.into_iter().filter(|range| !range.is_empty()).collect();
        ranges.sort_unstable_by_key(|range| range.start);
        let mut window = Self::default();
        for range in ranges {
            let start = range.start - range.start % ALIGN as u64;
            match window.extents.last_mut() {
                Some((last, _)) if start <= round_up(last.end) => {
                    last.end = last.end.max(range.end)
                }
                _ => window.extents.push((start..range.end, window.bytes)),
            }
            let (last, place) = &window.extents[window.extents.len() - 1];
            window.bytes = place.saturating_add((round_up(last.end) - last.start) as usize);
        }
        window
    }

    /// The size of the buffer.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Where one of the ranges lies in the buffer.
    ///
    /// # Panics
    /// If it is neither empty nor part of the window.
    pub fn place(&self, range: &Range<u64>) -> Range<usize> {
        if range.is_empty() {
            return 0..0;
        }
        let holds = |(extent, _): &&(Range<u64>, usize)| {
            extent.start <= range.start && range.end <= extent.end
        };
        let (extent, place) = self.extents.iter().find(holds).expect("a range of the window");
        let [start, end] = [range.start, range.end].map(|at| place + (at - extent.start) as usize);
        start..end
    }

    /// The reads that fill `part` of the buffer from a file of `size` bytes. Each is an offset in
    /// the file, and a range that is counted from the start of `part`.
    pub(crate) fn reads(
        &self,
        part: Range<usize>,
        size: u64,
    ) -> impl Iterator<Item = (u64, Range<usize>)> {
        self.extents.iter().filter_map(move |(extent, place)| {
            let len = (round_up(extent.end).min(size.max(extent.end)) - extent.start) as usize;
            let (start, end) = (part.start.max(*place), part.end.min(place + len));
            let offset = extent.start + (start - place) as u64;
            (start < end).then(|| (offset, start - part.start..end - part.start))
        })
    }
}
