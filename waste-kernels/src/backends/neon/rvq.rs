//! RVQ by table lookups: 16 rows search 64 entries in one instruction.

use std::arch::aarch64::*;
use std::arch::asm;

use bytemuck::cast;

use super::prefetch;
use crate::backends::layouts::{Line, Segment};
use crate::backends::portable::table::start;
use crate::formats::codebooks::{Codebooks, TABLE_SHIFT, by_layout};
use crate::formats::{BLOCK, Rvq, VECTOR};

#[target_feature(enable = "neon")]
pub(super) fn build(books: &Codebooks, x: &[[i16; VECTOR]], planes: &mut [Line]) {
    let (runs, lines) = (books.runs(), books.pairs.len() * 2);
    for (number, pairs) in books.pairs.iter().enumerate() {
        let (stage, run) = (number / runs, number % runs);
        let start = vdupq_n_s32(start(books, stage));
        let (high, low) = (stage * 2 * runs + run, (stage * 2 + 1) * runs + run);
        assert!(high < lines && low < lines);
        for eighth in 0..8 {
            // Each column of eight entries, which stay in registers for all the vectors.
            let mut columns = [vdupq_n_s16(0); VECTOR];
            for j in 0..VECTOR / 2 {
                let [a, b] = cast(pairs.0[eighth / 2][j].as_chunks::<8>().0[eighth % 2]);
                (columns[j * 2], columns[j * 2 + 1]) = (vuzp1q_s16(a, b), vuzp2q_s16(a, b));
            }
            for (&x, planes) in x.iter().zip(planes.chunks_exact_mut(lines)) {
                let tops = products(start, &columns, cast(x));
                let rest = vshr_n_u8::<{ TABLE_SHIFT as i32 - 16 }>(vmovn_u16(tops));
                planes[high].0.as_chunks_mut::<8>().0[eighth] = cast(vshrn_n_u16::<8>(tops));
                planes[low].0.as_chunks_mut::<8>().0[eighth] = cast(rest);
            }
        }
    }
}

/// The top 16 bits of the products of eight entries with `x`.
#[inline]
#[target_feature(enable = "neon")]
fn products(start: int32x4_t, columns: &[int16x8_t; VECTOR], x: int16x8_t) -> uint16x8_t {
    let mut sums = [start; 2];
    add_column::<0>(&mut sums, columns[0], x);
    add_column::<1>(&mut sums, columns[1], x);
    add_column::<2>(&mut sums, columns[2], x);
    add_column::<3>(&mut sums, columns[3], x);
    add_column::<4>(&mut sums, columns[4], x);
    add_column::<5>(&mut sums, columns[5], x);
    add_column::<6>(&mut sums, columns[6], x);
    add_column::<7>(&mut sums, columns[7], x);
    vuzp2q_u16(cast(sums[0]), cast(sums[1]))
}

#[inline]
#[target_feature(enable = "neon")]
fn add_column<const J: i32>(sums: &mut [int32x4_t; 2], column: int16x8_t, x: int16x8_t) {
    sums[0] = vmlal_laneq_s16::<J>(sums[0], vget_low_s16(column), x);
    sums[1] = vmlal_high_laneq_s16::<J>(sums[1], column, x);
}

#[target_feature(enable = "neon")]
pub(super) fn product(m: &Rvq, segment: &Segment, sums: &mut [[f32; BLOCK]]) {
    by_layout!(m.books, look_up(m, segment, sums));
}

/// Takes 32 rows at a time, whose indices and sums leave registers for a line of the table.
#[inline(never)]
#[target_feature(enable = "neon")]
fn look_up<const B: usize, const S: usize>(m: &Rvq, segment: &Segment, sums: &mut [[f32; BLOCK]]) {
    let (runs, stride, blocks) = (if B == S { 4 } else { 1 }, m.vectors * B * BLOCK, sums.len());
    for (block, sums) in sums.iter_mut().enumerate() {
        // The last block is followed by the first one's next segment.
        let ahead = match block + 1 < blocks {
            true => stride,
            false => (segment.vectors.len() * B * BLOCK).wrapping_sub(block * stride),
        };
        let codes = m.block(block, segment.vectors.clone()).as_chunks::<B>().0.as_chunks::<16>().0;
        for (half, sums) in sums.as_chunks_mut::<32>().0.iter_mut().enumerate() {
            // The sums are indexed by set of 16 rows, then plane, then half of the set.
            let mut totals = [[[vdupq_n_u16(0); 2]; 2]; 2];
            let tables = segment.planes.chunks_exact(S * 2 * runs);
            for (codes, table) in codes.as_chunks::<4>().0.iter().zip(tables) {
                let codes = [&codes[half * 2], &codes[half * 2 + 1]];
                prefetch(codes[0], ahead);
                prefetch(codes[1], ahead);
                let bytes = sum_stages(table, runs, [indices::<B, S>(codes[0]), indices(codes[1])]);
                for n in 0..2 {
                    for plane in 0..2 {
                        let [first, second] = &mut totals[n][plane];
                        *first = vaddw_u8(*first, vget_low_u8(bytes[n][plane]));
                        *second = vaddw_high_u8(*second, bytes[n][plane]);
                    }
                }
            }
            for (i, sums) in sums.as_chunks_mut::<8>().0.iter_mut().enumerate() {
                let [high, low] = totals[i / 2];
                add_totals(high[i % 2], low[i % 2], segment, sums);
            }
        }
    }
}

/// Each stage's indices for 16 rows.
#[inline]
#[target_feature(enable = "neon")]
fn indices<const B: usize, const S: usize>(codes: &[[u8; B]; 16]) -> [uint8x16_t; S] {
    let mut stages = [vdupq_n_u8(0); S];
    if B == 2 {
        // SAFETY: `codes` has 32 bytes.
        let uint8x16x2_t(a, b) = unsafe { vld2q_u8(codes.as_ptr().cast()) };
        stages.copy_from_slice(&[a, b]);
        return stages;
    }
    assert_eq!(B, 3);
    // SAFETY: `codes` has 48 bytes.
    let uint8x16x3_t(a, b, c) = unsafe { vld3q_u8(codes.as_ptr().cast()) };
    if B == S {
        stages.copy_from_slice(&[a, b, c]);
    } else {
        let mask = vdupq_n_u8(63);
        let second = vandq_u8(vsliq_n_u8::<2>(vshrq_n_u8::<6>(a), b), mask);
        let third = vandq_u8(vsliq_n_u8::<4>(vshrq_n_u8::<4>(b), c), mask);
        stages.copy_from_slice(&[vandq_u8(a, mask), second, third, vshrq_n_u8::<2>(c)]);
    }
    stages
}

/// Looks up two sets of 16 rows in both planes of one vector's table, and sums over the stages.
#[inline]
#[target_feature(enable = "neon")]
fn sum_stages<const S: usize>(
    table: &[Line],
    runs: usize,
    picks: [[uint8x16_t; S]; 2],
) -> [[uint8x16_t; 2]; 2] {
    let mut bytes = [[vdupq_n_u8(0); 2]; 2];
    for stage in 0..S {
        for run in 0..runs {
            // An index into another run finds zero, so the runs add up.
            let base = vdupq_n_u8(run as u8 * 64);
            let picks = [veorq_u8(picks[0][stage], base), veorq_u8(picks[1][stage], base)];
            for plane in 0..2 {
                let line = &table[(stage * 2 + plane) * runs + run];
                [bytes[0][plane], bytes[1][plane]] =
                    add_line([bytes[0][plane], bytes[1][plane]], line, picks);
            }
        }
    }
    bytes
}

/// Adds `line[pick]`, or zero past its end, to each byte of `sums`.
///
/// Lookups by `tbl` need not wait for each other, as those by `tbx` do. Given intrinsics, the
/// compiler loads many lines ahead and spills them.
#[inline(always)]
fn add_line(mut sums: [uint8x16_t; 2], line: &Line, picks: [uint8x16_t; 2]) -> [uint8x16_t; 2] {
    // SAFETY: this reads the 64 bytes of `line`, and writes only the registers that it names.
    unsafe {
        asm!(
            "ld1 {{v28.16b-v31.16b}}, [{line}]",
            "tbl v26.16b, {{v28.16b-v31.16b}}, {first_pick:v}.16b",
            "tbl v27.16b, {{v28.16b-v31.16b}}, {second_pick:v}.16b",
            "add {first:v}.16b, {first:v}.16b, v26.16b",
            "add {second:v}.16b, {second:v}.16b, v27.16b",
            line = in(reg) line,
            first_pick = in(vreg) picks[0],
            second_pick = in(vreg) picks[1],
            first = inout(vreg) sums[0],
            second = inout(vreg) sums[1],
            out("v26") _, out("v27") _, out("v28") _, out("v29") _, out("v30") _, out("v31") _,
            options(readonly, nostack, preserves_flags),
        );
    }
    sums
}

#[inline]
#[target_feature(enable = "neon")]
fn add_totals(high: uint16x8_t, low: uint16x8_t, segment: &Segment, sums: &mut [f32; 8]) {
    let totals: [int32x4_t; 2] = cast([
        vaddw_u16(vshll_n_u16::<6>(vget_low_u16(high)), vget_low_u16(low)),
        vaddw_high_u16(vshll_high_n_u16::<6>(high), low),
    ]);
    for (sums, total) in sums.as_chunks_mut::<4>().0.iter_mut().zip(totals) {
        let total = vcvtq_f32_s32(vsubq_s32(total, vdupq_n_s32(segment.bias)));
        *sums = cast(vfmaq_n_f32(cast(*sums), total, segment.scale));
    }
}
