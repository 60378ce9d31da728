//! Top-p over the whole vocabulary. A histogram of the weights finds the narrow band of logits in
//! which a running sum reaches its target, and only that band is put in order.

use super::ranking::{self, Candidate};
use super::weights::{LANES, ROUNDER, Scale, any, cut_off, locate, total};

/// The number of bands over which the weight of a token falls by half.
const BANDS_PER_HALVING: f32 = 128.0;
/// The number of bands in the histogram. The last one also takes every lighter token.
const BANDS: usize = 4096;

/// The working memory of top-p. Its vectors are padded to whole blocks with tokens of weight 0.
#[derive(Debug)]
pub(super) struct Nucleus {
    weights: Vec<[f32; LANES]>,
    /// The blocks that may hold a token of the nucleus, with the band of each of their tokens.
    live: Vec<(usize, [u16; LANES])>,
    /// The total weight of the tokens in each band.
    masses: Box<[f64; BANDS]>,
    candidates: Vec<Candidate>,
}

impl Nucleus {
    pub fn new(vocab: usize) -> Self {
        let blocks = vocab.div_ceil(LANES);
        Self {
            weights: vec![[0.0; LANES]; blocks],
            live: Vec::with_capacity(blocks),
            masses: Box::new([0.0; BANDS]),
            candidates: Vec::with_capacity(vocab),
        }
    }

    pub fn bytes(vocab: usize) -> usize {
        let per_block = size_of::<([f32; LANES], usize, [u16; LANES], [Candidate; LANES])>();
        vocab.div_ceil(LANES) * per_block + size_of::<[f64; BANDS]>()
    }

    /// Fills the histogram as far as `top_p` needs it, and gives the total weight.
    #[inline(always)]
    pub fn weigh(&mut self, logits: &[f32], scale: Scale, top_p: f64) -> f64 {
        scale.fill(logits, self.weights.as_flattened_mut());
        let total = total(self.weights.as_flattened());
        let floor = cut_off(total, top_p, logits.len());
        self.masses.fill(0.0);
        self.live.clear();
        for (block, (weights, logits)) in self.weights.iter().zip(logits.chunks(LANES)).enumerate()
        {
            if !any(weights, |weight| weight >= floor) {
                continue;
            }
            let mut bands = [0; LANES];
            for (band, &logit) in bands.iter_mut().zip(logits) {
                *band = band_of(scale.depth(logit));
            }
            for (&band, &weight) in bands.iter().zip(weights) {
                self.masses[usize::from(band) % BANDS] += f64::from(weight);
            }
            self.live.push((block, bands));
        }
        total
    }

    /// The first token whose cumulative weight reaches `target`, and that weight.
    pub fn reach(&mut self, logits: &[f32], target: f64) -> (u32, f64) {
        let (band, before) = locate(self.masses.iter().copied(), target);
        let band = band as u16;
        self.candidates.clear();
        for (block, bands) in self.live.iter().filter(|(_, all)| any(all, |other| other == band)) {
            let tokens = (block * LANES..).zip(bands).zip(&self.weights[*block]);
            let members = tokens.filter(|&((_, &other), &weight)| other == band && weight > 0.0);
            self.candidates.extend(members.map(|((id, _), &w)| Candidate::new(id, logits[id], w)));
        }
        let (id, within) = ranking::reach(&mut self.candidates, target - before);
        (id, before + within)
    }
}

#[inline]
fn band_of(depth: f32) -> u16 {
    let (band, last) = (depth * BANDS_PER_HALVING, (BANDS - 1) as f32);
    (if band < last { band } else { last } + ROUNDER).to_bits() as u16
}
