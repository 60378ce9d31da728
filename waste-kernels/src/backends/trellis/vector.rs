//! The product of one or two tokens and trellis codes as they are stored.

use bytemuck::Zeroable;

use super::expand::{Planes, Reader};
use super::{Accumulator, Bytes, by_bits};
use crate::backends::layouts::TrellisLanes;
use crate::formats::Trellis;
use crate::memory::prefetch;

/// How far past the end of the present row the codes are prefetched.
const PREFETCH_BYTES: usize = 2048;

/// Writes each row's sum over the lanes of `scale · Σ x · (level − 1) / 2`.
#[inline(always)]
pub(crate) fn product<S: Bytes, A: Accumulator<S::B>, const T: usize>(
    s: S,
    accumulator: A,
    m: &Trellis,
    x: [&[TrellisLanes]; T],
    out: [&mut [f32]; T],
) {
    assert!(x.iter().all(|x| 64 * x.len() >= m.plane_bytes));
    by_bits!(m, |BITS| s.run(
        #[inline(always)]
        || rows::<S, A, BITS, T>(s, accumulator, m, x, out)
    ));
}

#[inline(always)]
fn rows<S: Bytes, A: Accumulator<S::B>, const BITS: usize, const T: usize>(
    s: S,
    accumulator: A,
    m: &Trellis,
    x: [&[TrellisLanes]; T],
    out: [&mut [f32]; T],
) {
    // A copy lets the compiler keep the sizes in registers while it writes the outputs.
    let m = &Trellis { bits: BITS, ..*m };
    for row in 0..m.rows() {
        // SAFETY: the hasty reader gets only easy rows, and `product` has checked the tokens' lengths.
        let sums = unsafe {
            match Reader::<false>(m).is_easy(row..row + 1, S::WIDTH) {
                true => row_sums::<S, A, BITS, T, false>(s, accumulator, Reader(m), row, x),
                false => row_sums::<S, A, BITS, T, true>(s, accumulator, Reader(m), row, x),
            }
        };
        for t in 0..T {
            out[t][row] = accumulator.total(sums[t]);
        }
    }
}

/// # Safety
/// `reader` must suit `row`, and each token must cover a whole plane.
#[inline(always)]
unsafe fn row_sums<
    S: Bytes,
    A: Accumulator<S::B>,
    const BITS: usize,
    const T: usize,
    const CAREFUL: bool,
>(
    s: S,
    accumulator: A,
    reader: Reader<CAREFUL>,
    row: usize,
    x: [&[TrellisLanes]; T],
) -> [A::Sums; T] {
    let (m, mut sums) = (reader.0, [A::Sums::zeroed(); T]);
    let ahead = (m.first_row + row + 1) * m.row_bytes() + PREFETCH_BYTES;
    for line in 0..m.plane_bytes.div_ceil(64) {
        for plane in 0..BITS {
            prefetch(m.values, ahead + 64 * (BITS * line + plane));
        }
        for step in 0..64 / S::WIDTH {
            let at = 64 * line + step * S::WIDTH;
            if step > 0 && at >= m.plane_bytes {
                break;
            }
            // SAFETY: `at` is a step within the plane, and the caller vouches for the row.
            let read = |source| unsafe { reader.read(row, source, at) };
            let weights = Planes::read::<S, BITS>(s, read).expand::<S, BITS>(s);
            for t in 0..T {
                // SAFETY: the token covers the plane.
                let lanes = unsafe { x[t].get_unchecked(line) };
                sums[t] = accumulator.add_lanes(sums[t], &weights, lanes, step * S::WIDTH);
            }
        }
    }
    sums
}
