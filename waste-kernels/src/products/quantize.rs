//! Rounding activations to the integer forms that the kernels multiply.

use bytemuck::{cast, cast_ref, cast_slice_mut};

use crate::backends::isa::{Isa, Simd};
use crate::backends::layouts::{Group, HIGH_SHIFT, Lanes, OUTLIERS, SEGMENT};
use crate::formats::codebooks::{Codebooks, INPUT_NORM, TABLE_SHIFT};
use crate::formats::{Code, GROUP, VECTOR};
use crate::math::{peak, round, step};
use crate::memory::LINE;

/// Sixteen runs of four activations, with each run in one lane of four vectors. Work on the runs
/// is then the same for every lane, which the compiler vectorises.
type Runs = [[f32; 16]; 4];

/// Fills a short last group with zeros.
#[inline(always)]
pub(crate) fn padded<'a>(x: &'a [f32], scratch: &'a mut [f32; GROUP]) -> &'a [f32; GROUP] {
    x.as_array().unwrap_or_else(|| {
        scratch[..x.len()].copy_from_slice(x);
        scratch
    })
}

/// The even and the odd values of a group.
#[inline(always)]
fn parities<S: Simd>(s: S, x: &[f32; GROUP]) -> [[S::V; 4]; 2] {
    let (x, mut halves) = (x.as_chunks().0, [[s.splat(0.0); 4]; 2]);
    for i in 0..4 {
        [halves[0][i], halves[1][i]] = s.unzip(s.load(&x[2 * i]), s.load(&x[2 * i + 1]));
    }
    halves
}

/// Puts each four consecutive values into one lane.
#[inline(always)]
fn runs<S: Simd>(s: S, x: [S::V; 4]) -> Runs {
    let ([even_low, odd_low], [even_high, odd_high]) = (s.unzip(x[0], x[1]), s.unzip(x[2], x[3]));
    let ([first, third], [second, fourth]) =
        (s.unzip(even_low, even_high), s.unzip(odd_low, odd_high));
    [s.store(first), s.store(second), s.store(third), s.store(fourth)]
}

/// The bits of a run's largest magnitude, which order as the floats do. NaN counts as the largest.
#[inline(always)]
fn magnitude(runs: &Runs, lane: usize) -> u32 {
    let mut bits = 0;
    for run in runs {
        bits = bits.max(run[lane].abs().to_bits());
    }
    bits
}

/// As [`magnitude`], counting the sum of each pair too. See [`Group`].
#[inline(always)]
fn pair_magnitude(runs: &Runs, lane: usize) -> u32 {
    // Two numbers whose sum is just under 128 round to a sum of 128 at most.
    const SHARE: f32 = 127.0 / 127.999;
    let pair = |at: usize| (SHARE * (runs[at][lane] + runs[at + 1][lane])).abs().to_bits();
    magnitude(runs, lane).max(pair(0)).max(pair(2))
}

/// Rounds a run, and returns the low bytes of its four integers and the sum of those integers.
#[inline(always)]
fn rounded(runs: &Runs, lane: usize, inverse: f32) -> (u32, i32) {
    let (mut word, mut sum) = (0, 0i32);
    for i in 0..4 {
        let whole = round(runs[i][lane] * inverse);
        word |= (whole as u32 & 255) << (8 * i);
        sum = sum.wrapping_add(whole);
    }
    (word.to_le(), sum)
}

/// Rounds 128 activations for the vector product with weights of this `code`.
#[inline(always)]
pub(crate) fn to_lanes<S: Simd>(s: S, code: Code, x: &[f32; GROUP], out: &mut Lanes) {
    let [first, second] = match code {
        Code::Q8 => {
            let (x, mut halves) = (x.as_chunks().0, [[s.splat(0.0); 4]; 2]);
            for i in 0..8 {
                halves[i / 4][i % 4] = s.load(&x[i]);
            }
            halves
        }
        Code::Q3 | Code::Q4 | Code::Mx => parities(s, x),
    };
    let offset = match code {
        Code::Q8 => -128,
        Code::Mx => -12,
        Code::Q4 => -8,
        Code::Q3 => -4,
    };
    let (first, second, mut words) = (runs(s, first), runs(s, second), [[0; 16]; 2]);
    for lane in 0..16 {
        let peak = f32::from_bits(magnitude(&first, lane).max(magnitude(&second, lane)));
        let (scale, inverse) = step(peak, 127.0);
        let ((a, a_sum), (b, b_sum)) =
            (rounded(&first, lane, inverse), rounded(&second, lane, inverse));
        (words[0][lane], words[1][lane]) = (a, b);
        (out.scale[lane], out.bias[lane]) = (scale, a_sum.wrapping_add(b_sum).wrapping_mul(offset));
    }
    out.halves = cast(words);
}

/// Rounds 128 activations for the int8 tile.
#[inline(always)]
pub(crate) fn to_group<S: Simd>(s: S, x: &[f32; GROUP], out: &mut Group) {
    let [even, odd] = parities(s, x);
    let (even, odd) = (runs(s, even), runs(s, odd));
    // A run's key is its peak, with the run's number in place of the lowest five bits.
    let mut keys = [[0; 16]; 2];
    for lane in 0..16 {
        keys[0][lane] = pair_magnitude(&even, lane) & !31 | (2 * lane as u32);
        keys[1][lane] = pair_magnitude(&odd, lane) & !31 | (2 * lane as u32 + 1);
    }
    let (mut largest, mut limit) = ([0; OUTLIERS + 1], u32::MAX >> 1);
    for largest in &mut largest {
        // Find the largest key that is at most `limit`. The gap to a larger key wraps around, and
        // so is never the smallest.
        let mut gap = u32::MAX;
        for &key in cast_ref::<_, [u32; 32]>(&keys) {
            gap = gap.min(limit.wrapping_sub(key));
        }
        *largest = limit.wrapping_sub(gap);
        limit = largest.wrapping_sub(1);
    }
    let [top, rest] = [largest[0], largest[OUTLIERS]].map(|key| f32::from_bits(key | 31));
    let (scale, inverse) = step(peak(&[rest, top / 127.0]), 127.0);

    let (mut words, mut sum) = ([[0; 2]; 16], 0i32);
    for lane in 0..16 {
        let ((a, a_sum), (b, b_sum)) =
            (rounded(&even, lane, inverse), rounded(&odd, lane, inverse));
        (words[lane], sum) = ([a, b], sum.wrapping_add(a_sum).wrapping_add(b_sum));
    }
    (out.values, out.scale, out.bias) = (cast(words), scale, sum.wrapping_mul(-128));
    for outlier in 0..OUTLIERS {
        let run = largest[outlier] as usize % 32;
        out.outliers[outlier] = run as u32;
        for i in 0..4 {
            let whole = round(x[run / 2 * VECTOR + i * 2 + run % 2] * inverse);
            let high = whole.wrapping_add(1 << (HIGH_SHIFT - 1)) >> HIGH_SHIFT;
            out.high[outlier][i] = high as i8;
            out.values[run][i] = whole.wrapping_sub(high << HIGH_SHIFT) as i8;
        }
    }
}

/// Writes a table segment for the first `vectors` of `x`: its scale and bias, then its planes.
#[inline(always)]
pub(crate) fn to_segment<I: Isa>(
    isa: I,
    books: &Codebooks,
    x: &[f32; GROUP],
    vectors: usize,
    out: &mut [f32],
) {
    let [even, odd] = parities(isa, x);
    let (even, odd, mut squares) = (runs(isa, even), runs(isa, odd), [0.0; SEGMENT]);
    for lane in 0..SEGMENT {
        for i in 0..4 {
            squares[lane] += even[i][lane] * even[i][lane] + odd[i][lane] * odd[i][lane];
        }
    }
    // Squares of tiny values lose their precision, and would let a vector exceed its bound.
    let longest = peak(&squares);
    let (scale, inverse) = step(if longest < 1e-30 { 1e-15 } else { longest.sqrt() }, INPUT_NORM);
    let mut rounded = [[0; VECTOR]; SEGMENT];
    for (rounded, value) in rounded.as_flattened_mut().iter_mut().zip(x) {
        *rounded = round(value * inverse) as i16;
    }
    out[0] = scale * books.pair_step * (1 << TABLE_SHIFT) as f32;
    out[1] = (books.table_bias.iter().sum::<u32>() as usize * vectors) as f32;
    isa.build_table(books, &rounded[..vectors], cast_slice_mut(&mut out[LINE..]));
}
