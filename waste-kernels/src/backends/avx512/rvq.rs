//! RVQ by byte permutes: 64 rows look up their entries in one instruction or two.

use std::arch::x86_64::*;

use bytemuck::{bytes_of_mut, cast, cast_slice, from_bytes_mut};

use super::prefetch;
use crate::backends::layouts::{Line, Panel, Segment};
use crate::backends::portable::table::start;
use crate::formats::codebooks::{Codebooks, by_layout};
use crate::formats::{BLOCK, GROUP, Rvq, VECTOR};

/// The row that each byte of an index register stands for. Each order makes the shuffles that
/// follow the lookups end with the rows in sequence.
type Order = [u8; BLOCK];

/// The order for table products, which split bytes into even and odd words and then interleave the
/// two planes.
const SUM_ORDER: Order = {
    let (mut order, mut i) = ([0; BLOCK], 0);
    while i < BLOCK {
        let (quarter, word) = (i / 16, i % 16 / 2);
        order[i] = ((i % 2 * 2 + word / 4) * 16 + quarter * 4 + word % 4) as u8;
        i += 1;
    }
    order
};

/// The order for panels, which interleave the bytes of four columns within each quarter of a
/// register.
const PANEL_ORDER: Order = {
    let (mut order, mut i) = ([0; BLOCK], 0);
    while i < BLOCK {
        order[i] = (i % 16 / 4 * 16 + i / 16 * 4 + i % 4) as u8;
        i += 1;
    }
    order
};

/// Each row has `bytes` bytes of indices at a vector position. This gives, for each of those bytes,
/// its offset for every row in `order`.
const fn places(order: Order, bytes: u8) -> [[u8; BLOCK]; 3] {
    let (mut places, mut i) = ([[0; BLOCK]; 3], 0);
    while i < 3 * BLOCK {
        places[i / BLOCK][i % BLOCK] = order[i % BLOCK] * bytes + (i / BLOCK) as u8;
        i += 1;
    }
    places
}

/// How far ahead indices are prefetched while panels are expanded.
const PACK_PREFETCH_BYTES: usize = 6144;

/// Bits 0, 3, 6 and so on.
const THIRDS: u64 = 0x9249_2492_4924_9249;

/// Gathers byte 3 of 32 words into the low half of a register, and byte 2 into the high half.
const TOP_BYTES: [u8; 64] = {
    let (mut places, mut i) = ([0; 64], 0);
    while i < 64 {
        places[i] = (i % 32 * 4 + 3 - i / 32) as u8;
        i += 1;
    }
    places
};

/// Each stage's indices for 64 rows. Six-bit indices keep stray high bits, which permutes ignore.
#[inline]
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
fn indices<const B: usize, const S: usize>(
    codes: &[[u8; 64]; B],
    places: &[[u8; BLOCK]; 3],
) -> [__m512i; S] {
    let mut bytes = [_mm512_setzero_si512(); 3];
    for b in 0..B {
        let (first, second, last) = (cast(codes[0]), cast(codes[1]), cast(codes[B - 1]));
        bytes[b] = if B == 2 {
            _mm512_permutex2var_epi8(first, cast(places[b]), second)
        } else {
            // 64 is 1 modulo 3, so the three registers hold byte `b` in different places.
            let two = _mm512_mask_blend_epi8(THIRDS << ((b + 2) % 3), first, second);
            let all = _mm512_mask_blend_epi8(THIRDS << ((b + 1) % 3), two, last);
            _mm512_permutexvar_epi8(cast(places[b]), all)
        };
    }
    let mut stages = [bytes[0]; S];
    if B == S {
        stages.copy_from_slice(&bytes[..S]);
    } else {
        let [a, b, c] = bytes;
        let second = join(3, _mm512_srli_epi16::<6>(a), _mm512_slli_epi16::<2>(b));
        let third = join(15, _mm512_srli_epi16::<4>(b), _mm512_slli_epi16::<4>(c));
        stages[1..].copy_from_slice(&[second, third, _mm512_srli_epi16::<2>(c)]);
    }
    stages
}

/// The bits of `low` under `mask`, and the others of `high`.
#[inline]
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
fn join(mask: i8, low: __m512i, high: __m512i) -> __m512i {
    _mm512_ternarylogic_epi32::<0xca>(_mm512_set1_epi8(mask), low, high)
}

/// `table[index]` for each byte, in a table of 64 or 256 entries.
#[inline]
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
fn look_up(table: &[__m512i], index: __m512i) -> __m512i {
    if let [only] = table {
        return _mm512_permutexvar_epi8(index, *only);
    }
    // Each permute replaces the indices of its own half of the table, and keeps the other bytes.
    let high = _mm512_movepi8_mask(index);
    let half_done = _mm512_mask2_permutex2var_epi8(table[2], index, high, table[3]);
    _mm512_mask2_permutex2var_epi8(table[0], half_done, _knot_mask64(high), table[1])
}

#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
pub(super) fn build(books: &Codebooks, x: &[[i16; VECTOR]], planes: &mut [Line]) {
    let (runs, lines) = (books.runs(), books.pairs.len() * 2);
    for (number, pairs) in books.pairs.iter().enumerate() {
        let (stage, run) = (number / runs, number % runs);
        let pairs: [[__m512i; 4]; 4] = cast(*pairs);
        let start = _mm512_set1_epi32(start(books, stage));
        let high = stage * 2 * runs + run;
        for (x, planes) in x.iter().zip(planes.chunks_exact_mut(lines)) {
            let x: [i32; 4] = cast(*x);
            let mut sums = [start; 4];
            for j in 0..4 {
                for i in 0..4 {
                    sums[i] = _mm512_dpwssd_epi32(sums[i], pairs[i][j], _mm512_set1_epi32(x[j]));
                }
            }
            let first = _mm512_permutex2var_epi8(sums[0], cast(TOP_BYTES), sums[1]);
            let second = _mm512_permutex2var_epi8(sums[2], cast(TOP_BYTES), sums[3]);
            let low = _mm512_srli_epi16::<2>(_mm512_shuffle_i64x2::<0xee>(first, second));
            planes[high] = cast(_mm512_shuffle_i64x2::<0x44>(first, second));
            planes[high + runs] = cast(_mm512_and_si512(low, _mm512_set1_epi8(63)));
        }
    }
}

#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
pub(super) fn product(m: &Rvq, segment: &Segment, sums: &mut [[f32; BLOCK]]) {
    by_layout!(m.books, all_blocks(m, segment, sums));
}

#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
fn all_blocks<const B: usize, const S: usize>(
    m: &Rvq,
    segment: &Segment,
    sums: &mut [[f32; BLOCK]],
) {
    let (count, stride) = (sums.len().div_ceil(2), m.vectors * B * BLOCK);
    let is_last = segment.vectors.end == m.vectors;
    for (pair, sums) in sums.chunks_mut(2).enumerate() {
        // Prefetch what is read next. That is usually the next pair of blocks. After the last pair
        // it is the first pair's next segment, and after the last segment it is the next matrix of
        // the expert.
        let back = (segment.vectors.len() * B * BLOCK).wrapping_sub(pair * 2 * stride);
        let ahead = match (pair + 1 == count, is_last) {
            (false, _) => 2 * stride,
            (true, false) => back,
            (true, true) => back.wrapping_add(m.indices.len() - stride),
        };
        match sums.as_mut_array() {
            Some(both) => blocks::<B, S, 2>(m, segment, pair * 2, ahead, both),
            None => {
                blocks::<B, S, 1>(m, segment, pair * 2, ahead, std::array::from_mut(&mut sums[0]))
            }
        }
    }
}

/// Adds a segment to `N` blocks of rows, which share each load of its tables.
#[inline]
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
fn blocks<const B: usize, const S: usize, const N: usize>(
    m: &Rvq,
    segment: &Segment,
    first: usize,
    ahead: usize,
    sums: &mut [[f32; BLOCK]; N],
) {
    let (runs, zero) = (if B == S { 4 } else { 1 }, _mm512_setzero_si512());
    let places = const { places(SUM_ORDER, B as u8) };
    let mut codes: [&[[[u8; 64]; B]]; N] = [&[]; N];
    for n in 0..N {
        codes[n] = m.block(first + n, segment.vectors.clone()).as_chunks().0.as_chunks().0;
    }
    // For each plane, the wrapping sum of whole words and the sum of their odd bytes.
    let mut totals = [[[zero; 2]; 2]; N];
    let tables = cast_slice::<Line, __m512i>(segment.planes).chunks_exact(S * 2 * runs);
    for (vector, table) in tables.enumerate() {
        let mut picks = [[zero; S]; N];
        for n in 0..N {
            for line in &codes[n][vector] {
                prefetch(line, ahead);
            }
            picks[n] = indices::<B, S>(&codes[n][vector], &places);
        }
        for plane in 0..2 {
            let mut bytes = [zero; N];
            for stage in 0..S {
                let table = &table[(stage * 2 + plane) * runs..][..runs];
                for n in 0..N {
                    bytes[n] = _mm512_add_epi8(bytes[n], look_up(table, picks[n][stage]));
                }
            }
            for n in 0..N {
                let [words, odd] = &mut totals[n][plane];
                *words = _mm512_add_epi16(*words, bytes[n]);
                *odd = _mm512_add_epi16(*odd, _mm512_srli_epi16::<8>(bytes[n]));
            }
        }
    }
    for n in 0..N {
        add_totals(totals[n], segment, &mut sums[n]);
    }
}

#[inline]
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
fn add_totals(totals: [[__m512i; 2]; 2], segment: &Segment, sums: &mut [f32; BLOCK]) {
    let [[high, high_odd], [low, low_odd]] = totals;
    let high_even = _mm512_sub_epi16(high, _mm512_slli_epi16::<8>(high_odd));
    let low_even = _mm512_sub_epi16(low, _mm512_slli_epi16::<8>(low_odd));
    let pairs = [
        _mm512_unpacklo_epi16(low_even, high_even),
        _mm512_unpackhi_epi16(low_even, high_even),
        _mm512_unpacklo_epi16(low_odd, high_odd),
        _mm512_unpackhi_epi16(low_odd, high_odd),
    ];
    let (bias, weights) = (_mm512_set1_epi32(-segment.bias), _mm512_set1_epi32(64 << 16 | 1));
    for (sums, pairs) in sums.as_chunks_mut::<16>().0.iter_mut().zip(pairs) {
        let total = _mm512_cvtepi32_ps(_mm512_dpwssd_epi32(bias, pairs, weights));
        *sums = cast(_mm512_fmadd_ps(total, _mm512_set1_ps(segment.scale), cast(*sums)));
    }
}

#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
pub(super) fn pack(m: &Rvq, first: usize, panels: &mut [Panel]) {
    by_layout!(m.books, expand(m, first, panels));
}

#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
fn expand<const B: usize, const S: usize>(m: &Rvq, first: usize, panels: &mut [Panel]) {
    let codes = m.block(0, first * GROUP / VECTOR..m.vectors).as_chunks().0.as_chunks().0;
    let places = const { places(PANEL_ORDER, B as u8) };
    let mut picks = [[_mm512_setzero_si512(); S]; GROUP / VECTOR];
    for (panel, codes) in panels.iter_mut().zip(codes.chunks(GROUP / VECTOR)) {
        for (picks, codes) in picks.iter_mut().zip(codes) {
            for line in codes {
                prefetch(line, PACK_PREFETCH_BYTES);
            }
            *picks = indices::<B, S>(codes, &places);
        }
        let (picks, out) = (&picks[..codes.len()], from_bytes_mut(bytes_of_mut(&mut panel.values)));
        for half in 0..2 {
            two_columns::<B, S, false>(m.books, picks, half, out);
            two_columns::<B, S, true>(m.books, picks, half, out);
        }
    }
}

/// Expands two of the four columns in one `half` of each vector, whose codebooks fill the
/// registers. The first two wait in the panel until the `LAST` two are interleaved with them.
#[inline(never)]
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
fn two_columns<const B: usize, const S: usize, const LAST: bool>(
    books: &Codebooks,
    picks: &[[__m512i; S]],
    half: usize,
    out: &mut [[[__m512i; 4]; 2]; GROUP / VECTOR],
) {
    let (runs, zero) = (if B == S { 4 } else { 1 }, _mm512_setzero_si512());
    let mut tables = [[[zero; 4]; 2]; S];
    for stage in 0..S {
        tables[stage] =
            cast(books.bytes[stage].planes.as_chunks::<2>().0[half * 2 + usize::from(LAST)]);
    }
    for (picks, out) in picks.iter().zip(out) {
        let mut columns = [zero; 2];
        for stage in 0..S {
            for j in 0..2 {
                columns[j] =
                    _mm512_add_epi8(columns[j], look_up(&tables[stage][j][..runs], picks[stage]));
            }
        }
        let low = _mm512_unpacklo_epi8(columns[0], columns[1]);
        let high = _mm512_unpackhi_epi8(columns[0], columns[1]);
        let out = &mut out[half];
        if LAST {
            *out = [
                _mm512_unpacklo_epi16(out[0], low),
                _mm512_unpackhi_epi16(out[0], low),
                _mm512_unpacklo_epi16(out[1], high),
                _mm512_unpackhi_epi16(out[1], high),
            ];
        } else {
            (out[0], out[1]) = (low, high);
        }
    }
}
