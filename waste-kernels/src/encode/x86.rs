//! The encoders' inner loops for AVX2 and AVX-512. [`portable`](super::portable) defines them.

pub(super) mod avx512 {
    use std::arch::x86_64::*;

    use bytemuck::cast;

    use crate::encode::groups::{self, GROUP};
    use crate::encode::search::{Entry, Keys, RUN, Residuals, parent_mask};

    #[target_feature(enable = "avx512f,avx512vnni")]
    pub fn scan<const KEEP: usize>(book: &[Entry], from: &[Residuals]) -> [Keys; KEEP] {
        let mut best = [_mm512_set1_epi32(i32::MAX); KEEP];
        let mask = _mm512_set1_epi32(!parent_mask(from.len()));
        for (parent, &pairs) in from.iter().enumerate() {
            let r: [__m512i; 4] = cast(pairs);
            let mut square = _mm512_setzero_si512();
            for r in r {
                square = _mm512_dpwssd_epi32(square, r, r);
            }
            let base = _mm512_and_si512(_mm512_slli_epi32::<3>(square), _mm512_set1_epi32(!0xFF));
            let tag = _mm512_set1_epi32((parent as i32) << 8);
            for run in book.as_chunks::<RUN>().0 {
                let mut least = _mm512_set1_epi32(i32::MAX);
                for entry in run {
                    let mut key = _mm512_set1_epi32(entry.bias);
                    for (&r, &pair) in r.iter().zip(&entry.factors) {
                        key = _mm512_dpwssd_epi32(key, r, _mm512_set1_epi32(cast(pair)));
                    }
                    least = _mm512_min_epi32(least, key);
                }
                let mut key =
                    _mm512_or_si512(_mm512_and_si512(_mm512_add_epi32(least, base), mask), tag);
                for best in &mut best {
                    (*best, key) = (_mm512_min_epi32(*best, key), _mm512_max_epi32(*best, key));
                }
            }
        }
        best.map(cast)
    }

    #[target_feature(enable = "avx512f")]
    pub fn best_scale(weights: &[f32; GROUP], bits: usize) -> f32 {
        groups::best_scale(weights, bits)
    }
}

pub(super) mod avx2 {
    use std::arch::x86_64::*;

    use bytemuck::cast;

    use crate::encode::groups::{self, GROUP};
    use crate::encode::search::{Entry, Keys, RUN, Residuals, parent_mask};

    #[target_feature(enable = "avx2")]
    pub fn scan<const KEEP: usize>(book: &[Entry], from: &[Residuals]) -> [Keys; KEEP] {
        let (low, high) = (scan_half::<KEEP>(book, from, 0), scan_half::<KEEP>(book, from, 1));
        std::array::from_fn(|rank| cast([low[rank], high[rank]]))
    }

    #[target_feature(enable = "avx2")]
    fn scan_half<const KEEP: usize>(
        book: &[Entry],
        from: &[Residuals],
        half: usize,
    ) -> [__m256i; KEEP] {
        let mut best = [_mm256_set1_epi32(i32::MAX); KEEP];
        let mask = _mm256_set1_epi32(!parent_mask(from.len()));
        for (parent, &pairs) in from.iter().enumerate() {
            let r = cast::<_, [[__m256i; 2]; 4]>(pairs).map(|halves| halves[half]);
            let mut square = _mm256_setzero_si256();
            for r in r {
                square = _mm256_add_epi32(square, _mm256_madd_epi16(r, r));
            }
            let base = _mm256_and_si256(_mm256_slli_epi32::<3>(square), _mm256_set1_epi32(!0xFF));
            let tag = _mm256_set1_epi32((parent as i32) << 8);
            for run in book.as_chunks::<RUN>().0 {
                let mut least = _mm256_set1_epi32(i32::MAX);
                for entry in run {
                    let mut key = _mm256_set1_epi32(entry.bias);
                    for (&r, &pair) in r.iter().zip(&entry.factors) {
                        let product = _mm256_madd_epi16(r, _mm256_set1_epi32(cast(pair)));
                        key = _mm256_add_epi32(key, product);
                    }
                    least = _mm256_min_epi32(least, key);
                }
                let mut key =
                    _mm256_or_si256(_mm256_and_si256(_mm256_add_epi32(least, base), mask), tag);
                for best in &mut best {
                    (*best, key) = (_mm256_min_epi32(*best, key), _mm256_max_epi32(*best, key));
                }
            }
        }
        best
    }

    #[target_feature(enable = "avx2")]
    pub fn best_scale(weights: &[f32; GROUP], bits: usize) -> f32 {
        groups::best_scale(weights, bits)
    }
}
