//! Encoding the rows of an expert's matrix as RVQ indices and scales, in the container's layout.

use half::f16;

use super::search::STORED_STEP;
use super::{Beam, Code, Rvq, Vector};

/// How many rows form a block, in which their indices are interleaved.
pub const BLOCK_ROWS: usize = 64;

/// No weight is more than this many row scales from zero.
const LARGEST_WEIGHT: f32 = 4.5;

/// The number by which a row is divided before its vectors are encoded, or sampled for a fit. It is
/// the row's RMS, or more if that would leave an outlier beyond the reach of the codebooks. It is 0
/// for a row of zeros.
pub fn row_scale(row: &[Vector]) -> f32 {
    let (mut squares, mut largest) = ([0f32; 8], [0f32; 8]);
    for vector in row {
        for ((square, largest), &x) in squares.iter_mut().zip(&mut largest).zip(vector) {
            *square += x * x;
            *largest = if x.abs() > *largest { x.abs() } else { *largest };
        }
    }
    let rms = (squares.iter().sum::<f32>() / (8 * row.len()) as f32).sqrt();
    let scale = rms.max(largest.into_iter().fold(0.0, f32::max) / LARGEST_WEIGHT);
    if scale.is_normal() || scale.is_infinite() { scale } else { 0.0 }
}

impl Rvq {
    /// Encodes one block: up to 64 rows of finite weights. `indices` takes the whole block at
    /// `index_bits` (6 or 8) a stage, and `scales` a little-endian f16 per row. A row too large for
    /// f16 gets a scale that is not finite.
    ///
    /// `importance` has a positive number per column: the weight of its squared error against the
    /// other columns of its vector. Vectors in which it varies take a second search.
    ///
    /// # Panics
    /// If the lengths disagree.
    pub fn encode_block(
        &self,
        beam: Beam,
        weights: &[f32],
        importance: &[f32],
        index_bits: usize,
        indices: &mut [u8],
        scales: &mut [u8],
    ) {
        let cols = importance.len();
        let (vectors, bytes) = (cols / 8, self.books.len() * index_bits / 8);
        assert!(cols.is_multiple_of(8) && self.books[0].len() <= 1 << index_bits);
        assert!(scales.len() <= 2 * BLOCK_ROWS && weights.len() == scales.len() / 2 * cols);
        assert_eq!(indices.len(), BLOCK_ROWS * vectors * bytes);
        indices.fill(0);
        let mut store = |row: usize, position: usize, code: &Code| {
            let stored = &mut indices[(position * BLOCK_ROWS + row) * bytes..][..bytes];
            self.pack(*code, index_bits, stored);
        };

        let (rows, scales) = (weights.as_chunks().0.chunks(vectors), scales.as_chunks_mut().0);
        let mut codes = vec![Code::default(); vectors];
        for (number, (row, scale)) in rows.clone().zip(&mut *scales).enumerate() {
            *scale = f16::from_f32(self.encode_row(beam, row, &mut codes)).to_le_bytes();
            codes.iter().enumerate().for_each(|(position, code)| store(number, position, code));
        }

        // Search again where the columns differ in importance. This uses the scales as they were
        // stored, so that no later rounding moves an important weight.
        codes.resize(scales.len(), Code::default());
        let uneven = |(_, w): &(usize, &Vector)| w.iter().any(|&other| other != w[0]);
        for (position, importance) in importance.as_chunks().0.iter().enumerate().filter(uneven) {
            let target = |(row, &scale): (&[Vector], &[u8; 2])| {
                let scale = f16::from_le_bytes(scale).to_f32() * STORED_STEP / self.step;
                if scale.is_normal() { row[position].map(|w| w / scale) } else { [0.0; 8] }
            };
            let targets: Vec<Vector> = rows.clone().zip(&*scales).map(target).collect();
            self.weighted(importance).search(Beam::Wide, &targets, &mut codes);
            codes.iter().enumerate().for_each(|(row, code)| store(row, position, code));
        }
    }

    /// Writes a code's indices, the first stage's in the lowest bits.
    #[inline]
    pub(super) fn pack(&self, code: Code, index_bits: usize, stored: &mut [u8]) {
        let stages = code[..self.books.len()].iter().rev();
        let packed = stages.fold(0, |packed, &k| packed << index_bits | u64::from(k));
        for (i, byte) in stored.iter_mut().enumerate() {
            *byte = (packed >> (8 * i)) as u8;
        }
    }

    /// Finds the codes of one row, and returns the scale to store with them.
    fn encode_row(&self, beam: Beam, row: &[Vector], codes: &mut [Code]) -> f32 {
        let scale = row_scale(row);
        if scale == 0.0 || scale.is_infinite() {
            codes.fill(Code::default());
            return scale;
        }
        self.search_scaled(beam, scale, row, codes);
        let (mut energy, mut overlap) = ([0f32; 8], [0f32; 8]);
        let inverse = scale.recip();
        for (vector, &code) in row.iter().zip(&*codes) {
            let steps = self.steps(code);
            for j in 0..8 {
                let x = vector[j] * inverse;
                energy[j] += x * x;
                overlap[j] += x * f32::from(steps[j]);
            }
        }
        // The nearest code is shorter than its target, which would shrink every product. The step
        // ⟨w, w⟩ / ⟨w, ŵ⟩ restores the row's gain along itself. The bounds matter only for a row
        // that the codebooks cannot follow at all.
        let step = energy.iter().sum::<f32>() / overlap.iter().sum::<f32>();
        let step = if step > 0.0 { step.min(2.0 * self.step) } else { self.step };
        scale * step / STORED_STEP
    }
}
