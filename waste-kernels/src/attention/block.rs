//! Rounding the keys and values of a block, so that no sum of their products leaves an `i32`.

use bytemuck::cast_slice_mut;

use super::{KEYS, TileShape};
use crate::backends::pairs::{Pairs, TOP_WEIGHT};
use crate::math::peak;
use crate::memory::{LINE, prefetch_all};
use crate::ops::KvBlock;
use crate::ops::kv_rows::widen_row;

/// How many channels of a key or a query fill a line. Channels `i` and `i + 16` form a pair.
pub(super) const CHUNK: usize = 2 * LINE;
/// The Euclidean length of a rounded key or query. Each channel then fits an `i16`, and no dot
/// product is much above 2³⁰, whichever channels are large.
const LENGTH: f32 = 32_767.0;
/// What a value's power of two is rounded to.
pub(super) const VALUE_LEVELS: f32 = 4095.0;
/// The exponents of those powers. A smaller one could make a key's weight vanish from the softmax.
const EXPONENTS: [i32; 2] = [-32, 126];

const _: () = assert!(KEYS as f32 * TOP_WEIGHT * VALUE_LEVELS < i32::MAX as f32);

/// The rounded keys and values of a block.
///
/// Each value is divided by a power of two of its own, and the exponent is added to its key's scores.
/// The weights of the softmax then carry the values' scales, so a key that takes most of the weight
/// but has a tiny value, as the first token often does, does not blur the weights of the others.
pub(super) struct Block<'a, S: Pairs, const M: usize> {
    pub shape: TileShape,
    /// The position at which the block starts.
    pub start: usize,
    /// The keys, by group of `M` and then by chunk.
    pub keys: &'a mut [[S::Line; M]],
    /// The values, by run of 16 channels and then by pair of positions.
    pub values: &'a mut [[S::Line; KEYS / 2]],
    /// The factor from a rounded key back to the key. It is NaN if the key or its value is not finite.
    pub steps: [f32; KEYS],
    /// The exponent of each value's power of two, and the inverse of that power.
    pub exponents: [f32; KEYS],
    pub inverses: [f32; KEYS],
}

impl<'a, S: Pairs, const M: usize> Block<'a, S, M> {
    /// The block that `position` lies in.
    #[inline(always)]
    pub fn new(
        shape: TileShape,
        position: usize,
        keys: &'a mut [f32],
        values: &'a mut [f32],
    ) -> Self {
        Self {
            shape,
            start: position / KEYS * KEYS,
            keys: cast_slice_mut::<_, S::Line>(keys).as_chunks_mut().0,
            values: cast_slice_mut::<_, S::Line>(values).as_chunks_mut().0,
            steps: [0.0; KEYS],
            exponents: [0.0; KEYS],
            inverses: [0.0; KEYS],
        }
    }

    /// Rounds the stored rows, which start at the block's key `first`, and fills their groups up with
    /// zeros. `rows` has room for two.
    #[inline(always)]
    pub fn round(&mut self, s: S, first: usize, stored: KvBlock, rows: &mut [f32]) {
        let KvBlock { bits, width, rows: [keys, values], next } = stored;
        let (bytes, chunks) = (bits.row_bytes(width), self.shape.key_chunks());
        let present = first..first + keys.len() / bytes;
        assert!(present.end <= KEYS, "the rows lie in one block");
        let (even, odd) = rows.split_at_mut(chunks * CHUNK);
        let mut ahead = next.map(|rows| rows.chunks(rows.len().div_ceil(KEYS / 2).max(1)));

        for pair in present.start / M * M / 2..present.end.next_multiple_of(M) / 2 {
            for rows in &mut ahead {
                prefetch_all(rows.next().unwrap_or_default());
            }
            for half in 0..2 {
                let (key, row) = (2 * pair + half, if half == 0 { &mut *even } else { &mut *odd });
                let place = present.contains(&key).then(|| (key - first) * bytes);
                match place {
                    Some(at) => widen_row(s, bits, &keys[at..][..bytes], &mut row[..width]),
                    None => row.fill(0.0),
                }
                let lines = &mut self.keys[key / M * chunks..][..chunks];
                self.steps[key] = round_by_length(
                    s,
                    row,
                    #[inline(always)]
                    |chunk, line| lines[chunk][key % M] = line,
                );
                if let Some(at) = place.filter(|_| !std::ptr::eq(keys, values)) {
                    widen_row(s, bits, &values[at..][..bytes], &mut row[..width]);
                }
                self.find_power(key, &mut row[..self.shape.value_width]);
            }
            let a = s.splat(VALUE_LEVELS * self.inverses[2 * pair]);
            let b = s.splat(VALUE_LEVELS * self.inverses[2 * pair + 1]);
            let runs = even.as_chunks().0.iter().zip(odd.as_chunks().0);
            for (lines, (even, odd)) in self.values.iter_mut().zip(runs) {
                lines[pair] = s.pair(s.mul(s.load(even), a), s.mul(s.load(odd), b));
            }
        }
    }

    /// Finds the least power of two above a value's magnitudes. A value that is not finite passes that
    /// on to its key, where the mask keeps it from the queries that do not see it.
    #[inline(always)]
    fn find_power(&mut self, key: usize, value: &mut [f32]) {
        let exponent = (peak(value).to_bits() >> 23) as i32 - 126;
        if exponent > EXPONENTS[1] {
            value.fill(0.0);
            self.steps[key] = f32::NAN;
        }
        let exponent = exponent.clamp(EXPONENTS[0], EXPONENTS[1]);
        self.exponents[key] = exponent as f32;
        self.inverses[key] = f32::from_bits(((127 - exponent) as u32) << 23);
    }
}

/// Scales a key or a query of whole chunks to [`LENGTH`], and passes each chunk's number and line to
/// `put`. Returns the factor that undoes the scaling, or NaN if the length is not finite.
#[inline(always)]
pub(super) fn round_by_length<S: Pairs>(
    s: S,
    row: &[f32],
    mut put: impl FnMut(usize, S::Line),
) -> f32 {
    let chunks = row.as_chunks::<LINE>().0.as_chunks::<2>().0;
    // Starting above zero makes up for squares that underflow.
    let mut squares = [s.splat(1e-32); 2];
    for chunk in chunks {
        for half in 0..2 {
            let x = s.load(&chunk[half]);
            squares[half] = s.mul_add(x, x, squares[half]);
        }
    }
    let length = s.sum(s.add(squares[0], squares[1])).sqrt();
    let factor = s.splat(LENGTH / length);
    for (number, [a, b]) in chunks.iter().enumerate() {
        put(number, s.pair(s.mul(s.load(a), factor), s.mul(s.load(b), factor)));
    }
    if length.is_finite() { length * (1.0 / LENGTH) } else { f32::NAN }
}
