//! The operations that attention in tiles is written in.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast_ref;

use super::Avx512;
use crate::backends::isa::Simd;
use crate::backends::pairs::{LEAST_EXPONENT, Pairs, fraction_weight};

impl Pairs for Avx512 {
    type Line = __m512i;
    type Sums = __m512i;

    #[inline(always)]
    fn pair(self, a: __m512, b: __m512) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe {
            let high = _mm512_slli_epi32::<16>(_mm512_cvtps_epi32(b));
            _mm512_mask_blend_epi16(0xaaaa_aaaa, _mm512_cvtps_epi32(a), high)
        }
    }

    #[inline(always)]
    fn add_dots(self, sums: __m512i, lanes: __m512i, line: &__m512i, at: usize) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe { add_dots(sums, lanes, _mm512_set1_epi32(cast_ref::<_, [i32; 16]>(line)[at])) }
    }

    #[inline(always)]
    fn floats(self, sums: __m512i) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_cvtepi32_ps(sums) }
    }

    #[inline(always)]
    fn add(self, a: __m512, b: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_add_ps(a, b) }
    }

    #[inline(always)]
    fn max(self, a: __m512, b: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_max_ps(a, b) }
    }

    #[inline(always)]
    fn weight(self, x: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe {
            let fraction = _mm512_reduce_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(x);
            let kept = _mm512_cmp_ps_mask::<_CMP_NLT_UQ>(x, self.splat(LEAST_EXPONENT));
            _mm512_maskz_scalef_ps(kept, fraction_weight(self, fraction), x)
        }
    }
}

/// `vpdpwssd`. The compiler would split the intrinsic into a multiplication and an addition.
#[inline]
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
fn add_dots(mut sums: __m512i, a: __m512i, b: __m512i) -> __m512i {
    // SAFETY: the features include the instruction, which touches only these registers.
    unsafe {
        asm!(
            "vpdpwssd {}, {}, {}",
            inout(zmm_reg) sums, in(zmm_reg) a, in(zmm_reg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}
