//! The product of one or two tokens and trellis codes as they are stored.

use bytemuck::Zeroable;

use super::expand::{Planes, Reader};
use super::{Accumulator, Bytes, by_bits};
use crate::backends::layouts::TrellisLanes;
use crate::formats::Trellis;
use crate::memory::stream;

/// The rows whose sums are added up together.
pub(crate) const ROWS: usize = 4;
/// The rows whose sums are held until then.
const BATCH: usize = 8 * ROWS;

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
    let mut sums = [[A::Sums::zeroed(); T]; BATCH];
    for top in (0..m.rows()).step_by(BATCH) {
        let (end, mut row) = (m.rows().min(top + BATCH), top);
        while row < end {
            let easy = Reader::<false>(m).easy_rows(row, S::WIDTH).min(end - row);
            let sums = &mut sums[row - top..][..easy.max(1)];
            // SAFETY: the hasty reader gets only easy rows, and `product` has checked the tokens'
            // lengths.
            unsafe {
                match easy {
                    0 => row_sums::<S, A, BITS, T, true>(s, accumulator, Reader(m), row, x, sums),
                    _ => row_sums::<S, A, BITS, T, false>(s, accumulator, Reader(m), row, x, sums),
                }
            }
            row += sums.len();
        }
        for t in 0..T {
            for (out, sums) in out[t][top..end].chunks_mut(ROWS).zip(sums.as_chunks::<ROWS>().0) {
                let totals = accumulator.totals([sums[0][t], sums[1][t], sums[2][t], sums[3][t]]);
                match out.as_mut_array() {
                    Some(whole) => *whole = totals,
                    None => out.copy_from_slice(&totals[..out.len()]),
                }
            }
        }
    }
}

/// Writes the sums of the rows from `top` on, lane by lane.
///
/// # Safety
/// `reader` must suit those rows, and each token must cover a whole plane.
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
    top: usize,
    x: [&[TrellisLanes]; T],
    out: &mut [[A::Sums; T]],
) {
    let m = reader.0;
    for (out, row) in out.iter_mut().zip(top..) {
        let (ahead, mut sums) = ((m.first_row + row + 1) * m.row_bytes(), [A::Sums::zeroed(); T]);
        for line in 0..m.plane_bytes.div_ceil(64) {
            for plane in 0..BITS {
                stream(m.values, ahead + 64 * (BITS * line + plane));
            }
            for step in 0..64 / S::WIDTH {
                let at = 64 * line + step * S::WIDTH;
                if step > 0 && at >= m.plane_bytes {
                    break;
                }
                // SAFETY: `at` is a step within the plane, and the caller vouches for the row.
                let read = |source| unsafe { reader.read(row, source, at) };
                let weights = s.expand::<BITS>(Planes::read::<S, BITS>(s, read));
                for t in 0..T {
                    // SAFETY: the token covers the plane.
                    let lanes = unsafe { x[t].get_unchecked(line) };
                    sums[t] = accumulator.add_lanes(sums[t], &weights, lanes, step * S::WIDTH);
                }
            }
        }
        *out = sums;
    }
}
