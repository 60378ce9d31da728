//! From the planes of a row to a byte for each weight.

use bytemuck::{Pod, bytes_of, bytes_of_mut};

use super::{Bytes, by_bits};
use crate::formats::Trellis;
use crate::formats::trellis::{BAND_ROWS, CHUNK, LEVEL_LIMIT, MEMORY, level, magnitudes};

/// Reads the planes of a matrix. Unless it is `CAREFUL`, it may be used only on
/// [easy rows](Reader::easy_rows).
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a, const CAREFUL: bool>(pub &'a Trellis<'a>);

impl<const CAREFUL: bool> Reader<'_, CAREFUL> {
    /// How many rows from `row` on are *easy*: they are in view, have five rows of their band above
    /// them, and can be read in steps of `width` bytes without leaving the matrix.
    #[inline(always)]
    pub fn easy_rows(self, row: usize, width: usize) -> usize {
        let (m, in_band) = (self.0, (self.0.first_row + row) % BAND_ROWS);
        let overrun = m.plane_bytes.next_multiple_of(width) - m.plane_bytes;
        let readable = m.values.len().saturating_sub(overrun) / m.row_bytes();
        let end = m.rows().min(readable.saturating_sub(m.first_row));
        if in_band < MEMORY { 0 } else { end.saturating_sub(row).min(BAND_ROWS - in_band) }
    }

    /// The bytes from `at` on of a plane of the row that is `above` rows above `row`. Those past the
    /// plane's end may be anything.
    ///
    /// # Safety
    /// Unless the reader is careful, `row` must be easy for steps of the size of `T`, and `at` such a
    /// step within the plane.
    #[inline(always)]
    pub unsafe fn read<T: Pod>(self, row: usize, Source { above, plane }: Source, at: usize) -> T {
        let m = self.0;
        let row = m.first_row + if CAREFUL { row.min(m.rows() - 1) } else { row };
        if CAREFUL && row % BAND_ROWS < above {
            return T::zeroed();
        }
        let start = (row - above) * m.row_bytes() + plane * m.plane_bytes + at;
        if CAREFUL && start + size_of::<T>() > m.values.len() {
            return padded(&m.values[start..]);
        }
        // SAFETY: the bytes lie within `values`, by the check above or by the caller's promise.
        unsafe { m.values.as_ptr().add(start).cast::<T>().read_unaligned() }
    }
}

#[cold]
fn padded<T: Pod>(bytes: &[u8]) -> T {
    let mut value = T::zeroed();
    bytes_of_mut(&mut value)[..bytes.len()].copy_from_slice(bytes);
    value
}

/// A plane of a weight's own row, or of one above it.
#[derive(Clone, Copy)]
pub(crate) struct Source {
    pub(super) above: usize,
    pub(super) plane: usize,
}

/// What decides the weights at some bytes of a row.
#[derive(Clone, Copy)]
pub(crate) struct Planes<B> {
    /// The low bit of each weight's subset.
    pub low: B,
    /// The high bit of each weight's subset.
    pub high: B,
    /// The planes of plain bits. A code of fewer than four bits repeats its last.
    pub plain: [B; 3],
}

impl<B: Pod> Planes<B> {
    /// Works out the subsets from the coded bits, as `formats::trellis::subset` does.
    #[inline(always)]
    pub fn read<S: Bytes<B = B>, const BITS: usize>(s: S, read: impl Fn(Source) -> B) -> Self {
        let coded = |above| Source { above, plane: 0 };
        let plain = |plane: usize| Source { above: 0, plane: plane.min(BITS - 1) };
        Self {
            low: read(coded(3)),
            high: s.xor(read(coded(0)), s.xor(read(coded(2)), read(coded(5)))),
            plain: [read(plain(1)), read(plain(2)), read(plain(3))],
        }
    }

    /// Does [`Bytes::expand`] with tables of 16 bytes.
    #[inline(always)]
    pub(super) fn expand<S: Bytes<B = B>, const BITS: usize>(self, s: S) -> [B; 8] {
        let (Self { mut low, mut high, plain }, tables) = (self, const { tables(BITS) });
        // Four bits are a sign and a magnitude, and negation reverses the order of the subsets.
        let mut signs = plain[2];
        if BITS == 4 {
            (low, high) = (s.xor(low, signs), s.xor(high, signs));
        }
        // These have the two subset bits of the even weights side by side, and of the odd ones.
        let swap = s.and(s.xor(s.halve(low), high), s.repeat(0x55));
        let subsets = [s.xor(low, s.double(swap)), s.xor(high, swap)];

        let mut weights = [swap; 8];
        for odd in 0..2 {
            // Each nibble now has a weight's subset in one half, and its plain bits in the other.
            let swap = s.and(s.xor(subsets[odd], plain[odd]), s.repeat(0x33));
            let indices = [s.xor(plain[odd], swap), s.xor(subsets[odd], swap)];
            for half in 0..2 {
                let (table, j) = (s.join_parts(|_| tables[odd][half]), 2 * half + odd);
                weights[j] = s.look_up(table, s.and(indices[half], s.repeat(15)));
                weights[j + 4] = s.look_up(table, s.high_nibbles(indices[half]));
            }
        }
        if BITS == 4 {
            for j in (0..8).rev() {
                weights[j] = s.xor(weights[j], s.unless_top_bit(LEVEL_LIMIT as u8, signs));
                signs = s.double(signs);
            }
        }
        weights
    }
}

/// The weight for each nibble, by the parity of the weight's bit and by the half of the nibble that has
/// its subset. For four bits it is the negative weight of that magnitude.
pub(crate) const fn tables(bits: usize) -> [[[u8; 16]; 2]; 2] {
    let (mut tables, mut i) = ([[[0; 16]; 2]; 2], 0);
    while i < 64 {
        let (odd, half, nibble) = (i / 32, i / 16 % 2, i % 16);
        let (subset, plain) =
            if half == 0 { (nibble % 4, nibble / 4) } else { (nibble / 4, nibble % 4) };
        let level = match bits {
            2 => level(bits, 4 * (plain >> odd & 1) + subset),
            3 => level(bits, 4 * plain + subset),
            _ => -magnitudes(bits)[4 * plain + subset],
        };
        tables[odd][half][nibble] = ((level + LEVEL_LIMIT) / 2) as u8;
        i += 1;
    }
    tables
}

/// Writes `(level + 63) / 2` for the rotated weights of `row`, from column `first` on. Both `first` and
/// the length of `out` are whole chunks.
#[inline(always)]
pub(crate) fn row_levels<S: Bytes>(s: S, m: &Trellis, row: usize, first: usize, out: &mut [u8]) {
    for (out, at) in out.chunks_mut(8 * S::WIDTH).zip((first / 8..).step_by(S::WIDTH)) {
        // SAFETY: the reader is careful.
        let read = |source| unsafe { Reader::<true>(m).read(row, source, at) };
        let weights = by_bits!(m, |BITS| s.expand::<BITS>(Planes::read::<S, BITS>(s, read)));
        for (word, chunk) in out.as_chunks_mut::<CHUNK>().0.iter_mut().enumerate() {
            for (run, weights) in chunk.as_chunks_mut::<4>().0.iter_mut().zip(&weights) {
                *run = bytes_of(weights).as_chunks().0[word];
            }
        }
    }
}
