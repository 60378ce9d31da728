//! Expanding trellis codes into panels.
//!
//! A panel has a word for each row side by side. The planes are transposed into that order before they
//! are decoded, while they are still a fraction of the size.

use super::expand::{Planes, Reader};
use super::{Bytes, by_bits};
use crate::backends::layouts::Panel;
use crate::formats::{BLOCK, GROUP, Trellis};
use crate::memory::prefetch;

/// The bytes of a plane that one panel takes.
const PANEL_BYTES: usize = GROUP / 8;
/// How many rows ahead codes are prefetched. The hardware prefetcher misses streams this short.
const PREFETCH_ROWS: usize = 16;

/// Expands the first 64 rows, from column group `first` on, and leaves the panels' scales to the
/// caller. Rows and columns past the end of the matrix may hold any level.
#[inline(always)]
pub(crate) fn pack<S: Bytes>(s: S, m: &Trellis, first: usize, panels: &mut [Panel]) {
    assert!((first + panels.len() - 1) * PANEL_BYTES < m.plane_bytes);
    by_bits!(m, |BITS| s.run(
        #[inline(always)]
        || strips::<S, BITS>(s, m, first, panels)
    ));
}

#[inline(always)]
fn strips<S: Bytes, const BITS: usize>(s: S, m: &Trellis, first: usize, panels: &mut [Panel]) {
    let (m, height) = (&Trellis { bits: BITS, ..*m }, S::WIDTH / 4);
    for top in (0..m.rows().min(BLOCK)).step_by(height) {
        let ahead = (m.first_row + top + PREFETCH_ROWS) * m.row_bytes() + first * PANEL_BYTES;
        for plane in 0..height * BITS {
            prefetch(m.values, ahead + plane * m.plane_bytes + panels.len() * PANEL_BYTES - 1);
        }
        let is_easy = Reader::<false>(m).is_easy(top..top + height, PANEL_BYTES);
        for (panel, group) in panels.iter_mut().zip(first..) {
            // SAFETY: the hasty reader gets only easy rows, and `pack` has checked the groups.
            unsafe {
                match is_easy {
                    true => strip::<S, BITS, false>(s, Reader(m), top, group, panel),
                    false => strip::<S, BITS, true>(s, Reader(m), top, group, panel),
                }
            }
        }
    }
}

/// Expands one group of as many rows, from `top` on, as a register has words.
///
/// # Safety
/// `reader` must suit those rows, and the group must start within a plane.
#[inline(always)]
unsafe fn strip<S: Bytes, const BITS: usize, const CAREFUL: bool>(
    s: S,
    reader: Reader<CAREFUL>,
    top: usize,
    group: usize,
    panel: &mut Panel,
) {
    let zero = s.repeat(0);
    let (mut low, mut high, mut plain) = ([zero; 4], [zero; 4], [[zero; 4]; 3]);
    for r in 0..4 {
        let planes = Planes::read::<S, BITS>(
            s,
            #[inline(always)]
            |source| {
                // SAFETY: the caller vouches for the rows and the group.
                s.join_parts(
                    #[inline(always)]
                    |part| unsafe { reader.read(top + 4 * part + r, source, group * PANEL_BYTES) },
                )
            },
        );
        (low[r], high[r]) = (planes.low, planes.high);
        [plain[0][r], plain[1][r], plain[2][r]] = planes.plain;
    }
    let (low, high) = (s.transpose(low), s.transpose(high));
    let plain = [s.transpose(plain[0]), s.transpose(plain[1]), s.transpose(plain[2])];
    for chunk in 0..4 {
        let plain = [plain[0][chunk], plain[1][chunk], plain[2][chunk]];
        let weights = Planes { low: low[chunk], high: high[chunk], plain }.expand::<S, BITS>(s);
        for pair in 0..4 {
            s.store_runs(
                [weights[2 * pair], weights[2 * pair + 1]],
                panel,
                top,
                8 * chunk + 2 * pair,
            );
        }
    }
}
