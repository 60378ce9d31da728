//! Transposing row-major weights into panels, and the VNNI matrix product on panels.

use std::arch::x86_64::*;
use std::hint::black_box;

use bytemuck::cast;

use super::lanes::nibbles;
use super::prefetch;
use crate::backends::layouts::{Group, HIGH_SHIFT, OUTLIERS, Panel, ROTATED_GROUPS};
use crate::backends::portable::tile::{self, mx_group};
use crate::formats::{BLOCK, Code, GROUP, Grouped, mx_blocks};
use crate::memory::Upcoming;

/// Gathers the even bytes of two registers.
const EVEN_BYTES: [u8; 64] = {
    let (mut places, mut i) = ([0; 64], 0);
    while i < 64 {
        places[i] = 2 * i as u8;
        i += 1;
    }
    places
};

#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
pub(super) fn pack(m: &Grouped, first: usize, panels: &mut [Panel]) {
    if m.code == Code::Q3 {
        return tile::pack_grouped(m, first, panels);
    }
    let last = m.rows() - 1;
    for quarter in 0..=last.min(BLOCK - 1) / 16 {
        let mut rows = [m.row(last); 16];
        for (r, row) in rows.iter_mut().enumerate() {
            *row = m.row(last.min(quarter * 16 + r));
        }
        // The hardware prefetcher misses sixteen short streams, so each row prefetches the row 16
        // below it.
        let ahead = 16 * m.row_bytes;
        for (panel, group) in panels.iter_mut().zip(first..) {
            let ([even, odd], scales) = match m.code {
                Code::Q8 => q8(&rows, group, ahead),
                Code::Mx => mxfp4(&rows, group, ahead),
                Code::Q3 | Code::Q4 => q4(&rows, group, ahead),
            };
            panel.scale.as_chunks_mut::<16>().0[quarter] = cast(scales);
            for i in 0..16 {
                panel.values[i * 2].as_chunks_mut::<16>().0[quarter] = cast(even[i]);
                panel.values[i * 2 + 1].as_chunks_mut::<16>().0[quarter] = cast(odd[i]);
            }
        }
    }
}

#[inline]
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
fn q4(rows: &Rows, group: usize, ahead: usize) -> Expanded {
    let mut words = [_mm512_setzero_si512(); 16];
    for r in 0..16 {
        let codes = &rows[r].0.as_chunks::<64>().0[group];
        prefetch(codes, ahead);
        words[r] = cast(*codes);
    }
    let (mut even, mask) = (transpose(words), _mm512_set1_epi8(-16));
    let mut odd = even;
    // Moving a nibble to the high half of its byte turns its offset of 8 into the panel's 128.
    for i in 0..16 {
        even[i] = _mm512_and_si512(_mm512_slli_epi16::<4>(even[i]), mask);
        odd[i] = _mm512_and_si512(odd[i], mask);
    }
    ([even, odd], _mm512_mul_ps(halves(rows, group), _mm512_set1_ps(1.0 / 16.0)))
}

#[inline]
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
fn q8(rows: &Rows, group: usize, ahead: usize) -> Expanded {
    let (mut even, mut odd) = ([_mm512_setzero_si512(); 16], [_mm512_setzero_si512(); 16]);
    let (evens, offset) = (cast(EVEN_BYTES), _mm512_set1_epi8(i8::MIN));
    let odds = _mm512_add_epi8(evens, _mm512_set1_epi8(1));
    for r in 0..16 {
        let [first, second] = &rows[r].0.as_chunks::<64>().0.as_chunks::<2>().0[group];
        prefetch(first, ahead);
        prefetch(second, ahead);
        let first = _mm512_xor_si512(cast(*first), offset);
        let second = _mm512_xor_si512(cast(*second), offset);
        even[r] = _mm512_permutex2var_epi8(first, evens, second);
        odd[r] = _mm512_permutex2var_epi8(first, odds, second);
    }
    ([transpose(even), transpose(odd)], halves(rows, group))
}

#[inline]
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
fn mxfp4(rows: &Rows, group: usize, ahead: usize) -> Expanded {
    let (mut even, mut odd) = ([_mm512_setzero_si512(); 16], [_mm512_setzero_si512(); 16]);
    let mut scales = [0.0; 16];
    let spare = &mut [0; 64];
    for r in 0..16 {
        prefetch(rows[r].0, group * 64 + ahead);
        let (codes, powers) = mx_blocks(rows[r], group, spare);
        let (scale, [a, b, c, d]) = mx_group(powers);
        let (levels, [low, high]) = (cast([*a, *b, *c, *d]), nibbles(codes));
        (even[r], odd[r]) = (_mm512_shuffle_epi8(levels, low), _mm512_shuffle_epi8(levels, high));
        scales[r] = scale;
    }
    ([transpose(even), transpose(odd)], cast(scales))
}

/// Each row's f16 scale for a group.
#[inline]
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
fn halves(rows: &Rows, group: usize) -> __m512 {
    let mut halves = [[0; 2]; 16];
    for r in 0..16 {
        halves[r] = rows[r].1.as_chunks::<2>().0[group];
    }
    _mm512_cvtph_ps(cast(halves))
}

/// Transposes 16 × 16 words.
#[inline]
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
fn transpose(mut a: [__m512i; 16]) -> [__m512i; 16] {
    let mut b = a;
    for i in (0..16).step_by(2) {
        b[i] = _mm512_unpacklo_epi32(a[i], a[i + 1]);
        b[i + 1] = _mm512_unpackhi_epi32(a[i], a[i + 1]);
    }
    for i in (0..16).step_by(4) {
        a[i] = _mm512_unpacklo_epi64(b[i], b[i + 2]);
        a[i + 1] = _mm512_unpackhi_epi64(b[i], b[i + 2]);
        a[i + 2] = _mm512_unpacklo_epi64(b[i + 1], b[i + 3]);
        a[i + 3] = _mm512_unpackhi_epi64(b[i + 1], b[i + 3]);
    }
    for i in [0, 1, 2, 3, 8, 9, 10, 11] {
        b[i] = _mm512_shuffle_i32x4::<0x88>(a[i], a[i + 4]);
        b[i + 4] = _mm512_shuffle_i32x4::<0xdd>(a[i], a[i + 4]);
    }
    for i in 0..8 {
        a[i] = _mm512_shuffle_i32x4::<0x88>(b[i], b[i + 8]);
        a[i + 8] = _mm512_shuffle_i32x4::<0xdd>(b[i], b[i + 8]);
    }
    a
}

#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
pub(super) fn product(panels: &[Panel], x: &[&[Group]], sums: &mut [[f32; BLOCK]]) {
    match x.len() {
        1 => tokens::<1>(panels, x, sums),
        2 => tokens::<2>(panels, x, sums),
        3 => tokens::<3>(panels, x, sums),
        4 => tokens::<4>(panels, x, sums),
        5 => tokens::<5>(panels, x, sums),
        _ => tokens::<6>(panels, x, sums),
    }
}

/// Multiplies the panels by `T` tokens. The integer sums of their 64 rows fill the registers, so
/// the float sums stay in memory.
#[inline(never)]
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
fn tokens<const T: usize>(panels: &[Panel], x: &[&[Group]], sums: &mut [[f32; BLOCK]]) {
    let (x, sums) = (&x[..T], &mut sums[..T]);
    for (number, panel) in panels.iter().enumerate() {
        let mut groups = [&x[0][number]; T];
        let mut dots = [[_mm512_setzero_si512(); 4]; T];
        for t in 0..T {
            groups[t] = &x[t][number];
            for outlier in 0..OUTLIERS {
                let run = groups[t].outliers[outlier] as usize % (GROUP / 4);
                add_run(&mut dots[t], cast(panel.values[run]), groups[t].high[outlier]);
            }
            let bias = _mm512_set1_epi32(groups[t].bias);
            for i in 0..4 {
                dots[t][i] = _mm512_add_epi32(_mm512_slli_epi32::<HIGH_SHIFT>(dots[t][i]), bias);
            }
        }
        for run in 0..GROUP / 4 {
            let weights = cast(panel.values[run]);
            for t in 0..T {
                add_run(&mut dots[t], weights, groups[t].values[run]);
            }
        }
        for t in 0..T {
            add_scaled(&mut sums[t], dots[t], cast(panel.scale), groups[t].scale);
        }
    }
}

/// The product for trellis codes, whose panels share their scales.
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
pub(super) fn rotated_product(
    panels: &[Panel],
    x: &[&[Group]],
    sums: &mut [[f32; BLOCK]],
    upcoming: &mut Upcoming,
) {
    match x.len() {
        1 => rotated_tokens::<1>(panels, x, sums, upcoming),
        2 => rotated_tokens::<2>(panels, x, sums, upcoming),
        3 => rotated_tokens::<3>(panels, x, sums, upcoming),
        4 => rotated_tokens::<4>(panels, x, sums, upcoming),
        5 => rotated_tokens::<5>(panels, x, sums, upcoming),
        _ => rotated_tokens::<6>(panels, x, sums, upcoming),
    }
}

#[inline(never)]
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
fn rotated_tokens<const T: usize>(
    panels: &[Panel],
    x: &[&[Group]],
    sums: &mut [[f32; BLOCK]],
    upcoming: &mut Upcoming,
) {
    let (x, sums, mut ahead) = (&x[..T], &mut sums[..T], *upcoming);
    let mut dots = [[_mm512_setzero_si512(); 4]; T];
    for t in 0..T {
        dots[t] = [_mm512_set1_epi32(total_bias(x[t])); 4];
    }
    for (number, panel) in panels.iter().enumerate() {
        let mut groups = [&x[0][number]; T];
        for t in 1..T {
            groups[t] = &x[t][number];
        }
        for run in 0..GROUP / 4 {
            ahead.prefetch(1);
            let weights = cast(panel.values[run]);
            for t in 0..T {
                add_run(&mut dots[t], weights, groups[t].values[run]);
            }
        }
    }
    let scales = cast(panels[0].scale);
    for t in 0..T {
        add_scaled(&mut sums[t], dots[t], scales, x[t][0].scale);
    }
    *upcoming = ahead;
}

/// The sum of the biases of one token's rotated groups.
#[inline(always)]
pub(super) fn total_bias(groups: &[Group]) -> i32 {
    const { assert!(ROTATED_GROUPS == 2) };
    groups[0].bias.wrapping_add(groups.get(1).map_or(0, |group| group.bias))
}

/// Adds one token's integer products with 64 rows to its sums, with the scales of both.
#[inline]
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
pub(super) fn add_scaled(
    sums: &mut [f32; BLOCK],
    dots: [__m512i; 4],
    row_scales: [__m512; 4],
    scale: f32,
) {
    let sums = sums.as_chunks_mut::<16>().0;
    for i in 0..4 {
        let scale = _mm512_mul_ps(row_scales[i], _mm512_set1_ps(scale));
        sums[i] = cast(_mm512_fmadd_ps(_mm512_cvtepi32_ps(dots[i]), scale, cast(sums[i])));
    }
}

/// Adds four columns of one token to the sums of 64 rows.
#[inline]
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
fn add_run(dots: &mut [__m512i; 4], weights: [__m512i; 4], x: [i8; 4]) {
    let x = _mm512_set1_epi32(cast(x));
    for i in 0..4 {
        dots[i] = _mm512_dpbusd_epi32(dots[i], weights[i], x);
    }
}

#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
pub(super) fn peak_int8_loop(rounds: usize) -> usize {
    let (factor, mut sums) = black_box((_mm512_set1_epi8(3), [_mm512_setzero_si512(); 12]));
    for _ in 0..rounds {
        for sum in &mut sums {
            *sum = _mm512_dpbusd_epi32(*sum, factor, factor);
        }
    }
    rounds * black_box(sums).len() * 64
}

/// The codes and scales of sixteen rows.
type Rows<'a> = [(&'a [u8], &'a [u8]); 16];
/// Sixteen expanded rows and their scales. For each eight columns, one register has the four even
/// ones of every row, and another the four odd ones.
type Expanded = ([[__m512i; 16]; 2], __m512);
