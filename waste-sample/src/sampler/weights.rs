//! Passes over the whole vocabulary, written so that the compiler vectorises them.

use std::f32::consts::{LN_2, LOG2_E};

/// The number of elements that a pass handles at once.
pub(super) const LANES: usize = 32;

/// This many weights are summed in single precision, eight to a lane. The sums of such blocks are
/// added in double precision.
pub(super) const BLOCK: usize = 8 * LANES;

/// A token this many halvings below the likeliest weighs nothing. Even a million of them hold less
/// than 2⁻⁴⁴ of the total, far below the rounding of the weights themselves.
const MAX_DEPTH: f32 = 64.0;

/// Adding this to a small number rounds it to an integer, left in the low bits of the sum.
pub(super) const ROUNDER: f32 = (1 << 23) as f32;

/// Turns logits into weights, of which the highest is 1.
#[derive(Clone, Copy)]
pub(super) struct Scale {
    max: f32,
    halvings_per_logit: f32,
}

impl Scale {
    pub fn new(max: f32, temperature: f32) -> Self {
        Self { max, halvings_per_logit: (LOG2_E / temperature).min(f32::MAX) }
    }

    /// `−log₂ weight`. A lower logit never has a smaller depth.
    #[inline(always)]
    pub fn depth(self, logit: f32) -> f32 {
        let depth = (self.max - logit) * self.halvings_per_logit;
        if depth < MAX_DEPTH { depth } else { MAX_DEPTH }
    }

    /// The weight `2^−depth`, to within 3e-7. Unlike `f32::exp`, this vectorises, and gives the same
    /// bits on every system.
    #[inline(always)]
    pub fn weight(self, logit: f32) -> f32 {
        let depth = self.depth(logit);
        let rounded = depth + ROUNDER;
        let power = f32::from_bits(127u32.wrapping_sub(rounded.to_bits()) << 23);
        let x = (rounded - ROUNDER - depth) * LN_2;
        let tail = 1.0 / 24.0 + x * (1.0 / 120.0 + x * (1.0 / 720.0));
        let series = 1.0 + x * (1.0 + x * (0.5 + x * (1.0 / 6.0 + x * tail)));
        if depth < MAX_DEPTH { power * series } else { 0.0 }
    }

    #[inline(always)]
    pub fn fill(self, logits: &[f32], weights: &mut [f32]) {
        for (weight, &logit) in weights.iter_mut().zip(logits) {
            *weight = self.weight(logit);
        }
    }
}

/// The highest logit that is not NaN, or −∞.
#[inline(always)]
pub(super) fn max(logits: &[f32]) -> f32 {
    let higher = |best: f32, logit: f32| if logit > best { logit } else { best };
    let (blocks, rest) = logits.as_chunks::<LANES>();
    let mut lanes = [f32::NEG_INFINITY; LANES];
    for block in blocks {
        for (lane, &logit) in lanes.iter_mut().zip(block) {
            *lane = higher(*lane, logit);
        }
    }
    lanes.iter().chain(rest).copied().fold(f32::NEG_INFINITY, higher)
}

/// Whether any value passes, without the early exit that keeps `Iterator::any` scalar.
#[inline(always)]
pub(super) fn any<T: Copy>(values: &[T], test: impl Fn(T) -> bool) -> bool {
    values.iter().fold(false, |found, &value| found | test(value))
}

/// The first id that has this logit.
#[inline(always)]
pub(super) fn position(logits: &[f32], logit: f32) -> u32 {
    let block = logits.chunks(4 * LANES).position(|block| any(block, |other| other == logit));
    let start = block.unwrap_or(0) * 4 * LANES;
    (start + logits[start..].iter().position(|&other| other == logit).unwrap_or(0)) as u32
}

/// The first id whose cumulative weight reaches `share` of the total. `masses` gets the weight of each
/// block, and only the block of the pick is weighed a second time.
#[inline(always)]
pub(super) fn pick_in_order(logits: &[f32], scale: Scale, masses: &mut [f64], share: f64) -> u32 {
    let mut weights = [0.0; BLOCK];
    for (mass, logits) in masses.iter_mut().zip(logits.chunks(BLOCK)) {
        scale.fill(logits, &mut weights);
        *mass = sum(&weights[..logits.len()]);
    }
    let target = share * masses.iter().sum::<f64>();
    let (block, before) = locate(masses.iter().copied(), target);
    let within =
        logits[block * BLOCK..].iter().take(BLOCK).map(|&logit| scale.weight(logit).into());
    (block * BLOCK + locate(within, target - before).0) as u32
}

/// The index of the first of `masses` whose cumulative sum reaches `target`, and the sum before it. A
/// mass of 0 is never chosen. If rounding leaves the sum short, the last mass above 0 is chosen.
pub(super) fn locate(masses: impl Iterator<Item = f64>, target: f64) -> (usize, f64) {
    let (mut found, mut running) = ((0, 0.0), 0.0);
    for (index, mass) in masses.enumerate().filter(|&(_, mass)| mass > 0.0) {
        found = (index, running);
        running += mass;
        if running >= target {
            break;
        }
    }
    found
}

/// A weight such that all lighter tokens, of `count` tokens, together hold less than the part of `total`
/// that keeping a `share` of it cuts off.
pub(super) fn cut_off(total: f64, share: f64, count: usize) -> f32 {
    ((1.0 - share) * total / count as f64) as f32
}

#[inline(always)]
pub(super) fn total(weights: &[f32]) -> f64 {
    let mut total = 0.0;
    for block in weights.chunks(BLOCK) {
        total += sum(block);
    }
    total
}

#[inline(always)]
fn sum(weights: &[f32]) -> f64 {
    let (blocks, rest) = weights.as_chunks::<LANES>();
    let mut lanes = [0.0; LANES];
    for block in blocks {
        for (lane, &weight) in lanes.iter_mut().zip(block) {
            *lane += weight;
        }
    }
    // Halving the lanes keeps the additions independent of each other.
    let mut wide = [0.0; LANES / 2];
    for (lane, wide) in wide.iter_mut().enumerate() {
        *wide = f64::from(lanes[lane]) + f64::from(lanes[LANES / 2 + lane]);
    }
    for width in [8, 4, 2, 1] {
        for lane in 0..width {
            wide[lane] += wide[width + lane];
        }
    }
    rest.iter().fold(wide[0], |sum, &weight| sum + f64::from(weight))
}
