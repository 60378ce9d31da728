//! One token times an RVQ matrix. A float codebook entry is exactly one register.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::prefetch;
use crate::codebooks::{by_layout, indices};
use crate::matrix::{BLOCK, Rvq, VECTOR};

/// Vector positions that each eight rows walk in turn. Their indices and the codebooks together
/// fit a 32 KiB cache.
const DEPTH: usize = 16;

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
    for (block, sums) in sums.iter_mut().enumerate() {
        let codes = m.block(block, 0..x.len()).as_chunks::<B>().0.as_chunks::<8>().0;
        let mut totals = [[_mm256_setzero_ps(); 8]; BLOCK / 8];
        for (codes, x) in codes.as_chunks::<{ BLOCK / 8 }>().0.chunks(DEPTH).zip(x.chunks(DEPTH)) {
            for (strip, totals) in totals.iter_mut().enumerate() {
                let mut rows = *totals;
                for (codes, &x) in codes.iter().zip(x) {
                    prefetch(&codes[strip], DEPTH * BLOCK * B);
                    for r in 0..8 {
                        let picks = indices::<B, S>(&codes[strip][r]);
                        for stage in 0..S {
                            let entry = cast(books[stage].0[picks[stage]]);
                            rows[r] = _mm256_fmadd_ps(entry, cast(x), rows[r]);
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
