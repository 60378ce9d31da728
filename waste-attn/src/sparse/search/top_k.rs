//! Keeps the `k` best of a stream of scores, in linear time and in memory that depends on `k` alone.
//!
//! Scores that beat the `k`th best so far are appended to a buffer. When it is full, the new `k`th
//! best is found by bisection and the rest are dropped. Nothing is ever reordered, so the result is
//! in the order of the stream, and ties go to the earlier score.

use waste_kernels::Backend;

/// How many scores are compared with the threshold at once.
const RUN: usize = 16;

/// A selection in progress. All of it lies in scratch memory, so that it can be put down between
/// two steps of the threads.
pub(super) struct TopK<'a> {
    k: usize,
    /// How many entries the buffer holds.
    len: &'a mut i32,
    /// The rank that a new score must exceed.
    threshold: &'a mut i32,
    ranks: &'a mut [i32],
    /// The place of each entry in the stream.
    places: &'a mut [u32],
}

/// Maps scores to integers of the same order, all above `i32::MIN`. Both zeros have the same rank.
#[inline(always)]
fn rank(score: f32) -> i32 {
    let bits = (score + 0.0).to_bits() as i32;
    (bits ^ (bits >> 31 & i32::MAX)).max(i32::MIN + 1)
}

impl<'a> TopK<'a> {
    /// The scratch floats of a selection of `k`.
    pub fn floats(k: usize) -> usize {
        RUN + 2 * (2 * k + RUN).next_multiple_of(RUN)
    }

    /// Takes up the selection in `scratch`, or starts one there if `is_new`.
    pub fn open(k: usize, scratch: &'a mut [f32], is_new: bool) -> Self {
        let (header, entries) = scratch[..Self::floats(k)].split_at_mut(RUN);
        let (ranks, places) = entries.split_at_mut(entries.len() / 2);
        let [len, threshold, ..] = bytemuck::cast_slice_mut(header) else { unreachable!() };
        if is_new {
            (*len, *threshold) = (0, i32::MIN);
        }
        let (ranks, places) = (bytemuck::cast_slice_mut(ranks), bytemuck::cast_slice_mut(places));
        Self { k, len, threshold, ranks, places }
    }

    /// Offers the next scores of the stream, of which the first has the place `first`.
    pub fn offer(&mut self, backend: Backend, first: usize, scores: &[f32]) {
        backend.vectorize(
            #[inline(always)]
            || {
                let (runs, rest) = scores.as_chunks::<RUN>();
                for (run, scores) in runs.iter().enumerate() {
                    self.offer_run(first + run * RUN, scores);
                }
                self.offer_run(first + runs.len() * RUN, rest);
            },
        );
    }

    #[inline(always)]
    fn offer_run(&mut self, first: usize, scores: &[f32]) {
        if *self.len as usize + RUN > self.ranks.len() {
            self.drop_worst();
        }
        let (mut ranks, mut passed) = ([i32::MIN; RUN], 0u32);
        for (slot, &score) in ranks.iter_mut().zip(scores) {
            *slot = rank(score);
        }
        for (i, rank) in ranks.iter().enumerate() {
            passed |= u32::from(*rank > *self.threshold) << i;
        }
        let mut len = *self.len as usize;
        while passed != 0 {
            let i = passed.trailing_zeros() as usize;
            (self.ranks[len], self.places[len]) = (ranks[i], (first + i) as u32);
            len += 1;
            passed &= passed - 1;
        }
        *self.len = len as i32;
    }

    /// The places of the `k` best scores, or of all if there were no more, in ascending order.
    pub fn finish(mut self, backend: Backend) -> &'a [u32] {
        backend.vectorize(
            #[inline(always)]
            || self.drop_worst(),
        );
        &self.places[..*self.len as usize]
    }

    /// Leaves only the `k` best entries.
    #[inline(always)]
    fn drop_worst(&mut self) {
        let len = *self.len as usize;
        if len <= self.k {
            return;
        }
        let (ranks, places) = (&mut self.ranks[..len], &mut self.places[..len]);
        let (cut, mut ties) = cut(ranks, self.k);
        let mut kept = 0;
        for i in 0..len {
            let (rank, place) = (ranks[i], places[i]);
            (ranks[kept], places[kept]) = (rank, place);
            kept += usize::from(rank > cut);
            if rank == cut && ties > 0 {
                (kept, ties) = (kept + 1, ties - 1);
            }
        }
        (*self.len, *self.threshold) = (kept as i32, cut);
    }
}

/// The `k` best of `ranks` are those above the returned rank, and the returned number of its equals.
#[inline(always)]
fn cut(ranks: &[i32], k: usize) -> (i32, usize) {
    let (mut low, mut high) = (i32::MAX, i32::MIN);
    for &rank in ranks {
        (low, high) = (low.min(rank), high.max(rank));
    }
    // The `k`th best is in `low..=high`, and `above_high` ranks exceed `high`.
    let mut above_high = 0;
    while low < high && above_high < k {
        let (middle, mut above) = (((i64::from(low) + i64::from(high)) >> 1) as i32, 0u32);
        for &rank in ranks {
            above = above.wrapping_add(u32::from(rank > middle));
        }
        if above as usize > k {
            low = middle + 1;
        } else {
            (high, above_high) = (middle, above as usize);
        }
    }
    (high, k - above_high)
}
