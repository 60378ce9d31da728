//! The product of one token and an RVQ matrix. A float codebook entry is exactly one register.

use std::arch::x86_64::*;

use bytemuck::{cast, cast_slice, cast_slice_mut};

use super::prefetch;
use crate::formats::codebooks::by_layout;
use crate::formats::{BLOCK, Rvq, VECTOR};

/// How many vector positions each strip of eight rows covers before the next strip has its turn.
/// Their indices and the codebooks together fit a 32 KiB cache.
const DEPTH: usize = 8;
/// How far ahead indices are prefetched.
const PREFETCH_BYTES: usize = 3072;

#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn product(m: &Rvq, x: &[[f32; VECTOR]], sums: &mut [[f32; BLOCK]]) {
    by_layout!(m.books, multiply(m, x, sums));
}

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
fn multiply<const B: usize, const S: usize>(
    m: &Rvq,
    x: &[[f32; VECTOR]],
    sums: &mut [[f32; BLOCK]],
) {
    let books = &m.books.floats[..S];
    let mut places = [[[_mm_setzero_si128(); S]; BLOCK / 8]; DEPTH];
    for (block, sums) in sums.iter_mut().enumerate() {
        let codes = m.block(block, 0..x.len()).as_chunks::<B>().0.as_chunks::<8>().0;
        let mut totals = [[_mm256_setzero_ps(); 8]; BLOCK / 8];
        for (codes, x) in codes.as_chunks::<{ BLOCK / 8 }>().0.chunks(DEPTH).zip(x.chunks(DEPTH)) {
            for (codes, places) in codes.iter().zip(&mut places) {
                locate::<B, S, 5>(codes, places);
            }
            for (strip, totals) in totals.iter_mut().enumerate() {
                let mut rows = *totals;
                for ((codes, places), &x) in codes.iter().zip(&places).zip(x) {
                    prefetch(&codes[strip], PREFETCH_BYTES);
                    let places: &[u32] = cast_slice(&places[strip]);
                    for r in 0..8 {
                        for stage in 0..S {
                            let i = r * S + stage;
                            let place = (places[i / 2] >> (i % 2 * 16)) as u16;
                            // SAFETY: a place is a byte times the size of an entry, and a codebook
                            // has 256 entries.
                            let entry = unsafe { *books[stage].0.as_ptr().byte_add(place.into()) };
                            rows[r] = _mm256_fmadd_ps(cast(entry), cast(x), rows[r]);
                        }
                    }
                }
                *totals = rows;
            }
        }
        for (sums, rows) in sums.as_chunks_mut::<8>().0.iter_mut().zip(totals) {
            *sums = cast(_mm256_add_ps(cast(*sums), sum_each(rows)));
        }
    }
}

/// The sum of each register's floats.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn sum_each([a, b, c, d, e, f, g, h]: [__m256; 8]) -> __m256 {
    let first = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
    let second = _mm256_hadd_ps(_mm256_hadd_ps(e, f), _mm256_hadd_ps(g, h));
    let low = _mm256_permute2f128_ps::<0x20>(first, second);
    _mm256_add_ps(low, _mm256_permute2f128_ps::<0x31>(first, second))
}

/// Widens the indices of one vector position to 16 bits, by row and stage, and multiplies them by
/// `1 << SHIFT`. Doing so sixteen at a time spares every lookup some instructions.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn locate<const B: usize, const S: usize, const SHIFT: i32>(
    codes: &[[[u8; B]; 8]; BLOCK / 8],
    places: &mut [[__m128i; S]; BLOCK / 8],
) {
    let places = cast_slice_mut::<_, u16>(places).as_chunks_mut::<16>().0;
    let bytes = codes.as_flattened().as_flattened();
    if B == S {
        for (place, &bytes) in places.iter_mut().zip(bytes.as_chunks::<16>().0) {
            *place = cast(_mm256_slli_epi16::<SHIFT>(_mm256_cvtepu8_epi16(cast(bytes))));
        }
        return;
    }
    // Each index takes the two bytes around it, and is moved to their top six bits.
    let around: [[u8; 8]; 4] = const {
        let (mut around, mut i) = ([[0; 8]; 4], 0);
        while i < 32 {
            around[i / 8][i % 8] = (i / 8 * 3) as u8 + [0, 1, 0, 1, 1, 2, 1, 2][i % 8];
            i += 1;
        }
        around
    };
    let lifts = cast([[1i16 << 10, 1 << 4, 1 << 6, 1]; 4]);
    for (places, bytes) in places.as_chunks_mut::<2>().0.iter_mut().zip(bytes.as_chunks::<24>().0) {
        for half in 0..2 {
            // The second load starts four bytes early, so as to end with the rows.
            let around = _mm256_add_epi8(cast(around), _mm256_set1_epi8(half as i8 * 4));
            let words = _mm256_broadcastsi128_si256(cast(bytes[half * 8..].as_chunks::<16>().0[0]));
            let lifted = _mm256_mullo_epi16(_mm256_shuffle_epi8(words, around), lifts);
            places[half] = cast(_mm256_slli_epi16::<SHIFT>(_mm256_srli_epi16::<10>(lifted)));
        }
    }
}
