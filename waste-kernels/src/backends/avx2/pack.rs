//! Expanding weights into panels.
//!
//! A panel's bytes are offset by 128, except that without VNNI Q4G keeps its nibbles as they are
//! stored, and trellis codes keep their six bits.

use std::arch::x86_64::*;

use bytemuck::{cast, cast_mut, cast_slice};

use super::rvq::locate;
use super::{nibbles, prefetch};
use crate::backends::layouts::Panel;
use crate::backends::portable::tile::mx_group;
use crate::formats::codebooks::{TILE_ORDER, by_layout};
use crate::formats::{BLOCK, Code, GROUP, Grouped, Rvq, VECTOR, integer, mx_blocks};

/// Eight rows of a panel, by run of four columns.
pub(super) type Strip = [__m256i; GROUP / 4];
/// The values of a panel.
pub(super) type Strips = [Strip; BLOCK / 8];
/// The codes and scales of eight rows.
type Rows<'a> = [(&'a [u8], &'a [u8]); 8];

#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn grouped(vnni: bool, m: &Grouped, first: usize, panels: &mut [Panel]) {
    let last = m.rows() - 1;
    for strip in 0..=last.min(BLOCK - 1) / 8 {
        let mut rows = [m.row(last); 8];
        for (r, row) in rows.iter_mut().enumerate() {
            *row = m.row(last.min(strip * 8 + r));
        }
        // The hardware prefetcher misses streams this short, so each row prefetches the row 16
        // below it.
        let ahead = 16 * m.row_bytes;
        for (panel, group) in panels.iter_mut().zip(first..) {
            let out = &mut cast_mut::<_, Strips>(&mut panel.values)[strip];
            panel.scale.as_chunks_mut::<8>().0[strip] = cast(match m.code {
                Code::Q3 => q3(&rows, group, out),
                Code::Q4 => q4(vnni, &rows, group, ahead, out),
                Code::Q8 => q8(&rows, group, ahead, out),
                Code::Mx => mxfp4(&rows, group, ahead, out),
            });
        }
    }
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn q3(rows: &Rows, group: usize, out: &mut Strip) -> __m256 {
    let out: &mut [[[i8; 4]; 8]; GROUP / 4] = cast_mut(out);
    for r in 0..8 {
        for vector in 0..GROUP / VECTOR {
            let codes = &rows[r].0[(group * GROUP / VECTOR + vector) * 3..][..4];
            for (place, column) in TILE_ORDER.into_iter().enumerate() {
                out[vector * 2 + place / 4][r][place % 4] =
                    integer(Code::Q3, codes, column) ^ i8::MIN;
            }
        }
    }
    halves(rows, group)
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn q4(vnni: bool, rows: &Rows, group: usize, ahead: usize, out: &mut Strip) -> __m256 {
    // A nibble is offset by 8, so adding 120 gives it the panel's offset of 128.
    let offset = _mm256_set1_epi8(if vnni { 120 } else { 0 });
    for half in 0..2 {
        let mut words = [offset; 8];
        for r in 0..8 {
            let codes = &rows[r].0.as_chunks::<64>().0[group];
            if half == 0 {
                prefetch(codes, ahead);
            }
            words[r] = cast::<_, [__m256i; 2]>(*codes)[half];
        }
        let words = transpose(words);
        for i in 0..8 {
            let [even, odd] = nibbles(words[i]);
            out[half * 16 + i * 2] = _mm256_add_epi8(even, offset);
            out[half * 16 + i * 2 + 1] = _mm256_add_epi8(odd, offset);
        }
    }
    halves(rows, group)
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn q8(rows: &Rows, group: usize, ahead: usize, out: &mut Strip) -> __m256 {
    let order = cast([[0u8, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15]; 2]);
    let offset = _mm256_set1_epi8(i8::MIN);
    for (quarter, out) in out.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        let mut words = [offset; 8];
        for r in 0..8 {
            let codes = &rows[r].0.as_chunks::<32>().0.as_chunks::<4>().0[group][quarter];
            prefetch(codes, ahead);
            words[r] = _mm256_xor_si256(_mm256_shuffle_epi8(cast(*codes), order), offset);
        }
        *out = transpose(words);
    }
    halves(rows, group)
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn mxfp4(rows: &Rows, group: usize, ahead: usize, out: &mut Strip) -> __m256 {
    let blank = [[_mm256_setzero_si256(); 8]; 2];
    let (mut even, mut odd, mut scales) = (blank, blank, [0.0; 8]);
    let spare = &mut [0; 64];
    for r in 0..8 {
        prefetch(rows[r].0, group * 64 + ahead);
        let (codes, powers) = mx_blocks(rows[r], group, spare);
        let (scale, [a, b, c, d]) = mx_group(powers);
        let [codes, levels]: [[__m256i; 2]; 2] = [cast(*codes), cast([*a, *b, *c, *d])];
        for half in 0..2 {
            let ([low, high], levels) = (nibbles(codes[half]), levels[half]);
            even[half][r] = _mm256_shuffle_epi8(levels, low);
            odd[half][r] = _mm256_shuffle_epi8(levels, high);
        }
        scales[r] = scale;
    }
    for half in 0..2 {
        let (even, odd) = (transpose(even[half]), transpose(odd[half]));
        for i in 0..8 {
            (out[half * 16 + i * 2], out[half * 16 + i * 2 + 1]) = (even[i], odd[i]);
        }
    }
    cast(scales)
}

/// Each row's f16 scale for a group.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn halves(rows: &Rows, group: usize) -> __m256 {
    let mut halves = [[0; 2]; 8];
    for r in 0..8 {
        halves[r] = rows[r].1.as_chunks::<2>().0[group];
    }
    _mm256_cvtph_ps(cast(halves))
}

/// Transposes 8 × 8 words.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn transpose(mut a: [__m256i; 8]) -> [__m256i; 8] {
    let mut b = a;
    for i in [0, 2, 4, 6] {
        b[i] = _mm256_unpacklo_epi32(a[i], a[i + 1]);
        b[i + 1] = _mm256_unpackhi_epi32(a[i], a[i + 1]);
    }
    for i in [0, 4] {
        a[i] = _mm256_unpacklo_epi64(b[i], b[i + 2]);
        a[i + 1] = _mm256_unpackhi_epi64(b[i], b[i + 2]);
        a[i + 2] = _mm256_unpacklo_epi64(b[i + 1], b[i + 3]);
        a[i + 3] = _mm256_unpackhi_epi64(b[i + 1], b[i + 3]);
    }
    for i in 0..4 {
        b[i] = _mm256_permute2x128_si256::<0x20>(a[i], a[i + 4]);
        b[i + 4] = _mm256_permute2x128_si256::<0x31>(a[i], a[i + 4]);
    }
    b
}

#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn rvq(m: &Rvq, first: usize, panels: &mut [Panel]) {
    by_layout!(m.books, expand(m, first, panels));
}

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
fn expand<const B: usize, const S: usize>(m: &Rvq, first: usize, panels: &mut [Panel]) {
    let books = &m.books.bytes[..S];
    let codes = m.block(0, first * GROUP / VECTOR..m.vectors).as_chunks::<B>().0.as_chunks::<8>().0;
    let codes = codes.as_chunks::<{ BLOCK / 8 }>().0;
    let mut places = [[_mm_setzero_si128(); S]; BLOCK / 8];
    for (panel, codes) in panels.iter_mut().zip(codes.chunks(GROUP / VECTOR)) {
        let strips: &mut Strips = cast_mut(&mut panel.values);
        for (vector, codes) in (0..GROUP / VECTOR).zip(codes) {
            if B != S {
                locate::<B, S, 0>(codes, &mut places);
            }
            for ((strip, codes), places) in strips.iter_mut().zip(codes).zip(&places) {
                prefetch(codes, 3072);
                let mut words = [0; 8];
                for r in 0..8 {
                    // No byte carries, so one addition serves all eight columns.
                    for stage in 0..S {
                        let pick = match B == S {
                            true => codes[r][stage],
                            false => cast_slice::<_, u8>(places)[(r * S + stage) * 2],
                        };
                        words[r] += u64::from_ne_bytes(books[stage].entries[usize::from(pick)]);
                    }
                }
                let [a, b, c, d, e, f, g, h] = words;
                let (left, right) = (cast([a, b, e, f]), cast([c, d, g, h]));
                strip[vector * 2] = cast(_mm256_shuffle_ps::<0x88>(left, right));
                strip[vector * 2 + 1] = cast(_mm256_shuffle_ps::<0xdd>(left, right));
            }
        }
    }
}
