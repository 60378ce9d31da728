//! Viterbi's algorithm, which finds the codes whose levels are nearest to a column of targets.
//!
//! It runs on 16-bit integers, for sixteen columns at once. The code is plain loops over those lanes,
//! which the compiler vectorises, so every instruction set gives the same codes.

use crate::formats::codebooks::Aligned;
use crate::formats::trellis::{BAND_ROWS, MEMORY, level, magnitudes, subset};

/// How many columns are searched at once.
pub(super) const LANES: usize = 16;
const STATES: usize = 1 << MEMORY;
/// The largest error that counts in full. Any state can be reached from the best one in five steps, so
/// the costs then stay within 16 bits of each other.
const MAX_ERROR: i16 = 77;
/// How far beyond the last level a target still counts as further away.
const MAX_EXCESS: i32 = 8;

pub(super) type Lanes = [i16; LANES];

/// The units of a target for each unit of a level. They make a typical error 10 to 16.
pub(super) const fn units(bits: usize) -> i32 {
    [2, 3, 6][bits - 2]
}

/// The level of a *choice*, which is what the search gives for a weight.
#[inline(always)]
pub(super) fn level_of(choice: i16) -> i16 {
    choice >> 8
}

/// The code of a choice: twice the number of its level, counted from the lowest, plus its coded bit.
#[inline(always)]
pub(super) fn code_of(choice: i16) -> u8 {
    choice as u8
}

/// The memory of a search.
pub(super) struct Viterbi {
    /// For each row and subset, the choice of the nearest level, without a coded bit.
    nearest: Aligned<[[Lanes; 4]; BAND_ROWS]>,
    /// For each row, and for the even and the odd states, a bit for each state: the oldest coded bit of
    /// the best path that leads to it.
    oldest: Aligned<[[[u16; LANES]; 2]; BAND_ROWS]>,
    /// The cost of the best path to each state, before a row and after it.
    costs: [Aligned<[Lanes; STATES]>; 2],
}

impl Viterbi {
    pub fn new() -> Box<Self> {
        Box::new(Self {
            nearest: Aligned([[[0; LANES]; 4]; BAND_ROWS]),
            oldest: Aligned([[[0; LANES]; 2]; BAND_ROWS]),
            costs: [Aligned([[0; LANES]; STATES]); 2],
        })
    }

    /// Writes a choice for each target of one band.
    #[inline(always)]
    pub fn search<const BITS: usize>(&mut self, targets: &[Lanes], choices: &mut [Lanes]) {
        let [mut from, mut to] = self.costs.each_mut();
        *from = Aligned([[i16::MAX; LANES]; STATES]);
        from.0[0] = [0; LANES];
        for (row, target) in targets.iter().enumerate() {
            let errors = nearest_levels::<BITS>(target, &from.0[0], &mut self.nearest.0[row]);
            advance(&from.0, &errors, &mut to.0, &mut self.oldest.0[row]);
            (from, to) = (to, from);
        }
        trace_back(&from.0, &mut self.oldest.0[..targets.len()]);

        // The subsets follow from the coded bits as a decoder sees them, whatever the search assumed.
        let mut windows = [0; LANES];
        let rows = self.oldest.0.iter().zip(&self.nearest.0).zip(&mut choices[..targets.len()]);
        for ((&[coded, _], &[a, b, c, d]), out) in rows {
            let mut choices = [0; LANES];
            for i in 0..LANES {
                windows[i] = windows[i] << 1 | coded[i];
                let subset = subset(windows[i]);
                let pick = |bit: u16, zero: i16, one: i16| {
                    zero ^ (zero ^ one) & (bit as i16).wrapping_neg()
                };
                let (low, high) = (pick(subset & 1, a[i], b[i]), pick(subset & 1, c[i], d[i]));
                choices[i] = pick(subset >> 1, low, high) | coded[i] as i16;
            }
            *out = choices;
        }
    }
}

/// Follows the cheapest path from its end, and leaves each row's coded bits in `oldest[row][0]`.
#[inline(always)]
fn trace_back(costs: &[Lanes; STATES], oldest: &mut [[[u16; LANES]; 2]]) {
    let (mut states, mut least) = ([0u32; LANES], costs[0]);
    for (state, costs) in costs.iter().enumerate() {
        for i in 0..LANES {
            states[i] = if costs[i] < least[i] { state as u32 } else { states[i] };
            least[i] = least[i].min(costs[i]);
        }
    }
    for [even, odd] in oldest.iter_mut().rev() {
        for i in 0..LANES {
            let bits = u32::from(even[i]) | u32::from(odd[i]) << 16;
            let oldest = bits >> ((states[i] >> 1 | states[i] << 4) & 31) & 1;
            even[i] = (states[i] & 1) as u16;
            states[i] = states[i] >> 1 | oldest << (MEMORY - 1);
        }
    }
}

/// Finds each subset's level that is nearest to `target`. Returns their squared errors less `offset`,
/// which keeps the costs of the paths near zero.
#[inline(always)]
fn nearest_levels<const BITS: usize>(
    target: &Lanes,
    offset: &Lanes,
    nearest: &mut [Lanes; 4],
) -> [Lanes; 4] {
    let (units, levels) = (units(BITS) as i16, const { &levels(BITS) });
    let limit = const { (magnitudes(BITS)[(1 << BITS) - 1] + MAX_EXCESS) as i16 } * units;
    let mut errors = [[0; LANES]; 4];
    for subset in 0..4 {
        let choice = |index: usize| (levels[index] << 8) | (2 * index as i16);
        for i in 0..LANES {
            let (target, mut best) = (target[i].max(-limit).min(limit), choice(subset));
            for step in 1..1 << (BITS - 1) {
                let (below, above) = (4 * step - 4 + subset, 4 * step + subset);
                let is_past = target > (levels[below] + levels[above]) / 2 * units;
                best = best.wrapping_add(if is_past {
                    choice(above).wrapping_sub(choice(below))
                } else {
                    0
                });
            }
            let error = target
                .wrapping_sub(level_of(best).wrapping_mul(units))
                .wrapping_abs()
                .min(MAX_ERROR);
            nearest[subset][i] = best;
            errors[subset][i] = error.wrapping_mul(error).saturating_sub(offset[i]);
        }
    }
    errors
}

const fn levels(bits: usize) -> [i16; 32] {
    let (mut levels, mut index) = ([0; 32], 0);
    while index < 2 << bits {
        levels[index] = level(bits, index) as i16;
        index += 1;
    }
    levels
}

/// Extends the best path to each state by one row. A state is the last five coded bits, newest lowest.
#[inline(always)]
fn advance(
    from: &[Lanes; STATES],
    errors: &[Lanes; 4],
    to: &mut [Lanes; STATES],
    oldest: &mut [[u16; LANES]; 2],
) {
    let mut bits = [[0u16; LANES]; 2];
    // Written out, each pair's subsets are constants, and the errors stay in registers.
    macro_rules! butterflies {
        ($($pair:literal)*) => { $(butterfly($pair, from, errors, to, &mut bits);)* };
    }
    butterflies!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
    *oldest = bits;
}

/// Extends the paths to the two states that follow the states `pair` and `pair + 16`.
#[inline(always)]
fn butterfly(
    pair: usize,
    from: &[Lanes; STATES],
    errors: &[Lanes; 4],
    to: &mut [Lanes; STATES],
    bits: &mut [[u16; LANES]; 2],
) {
    let (low, high) = (from[pair], from[pair + STATES / 2]);
    for newest in 0..2 {
        // Flipping the oldest bit of a window flips the high bit of its subset.
        let subset = subset((2 * pair + newest) as u16) as usize;
        for i in 0..LANES {
            let zero = low[i].saturating_add(errors[subset][i]);
            let one = high[i].saturating_add(errors[subset ^ 2][i]);
            to[2 * pair + newest][i] = zero.min(one);
            // This shifts the decision in from the top, and is one instruction: a rounded average.
            let decision = if one < zero { 0xffff } else { 0 };
            bits[newest][i] = ((u32::from(bits[newest][i]) + decision + 1) >> 1) as u16;
        }
    }
}
