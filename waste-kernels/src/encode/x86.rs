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

    use bytemuck::{cast, cast_ref};

    use crate::encode::Code;
    use crate::encode::groups::{self, GROUP};
    use crate::encode::search::{Entry, Keys, RUN, Residuals, parent_mask};
    use crate::encode::shortlist::{self, LIST_LEN, List, Nearest, Path, Scan, Stage, Steps};

    /// Proof that this CPU has AVX2.
    #[derive(Clone, Copy)]
    struct Avx2(());

    #[target_feature(enable = "avx2")]
    pub fn search(stages: &[Stage], slack: u32, targets: &[Steps], codes: &mut [Code]) {
        shortlist::search(Avx2(()), stages, slack, targets, codes);
    }

    impl Scan for Avx2 {
        #[inline(always)]
        fn nearest(self, lists: &[List; 256], paths: &[Path]) -> Nearest {
            // SAFETY: `self` proves the feature.
            unsafe { nearest(lists, paths) }
        }

        #[inline(always)]
        fn within(self, distances: &[u16; LIST_LEN], margin: u16) -> u32 {
            // SAFETY: `self` proves the feature.
            unsafe { within(cast(*distances), margin) }
        }
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn nearest(lists: &[List; 256], paths: &[Path]) -> Nearest {
        let (mut least, mut from) = ([_mm256_set1_epi16(-1); 2], [_mm256_setzero_si256(); 2]);
        let mut number = _mm256_setzero_si256();
        for path in paths {
            let list = &lists[usize::from(path.orthant)];
            let (pairs, halves): (&[[__m256i; 2]; 4], &[__m256i; 2]) =
                (cast_ref(&list.pairs), cast_ref(&list.halves));
            let residual = _mm256_set1_epi64x(cast(path.residual));
            let sizes = _mm256_abs_epi8(_mm256_max_epi8(residual, _mm256_set1_epi8(-127)));
            let pair =
                |first: i16| _mm256_shuffle_epi8(sizes, _mm256_set1_epi16(0x100 + 0x101 * first));
            let sizes = [pair(0), pair(2), pair(4), pair(6)];
            for half in 0..2 {
                let mut distance =
                    _mm256_add_epi16(halves[half], _mm256_set1_epi16(cast(path.distance)));
                for (pairs, sizes) in pairs.iter().zip(sizes) {
                    distance = _mm256_sub_epi16(distance, _mm256_maddubs_epi16(sizes, pairs[half]));
                }
                let lower = _mm256_min_epu16(least[half], distance);
                let stays = _mm256_cmpeq_epi16(lower, least[half]);
                from[half] = _mm256_max_epu16(from[half], _mm256_andnot_si256(stays, number));
                least[half] = lower;
            }
            number = _mm256_add_epi16(number, _mm256_set1_epi16(1));
        }
        Nearest { distances: cast(least), paths: cast(from) }
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn within([a, b]: [__m256i; 2], margin: u16) -> u32 {
        let [low, high]: [__m128i; 2] = cast(_mm256_min_epu16(a, b));
        let least = _mm256_broadcastw_epi16(_mm_minpos_epu16(_mm_min_epu16(low, high)));
        let limit = _mm256_adds_epu16(least, _mm256_set1_epi16(cast(margin)));
        let is_within = |x| _mm256_cmpeq_epi16(_mm256_min_epu16(x, limit), x);
        let bytes = _mm256_packs_epi16(is_within(a), is_within(b));
        cast(_mm256_movemask_epi8(_mm256_permute4x64_epi64::<0xd8>(bytes)))
    }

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
