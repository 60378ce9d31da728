//! The encoder of the trellis format.

mod viterbi;

use half::f16;

use self::viterbi::{LANES, Lanes, UNITS, Viterbi};
use super::round_to_int;
use crate::backends::{Backend, dispatch};
use crate::formats::trellis::{BAND_ROWS, CHUNK, LEVEL_UNIT};
use crate::ops::rotation::{SPAN, rotate};

/// How many levels' units one standard deviation of a row spans, for codes of 2, 3 and 4 bits.
const SPREADS: [f32; 3] = [27.3, 25.2, 19.5];
/// The nearest levels are a little shorter than their targets. These factors make up for it on average.
const GAINS: [f32; 3] = [1.091, 1.023, 1.006];

/// Encodes rows in the trellis format. Every back end gives the same bytes.
///
/// A matrix is encoded in bands of [`BAND_ROWS`] rows, which are independent of each other.
#[derive(Clone, Copy, Debug)]
pub struct Trellis {
    backend: Backend,
    bits: usize,
}

/// Calls a method of [`Viterbi`] or a function with the bits of a code as its constant.
macro_rules! with_bits {
    ($bits:expr, $($function:ident).+($($argument:expr),*)) => {
        match $bits {
            2 => $($function).+::<2>($($argument),*),
            3 => $($function).+::<3>($($argument),*),
            _ => $($function).+::<4>($($argument),*),
        }
    };
}

impl Trellis {
    /// A row is rotated this many columns at a time, each such run on its own.
    pub const ROTATION_BLOCK: usize = SPAN;

    /// An encoder for codes of 2, 3 or 4 `bits`.
    pub fn new(backend: Backend, bits: u32) -> Self {
        assert!((2..=4).contains(&bits), "a trellis code has 2, 3 or 4 bits, not {bits}");
        Self { backend, bits: bits as usize }
    }

    /// The number of columns that a row of `cols` weights has once it is rotated.
    pub fn rotated_cols(cols: usize) -> usize {
        cols.next_multiple_of(CHUNK)
    }

    /// Rotates a row of weights, or an input, into `out`, which has [`rotated_cols`](Self::rotated_cols).
    ///
    /// If the matrix has column scales, first divide its weights by them, and multiply its inputs.
    pub fn rotate(&self, row: &[f32], out: &mut [f32]) {
        assert_eq!(out.len(), Self::rotated_cols(row.len()));
        dispatch!(self.backend, |isa| {
            for (span, out) in row.chunks(SPAN).zip(out.chunks_mut(SPAN)) {
                rotate(isa, span, &[], out);
            }
        });
    }

    /// The scale to store for a rotated row whose codes are yet to be chosen.
    pub fn row_scale(&self, rotated: &[f32]) -> f32 {
        self.search_scale(rotated) * GAINS[self.bits - 2]
    }

    /// The scale that spreads the levels over a rotated row.
    fn search_scale(&self, rotated: &[f32]) -> f32 {
        let energy = dispatch!(self.backend, |_isa| energy(rotated));
        (energy / rotated.len() as f32).sqrt() / (SPREADS[self.bits - 2] * LEVEL_UNIT)
    }

    /// Encodes one band, so that its weights are as close as they can be. `read_row` gives each row of
    /// `cols` weights in turn. `values` and `scales` get the codes and an f16 for each row.
    pub fn encode_band<E>(
        &self,
        cols: usize,
        mut read_row: impl FnMut(usize) -> Result<Vec<f32>, E>,
        values: &mut [u8],
        scales: &mut [u8],
    ) -> Result<(), E> {
        let mut band = Band::new(*self, scales.len() / 2, cols);
        for row in 0..band.rows {
            band.add_row(&read_row(row)?);
        }
        band.encode(values, scales);
        Ok(())
    }

    /// An encoder that takes the columns of at most 32 bands one at a time, as error feedback needs.
    /// `row_scales` has the [`row_scale`](Self::row_scale) of each row, as it will be stored.
    pub fn by_columns(&self, row_scales: Vec<f32>, rotated_cols: usize) -> TrellisColumns {
        assert!(row_scales.len() <= LANES * BAND_ROWS && rotated_cols.is_multiple_of(CHUNK));
        let codes = vec![0; row_scales.len() * rotated_cols];
        TrellisColumns { encoder: *self, row_scales, codes, viterbi: Viterbi::new() }
    }
}

/// The rows of one band, as targets of the search.
struct Band {
    encoder: Trellis,
    rows: usize,
    /// Strips of one chunk's columns. Each has one spare row, so that strips do not evict each other.
    strips: Vec<Lanes<i16>>,
    search_scales: Vec<f32>,
    /// The latest row.
    rotated: Vec<f32>,
}

impl Band {
    fn new(encoder: Trellis, rows: usize, cols: usize) -> Self {
        assert!(rows <= BAND_ROWS);
        let cols = Trellis::rotated_cols(cols);
        let strips = bytemuck::zeroed_vec((rows + 1) * cols / LANES);
        Self { encoder, rows, strips, search_scales: Vec::new(), rotated: vec![0.0; cols] }
    }

    fn add_row(&mut self, weights: &[f32]) {
        let Self { encoder, rows, strips, search_scales, rotated } = self;
        encoder.rotate(weights, rotated);
        let (row, scale) = (search_scales.len(), encoder.search_scale(rotated));
        search_scales.push(scale);
        let factor = target_factor(scale);
        dispatch!(encoder.backend, |_isa| {
            for (strip, weights) in
                strips.chunks_exact_mut(*rows + 1).zip(rotated.as_chunks::<LANES>().0)
            {
                let mut targets = [0; LANES];
                for i in 0..LANES {
                    targets[i] = target(weights[i], factor);
                }
                strip[row] = targets;
            }
        });
    }

    fn encode(&self, values: &mut [u8], scales: &mut [u8]) {
        let (Trellis { backend, bits }, cols) = (self.encoder, self.rotated.len());
        assert_eq!(values.len(), self.rows * cols * bits / 8);
        let mut dots = vec![0.0; self.rows];
        dispatch!(backend, |_isa| with_bits!(bits, encode_strips(&self.strips, &mut dots, values)));

        // Each scale becomes ⟨v, v⟩ / ⟨v, levels⟩, so that products do not shrink.
        let spread = SPREADS[bits - 2] * f32::from(UNITS);
        let energy = cols as f32 * spread * spread;
        let rows = scales.as_chunks_mut().0.iter_mut().zip(&self.search_scales).zip(dots);
        for ((stored, &scale), dot) in rows {
            *stored =
                f16::from_f32(if dot > 0.0 { scale * energy / dot } else { scale }).to_le_bytes();
        }
    }
}

/// Some bands that are being encoded column by column.
pub struct TrellisColumns {
    encoder: Trellis,
    row_scales: Vec<f32>,
    /// The code of each weight, by column and then by row.
    codes: Vec<u8>,
    viterbi: Box<Viterbi>,
}

impl TrellisColumns {
    /// Chooses the codes of a rotated column, and replaces each of its `targets` by what they stand for.
    pub fn round(&mut self, col: usize, targets: &mut [f32]) {
        let Self { encoder: Trellis { backend, bits }, row_scales, codes, viterbi } = self;
        let (rows, mut lanes) = (row_scales.len(), [[0; LANES]; BAND_ROWS]);
        assert_eq!(targets.len(), rows);
        for row in 0..rows {
            let factor = target_factor(row_scales[row] / GAINS[*bits - 2]);
            lanes[row % BAND_ROWS][row / BAND_ROWS] = target(targets[row], factor);
        }
        let (codes, lanes) = (&mut codes[col * rows..][..rows], &lanes[..rows.min(BAND_ROWS)]);
        dispatch!(*backend, |_isa| with_bits!(
            *bits,
            viterbi.search(lanes, |first, choices| {
                for (band, row) in (first..rows).step_by(BAND_ROWS).enumerate() {
                    let level = f32::from(choices.levels[band] / UNITS);
                    (codes[row], targets[row]) =
                        (choices.codes[band], level * LEVEL_UNIT * row_scales[row]);
                }
            })
        ));
    }

    /// Writes the codes of all rows. The caller stores their scales.
    pub fn store(&self, values: &mut [u8]) {
        let (rows, bits) = (self.row_scales.len(), self.encoder.bits);
        assert_eq!(8 * values.len(), self.codes.len() * bits);
        let row_bytes = values.len() / rows;
        for (chunk, columns) in self.codes.chunks(CHUNK * rows).enumerate() {
            for (row, values) in values.chunks_mut(row_bytes).enumerate() {
                let codes = std::array::from_fn(|col| columns[col * rows + row]);
                with_bits!(bits, store_chunk(&codes, chunk, values));
            }
        }
    }
}

/// The sum of squares, in an order that is the same on every back end.
#[inline(always)]
fn energy(rotated: &[f32]) -> f32 {
    let mut sums = [0.0; CHUNK];
    for chunk in rotated.as_chunks::<CHUNK>().0 {
        for i in 0..CHUNK {
            sums[i] += chunk[i] * chunk[i];
        }
    }
    sums.iter().sum()
}

/// The factor that turns the weights of a row into targets of the search.
fn target_factor(row_scale: f32) -> f32 {
    if row_scale.is_normal() { f32::from(UNITS) / (row_scale * LEVEL_UNIT) } else { 0.0 }
}

#[inline(always)]
fn target(weight: f32, factor: f32) -> i16 {
    // No weight is more than √cols standard deviations, so only a very wide row can reach the limit.
    const LIMIT: f32 = i16::MAX as f32;
    let target = weight * factor;
    let target = if target < LIMIT { target } else { LIMIT };
    round_to_int(if target > -LIMIT { target } else { -LIMIT }) as i16
}

/// Encodes the strips of a band, and adds the products of each row's targets and levels to its `dots`.
#[inline(always)]
fn encode_strips<const BITS: usize>(strips: &[Lanes<i16>], dots: &mut [f32], values: &mut [u8]) {
    let (rows, mut viterbi) = (dots.len(), Viterbi::new());
    let row_bytes = values.len() / rows;
    for (chunk, strip) in strips.chunks(rows + 1).enumerate() {
        viterbi.search::<BITS>(
            &strip[..rows],
            #[inline(always)]
            |row, choices| {
                let mut dot = 0i32;
                for (&target, &level) in strip[row].iter().zip(&choices.levels) {
                    dot = dot.wrapping_add(i32::from(target) * i32::from(level));
                }
                dots[row] += dot as f32;
                store_chunk::<BITS>(
                    &choices.codes,
                    chunk,
                    &mut values[row * row_bytes..][..row_bytes],
                );
            },
        );
    }
}

/// Writes the bits of one chunk into the planes of a row. The `codes` are as the search gives them.
#[inline(always)]
fn store_chunk<const BITS: usize>(codes: &[u8; CHUNK], chunk: usize, row: &mut [u8]) {
    const ONES: u32 = 0x0101_0101;
    let mut planes = [0; 4];
    for (j, &run) in codes.as_chunks::<4>().0.iter().enumerate() {
        let run = u32::from_le_bytes(run);
        planes[0] |= (run & ONES) << j;
        // A negative level of four bits is stored by its magnitude, which counts from the other end.
        let negative = if BITS == 4 { !run >> 3 & ONES } else { 0 };
        let plain = (run >> 1 ^ negative ^ negative << 1) & (3 * ONES);
        if BITS == 2 {
            planes[1] |= (plain & ONES) << (j ^ 2);
        } else {
            let (pair, is_odd) = (plain << ((j & 6) ^ 2), j % 2 == 1);
            planes[1] |= if is_odd { 0 } else { pair };
            planes[2] |= if is_odd { pair } else { 0 };
            planes[3] |= negative << j;
        }
    }
    let plane_bytes = row.len() / BITS;
    for plane in 0..BITS {
        row[plane * plane_bytes + 4 * chunk..][..4].copy_from_slice(&planes[plane].to_le_bytes());
    }
}
