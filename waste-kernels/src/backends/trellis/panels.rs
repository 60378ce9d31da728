//! Expanding trellis codes into panels.
//!
//! A panel has a word for each row side by side. The planes are transposed into that order before they
//! are decoded, while they are still a fraction of the size.

use super::expand::{Planes, Reader, Source};
use super::{Bytes, by_bits};
use crate::backends::layouts::Panel;
use crate::formats::trellis::MEMORY;
use crate::formats::{BLOCK, GROUP, Trellis};

/// The bytes of a plane that one panel takes.
const PANEL_BYTES: usize = GROUP / 8;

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
        let is_easy = Reader::<false>(m).easy_rows(top, PANEL_BYTES) >= height;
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
    // Part `p` of register `r` is row `top + 4p + r`. The coded planes start five rows earlier.
    let zero = s.repeat(0);
    let (mut coded, mut plain) = ([zero; MEMORY + 4], [[zero; 4]; 3]);
    if !CAREFUL {
        for (r, coded) in coded.iter_mut().enumerate() {
            let source = Source { above: MEMORY.saturating_sub(r), plane: 0 };
            // SAFETY: the caller vouches for the rows and the group.
            *coded = unsafe { gather(s, reader, top + r.saturating_sub(MEMORY), source, group) };
        }
    }
    for plane in 1..BITS {
        let mut rows = [zero; 4];
        for r in 0..4 {
            // SAFETY: the caller vouches for the rows and the group.
            rows[r] = unsafe { gather(s, reader, top + r, Source { above: 0, plane }, group) };
        }
        plain[plane - 1..].fill(s.transpose(rows));
    }
    let (mut low, mut high) = ([zero; 4], [zero; 4]);
    for r in 0..4 {
        // If a band starts within a part, its rows do not agree on what lies above them.
        Planes { low: low[r], high: high[r], .. } = Planes::read::<S, BITS>(
            s,
            #[inline(always)]
            |source| match CAREFUL {
                // SAFETY: the caller vouches for the rows and the group.
                true => unsafe { gather(s, reader, top + r, source, group) },
                false => coded[MEMORY + r - source.above],
            },
        );
    }
    let (low, high) = (s.transpose(low), s.transpose(high));
    for chunk in 0..4 {
        let plain = [plain[0][chunk], plain[1][chunk], plain[2][chunk]];
        let weights =
            s.expand_for_panel::<BITS>(Planes { low: low[chunk], high: high[chunk], plain });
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

/// Reads one group of a plane for `row` and for every fourth row after it, each into a part.
///
/// # Safety
/// As for [`strip`].
#[inline(always)]
unsafe fn gather<S: Bytes, const CAREFUL: bool>(
    s: S,
    reader: Reader<CAREFUL>,
    row: usize,
    source: Source,
    group: usize,
) -> S::B {
    s.join_parts(
        #[inline(always)]
        // SAFETY: the caller vouches for the rows and the group.
        |part| unsafe { reader.read(row + 4 * part, source, group * PANEL_BYTES) },
    )
}
