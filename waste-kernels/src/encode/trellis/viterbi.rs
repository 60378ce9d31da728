//! Viterbi's algorithm, which finds the codes whose levels are nearest to a column of targets.
//!
//! It runs on bytes, for 32 columns at once. The code is plain loops over those lanes, which the
//! compiler vectorises, so every instruction set gives the same codes.
//!
//! A cost saturates at some sixty times the mean error. A path that far behind the best one hardly
//! ever wins, so little is lost by not knowing its cost.

use crate::formats::codebooks::Aligned;
use crate::formats::trellis::{BAND_ROWS, CHUNK, MEMORY, level, subset};

/// How many columns are searched at once.
pub(super) const LANES: usize = CHUNK;
/// The units of a target for each unit of a level.
pub(super) const UNITS: i8 = 2;
const STATES: usize = 1 << MEMORY;
/// The least cost is taken off all costs once in this many rows.
const ROWS_A_RESET: usize = 4;

pub(super) type Lanes<T> = [T; LANES];

/// What the search has chosen for one row.
#[derive(Clone, Copy)]
pub(super) struct Choices {
    /// The levels, in the units of the targets.
    pub levels: Lanes<i8>,
    /// The coded bit of each weight, and above it the number of its level within its subset.
    pub codes: Lanes<u8>,
}

/// The memory of a search.
pub(super) struct Viterbi {
    /// For each row and subset, the nearest level.
    nearest: Aligned<[[Lanes<i8>; 4]; BAND_ROWS]>,
    /// For each row and state, the oldest coded bit of the best path that leads to it, inverted. It is
    /// bit `state / 4` of byte `state % 4`.
    oldest: Aligned<[[Lanes<u8>; 4]; BAND_ROWS]>,
    /// The cost of the best path to each state, before a row and after it.
    costs: [Aligned<[Lanes<u8>; STATES]>; 2],
}

impl Viterbi {
    pub fn new() -> Box<Self> {
        Box::new(Self {
            nearest: Aligned([[[0; LANES]; 4]; BAND_ROWS]),
            oldest: Aligned([[[0; LANES]; 4]; BAND_ROWS]),
            costs: [Aligned([[0; LANES]; STATES]); 2],
        })
    }

    /// Searches one band, and gives the choices of each row to `take`.
    #[inline(always)]
    pub fn search<const BITS: usize>(
        &mut self,
        targets: &[Lanes<i16>],
        mut take: impl FnMut(usize, &Choices),
    ) {
        let [mut from, mut to] = self.costs.each_mut();
        *from = Aligned([[u8::MAX; LANES]; STATES]);
        from.0[0] = [0; LANES];
        for (row, target) in targets.iter().enumerate() {
            let errors = nearest_levels::<BITS>(target, &mut self.nearest.0[row]);
            advance(&from.0, &errors, &mut to.0, &mut self.oldest.0[row]);
            if row % ROWS_A_RESET == ROWS_A_RESET - 1 {
                take_off_least(&mut to.0);
            }
            (from, to) = (to, from);
        }
        trace_back(&from.0, &mut self.oldest.0[..targets.len()]);

        // The subsets follow from the coded bits as a decoder sees them, whatever the search assumed.
        let mut above = [[0; LANES]; MEMORY];
        let rows = self.oldest.0.iter().zip(&self.nearest.0).take(targets.len());
        for (row, (&[coded, ..], nearest)) in rows.enumerate() {
            take(row, &choose::<BITS>(&coded, &above, nearest));
            above = [coded, above[0], above[1], above[2], above[3]];
        }
    }
}

/// The bits of `one` where `mask` has a bit set, and elsewhere those of `zero`.
#[inline(always)]
fn pick(mask: u8, zero: u8, one: u8) -> u8 {
    zero ^ (zero ^ one) & mask
}

#[inline(always)]
fn mask(condition: bool) -> u8 {
    u8::from(condition).wrapping_neg()
}

/// Takes each weight's level from its subset. The coded bits of this row and of those above it are masks.
#[inline(always)]
fn choose<const BITS: usize>(
    coded: &Lanes<u8>,
    above: &[Lanes<u8>; MEMORY],
    nearest: &[Lanes<i8>; 4],
) -> Choices {
    let (mut choices, levels) =
        (Choices { levels: [0; LANES], codes: [0; LANES] }, const { &levels(BITS) });
    for i in 0..LANES {
        let (low, high) = (above[2][i], coded[i] ^ above[1][i] ^ above[4][i]);
        let of_pair = |pair: usize| pick(low, nearest[pair][i] as u8, nearest[pair + 1][i] as u8);
        let (level, mut code) = (pick(high, of_pair(0), of_pair(2)) as i8, coded[i] & 1);
        for step in 1..1 << (BITS - 1) {
            code = code.wrapping_add(mask(level >= levels[4 * step]) & 2);
        }
        (choices.levels[i], choices.codes[i]) = (level, code);
    }
    choices
}

/// Follows the cheapest path from its end, and leaves each row's coded bits in `oldest[row][0]`, as masks.
#[inline(always)]
fn trace_back(costs: &[Lanes<u8>; STATES], oldest: &mut [[Lanes<u8>; 4]]) {
    let (mut best, mut least) = ([0u8; LANES], costs[0]);
    for (state, costs) in costs.iter().enumerate() {
        for i in 0..LANES {
            best[i] = pick(mask(costs[i] < least[i]), best[i], state as u8);
            least[i] = least[i].min(costs[i]);
        }
    }
    // This has a mask for each bit of the state.
    let mut state = [[0; LANES]; MEMORY];
    for (bit, masks) in state.iter_mut().enumerate() {
        for i in 0..LANES {
            masks[i] = mask(best[i] & 1 << bit != 0);
        }
    }
    for bytes in oldest.iter_mut().rev() {
        let mut oldest = [0; LANES];
        for i in 0..LANES {
            let of_pair = |pair: usize| pick(state[0][i], bytes[pair][i], bytes[pair + 1][i]);
            let bit = (state[2][i] ^ 0x55) & (state[3][i] ^ 0x33) & (state[4][i] ^ 0x0f);
            oldest[i] = mask(pick(state[1][i], of_pair(0), of_pair(2)) & bit == 0);
        }
        bytes[0] = state[0];
        state = [state[1], state[2], state[3], state[4], oldest];
    }
}

/// Finds each subset's level that is nearest to `target`, and returns their costs. A cost is the squared
/// error, in units that make its mean about 4.
#[inline(always)]
fn nearest_levels<const BITS: usize>(
    target: &Lanes<i16>,
    nearest: &mut [Lanes<i8>; 4],
) -> [Lanes<u8>; 4] {
    let (levels, shift) = (const { &levels(BITS) }, const { [6, 4, 1][BITS - 2] });
    let (mut narrow, mut costs) = ([0; LANES], [[0; LANES]; 4]);
    for i in 0..LANES {
        narrow[i] = target[i].clamp(i8::MIN.into(), i8::MAX.into()) as i8;
    }
    for subset in 0..4 {
        let mut errors = [0; LANES];
        for i in 0..LANES {
            let mut best = levels[subset];
            for step in 1..1 << (BITS - 1) {
                let (below, above) = (levels[4 * step - 4 + subset], levels[4 * step + subset]);
                let is_past = narrow[i] > below.midpoint(above);
                best = best.wrapping_add((mask(is_past) & above.abs_diff(below)) as i8);
            }
            (nearest[subset][i], errors[i]) = (best, narrow[i].saturating_sub(best).unsigned_abs());
        }
        // Two errors share 16 bits, so that squaring them moves no byte across a register.
        let (pairs, mut squares) = (bytemuck::cast::<_, [u16; LANES / 2]>(errors), [0; LANES / 2]);
        for i in 0..LANES / 2 {
            let square = |error: u16| {
                (error.wrapping_mul(error).wrapping_add(1 << shift >> 1) >> shift).min(255)
            };
            squares[i] = square(pairs[i] & 255) | square(pairs[i] >> 8) << 8;
        }
        costs[subset] = bytemuck::cast::<[u16; LANES / 2], _>(squares);
    }
    costs
}

/// All levels of a code in ascending order, in the units of the targets.
const fn levels(bits: usize) -> [i8; 32] {
    let (mut levels, mut index) = ([0; 32], 0);
    while index < 2 << bits {
        levels[index] = level(bits, index) as i8 * UNITS;
        index += 1;
    }
    levels
}

#[inline(always)]
fn take_off_least(costs: &mut [Lanes<u8>; STATES]) {
    let mut least = [u8::MAX; LANES];
    for costs in &*costs {
        for i in 0..LANES {
            least[i] = least[i].min(costs[i]);
        }
    }
    for costs in costs {
        for i in 0..LANES {
            costs[i] = costs[i].wrapping_sub(least[i]);
        }
    }
}

/// Extends the best path to each state by one row. A state is the last five coded bits, newest lowest.
#[inline(always)]
fn advance(
    from: &[Lanes<u8>; STATES],
    errors: &[Lanes<u8>; 4],
    to: &mut [Lanes<u8>; STATES],
    oldest: &mut [Lanes<u8>; 4],
) {
    let mut bits = [[0; LANES]; 4];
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
    from: &[Lanes<u8>; STATES],
    errors: &[Lanes<u8>; 4],
    to: &mut [Lanes<u8>; STATES],
    bits: &mut [Lanes<u8>; 4],
) {
    let (low, high) = (from[pair], from[pair + STATES / 2]);
    for state in [2 * pair, 2 * pair + 1] {
        // Flipping the oldest bit of a window flips the high bit of its subset.
        let (subset, bits) = (subset(state as u16) as usize, &mut bits[state % 4]);
        for i in 0..LANES {
            let zero = low[i].saturating_add(errors[subset][i]);
            let one = high[i].saturating_add(errors[subset ^ 2][i]);
            to[state][i] = zero.min(one);
            // This shifts the decision in from the top, and is one instruction: a rounded average.
            bits[i] = ((u16::from(bits[i]) + u16::from(mask(zero <= one)) + 1) >> 1) as u8;
        }
    }
}
