//! Encoding rows one vector position at a time, so that a caller can feed each position's error
//! into the targets of the later ones.

use half::f16;

use super::search::STORED_STEP;
use super::{BLOCK_ROWS, Beam, Code, Rvq, Vector, row_scale};

/// About how many vectors are sampled to estimate the gain.
const GAIN_SAMPLES: usize = 512;
/// The columns of a vector are searched as equals if their importances differ by less than this
/// ratio.
const EVEN_RATIO: f32 = 1.5;
/// Importances are limited to this ratio. Past it, the search would round the lesser column to
/// zero.
const MAX_IMPORTANCE_RATIO: f32 = 128.0;

/// An encoder for whole blocks of rows whose scales are already fixed. [`Rvq::position_encoder`]
/// makes it.
#[derive(Debug)]
pub struct Positions<'a> {
    rvq: &'a Rvq,
    beam: Beam,
    index_bits: usize,
    indices: &'a mut [u8],
    positions: usize,
    /// For each row, the weight that one step of the codebooks' grid decodes to.
    steps: Vec<f32>,
    /// The factor by which decoded vectors are lengthened, because the nearest code is on average
    /// shorter than its target.
    gain: f32,
}

impl Rvq {
    /// Writes the `scales` of some rows of `cols` finite weights, and prepares to write their
    /// `indices`. Both are as in [`encode_block`](Self::encode_block), for any number of blocks.
    ///
    /// # Panics
    /// If the lengths disagree.
    pub fn position_encoder<'a>(
        &'a self,
        beam: Beam,
        weights: &[f32],
        cols: usize,
        index_bits: usize,
        indices: &'a mut [u8],
        scales: &mut [u8],
    ) -> Positions<'a> {
        let (vectors, positions, rows) = (weights.as_chunks().0, cols / 8, scales.len() / 2);
        let bytes = self.books.len() * index_bits / 8;
        assert_eq!(vectors.len(), rows * positions);
        assert_eq!(indices.len(), rows.next_multiple_of(BLOCK_ROWS) * positions * bytes);
        indices.fill(0);

        let sizes: Vec<f32> = vectors.chunks(positions).map(row_scale).collect();
        let picks = (0..vectors.len()).step_by((vectors.len() / GAIN_SAMPLES) | 1);
        let picks = picks.filter(|pick| sizes[pick / positions].is_normal());
        let samples: Vec<_> = picks.map(|i| vectors[i].map(|w| w / sizes[i / positions])).collect();
        let gain = self.gain(beam, &samples);

        let step = |(size, stored): (f32, &mut [u8; 2])| {
            let scale = f16::from_f32(size * gain * self.step / STORED_STEP);
            *stored = scale.to_le_bytes();
            scale.to_f32() * STORED_STEP
        };
        let steps = sizes.into_iter().zip(scales.as_chunks_mut().0).map(step).collect();
        Positions { rvq: self, beam, index_bits, indices, positions, steps, gain }
    }

    /// Calls [`position_encoder`](Self::position_encoder), with the weights and their width as a pair.
    #[deprecated = "use `position_encoder`"]
    pub fn by_position<'a>(
        &'a self,
        beam: Beam,
        (weights, cols): (&[f32], usize),
        index_bits: usize,
        indices: &'a mut [u8],
        scales: &mut [u8],
    ) -> Positions<'a> {
        self.position_encoder(beam, weights, cols, index_bits, indices, scales)
    }

    /// `⟨w, w⟩ / ⟨w, ŵ⟩` over the samples.
    fn gain(&self, beam: Beam, samples: &[Vector]) -> f32 {
        let mut codes = vec![Code::default(); samples.len()];
        self.search(beam, samples, &mut codes);
        let (mut energy, mut overlap) = (0.0, 0.0);
        for (sample, code) in samples.iter().zip(codes) {
            for (w, decoded) in sample.iter().zip(self.decode(code)) {
                energy += w * w;
                overlap += w * decoded;
            }
        }
        if overlap > 0.0 { (energy / overlap).min(2.0) } else { 1.0 }
    }
}

impl Positions<'_> {
    /// Encodes one vector of every row, and replaces each with what its code decodes to.
    /// `importance` has the positive weight of each column's squared error.
    ///
    /// # Panics
    /// Unless there is a vector for each row.
    pub fn encode(&mut self, position: usize, importance: &Vector, vectors: &mut [Vector]) {
        assert_eq!(vectors.len(), self.steps.len());
        let rvq = self.rvq;
        for (vector, step) in vectors.iter_mut().zip(&self.steps) {
            let factor = if step.is_normal() { self.gain * rvq.step / step } else { 0.0 };
            *vector = vector.map(|w| w * factor);
        }
        let mut codes = vec![Code::default(); vectors.len()];
        let most = importance.iter().copied().fold(0.0, f32::max);
        if importance.iter().all(|w| w * EVEN_RATIO >= most) {
            rvq.search(self.beam, vectors, &mut codes);
        } else {
            let importance = importance.map(|w| w.max(most / MAX_IMPORTANCE_RATIO));
            rvq.weighted(&importance).search(self.beam, vectors, &mut codes);
        }
        let bytes = rvq.books.len() * self.index_bits / 8;
        for (row, (vector, code)) in vectors.iter_mut().zip(codes).enumerate() {
            *vector = rvq.steps(code).map(|steps| f32::from(steps) * self.steps[row]);
            let place = (row / BLOCK_ROWS * self.positions + position) * BLOCK_ROWS;
            let stored = &mut self.indices[(place + row % BLOCK_ROWS) * bytes..][..bytes];
            rvq.pack(code, self.index_bits, stored);
        }
    }
}
