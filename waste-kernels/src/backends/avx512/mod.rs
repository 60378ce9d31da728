//! The kernels for AVX-512 with VBMI and VNNI, which Ice Lake, Zen 4 and later CPUs have. On Linux
//! they also use AMX where it is present, as on Sapphire Rapids and later.

#[cfg(target_os = "linux")]
mod amx;
mod lanes;
mod pairs;
mod rvq;
mod strips;
mod tile;
mod trellis;

use std::arch::x86_64::*;
use std::sync::LazyLock;

use bytemuck::cast;

use crate::backends::isa::{Isa, MAX_TILE_TOKENS, Simd, TILE_TOKENS};
use crate::backends::layouts::{Group, Lanes, Line, Panel, Segment, TrellisLanes};
use crate::formats::codebooks::Codebooks;
use crate::formats::{BLOCK, Code, Grouped, Rvq, Trellis};
use crate::memory::{GridMut, Upcoming, prefetch};

/// Proof that this CPU has AVX-512 F, BW, VL, DQ, VBMI and VNNI, and AMX if `amx` is set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Avx512 {
    amx: bool,
    is_amd: bool,
}

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vbmi")
            && is_x86_feature_detected!("avx512vnni");
        // The maker's name starts in this register. Asking traps in a virtual machine.
        static IS_AMD: LazyLock<bool> = LazyLock::new(|| __cpuid(0).ebx.to_le_bytes() == *b"Auth");
        found.then(|| Self { amx: false, is_amd: *IS_AMD })
    }

    #[cfg(target_os = "linux")]
    pub fn with_amx(self) -> Option<Self> {
        amx::is_present().then_some(Self { amx: true, ..self })
    }

    /// Whether products may use AMX. The first call asks the system.
    fn uses_amx(self) -> bool {
        #[cfg(target_os = "linux")]
        if self.amx {
            return amx::is_usable(self);
        }
        false
    }

    pub fn name(self) -> &'static str {
        if self.amx { "amx" } else { "avx512" }
    }
}

#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
fn enabled<R>(work: impl FnOnce() -> R) -> R {
    work()
}

impl Simd for Avx512 {
    type V = __m512;
    const WIDE: bool = true;

    #[inline(always)]
    fn run<R>(self, work: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves the features.
        unsafe { enabled(work) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_set1_ps(value) }
    }

    #[inline(always)]
    fn load(self, from: &[f32; 16]) -> __m512 {
        cast(*from)
    }

    #[inline(always)]
    fn load_halves(self, from: &[u8; 32]) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_cvtph_ps(cast(*from)) }
    }

    #[inline(always)]
    fn load_signed_bytes(self, from: &[u8; 16]) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(cast(*from))) }
    }

    #[inline(always)]
    fn load_nibbles(self, from: [u8; 8]) -> __m512 {
        let values = cast(std::array::from_fn::<_, 16, _>(|nibble| nibble as f32 - 8.0));
        let starts = cast(std::array::from_fn::<_, 16, _>(|lane| 4 * lane as u32));
        // SAFETY: `self` proves the features.
        unsafe {
            let nibbles = _mm512_multishift_epi64_epi8(starts, _mm512_set1_epi64(cast(from)));
            _mm512_permutexvar_ps(nibbles, values)
        }
    }

    #[inline(always)]
    fn store(self, value: __m512) -> [f32; 16] {
        cast(value)
    }

    #[inline(always)]
    fn mul(self, a: __m512, b: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_mul_ps(a, b) }
    }

    #[inline(always)]
    fn mul_add(self, a: __m512, b: __m512, c: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_fmadd_ps(a, b, c) }
    }

    #[inline(always)]
    fn sum(self, value: __m512) -> f32 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_reduce_add_ps(value) }
    }

    #[inline(always)]
    fn sum_each(self, [a, b, c, d]: [__m512; 4]) -> [f32; 4] {
        // SAFETY: `self` proves the features.
        unsafe {
            let ab = _mm512_add_ps(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
            let cd = _mm512_add_ps(_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
            let all =
                _mm512_add_ps(_mm512_shuffle_ps::<0x44>(ab, cd), _mm512_shuffle_ps::<0xee>(ab, cd));
            let half = _mm256_add_ps(_mm512_castps512_ps256(all), _mm512_extractf32x8_ps::<1>(all));
            cast(_mm_add_ps(_mm256_castps256_ps128(half), _mm256_extractf128_ps::<1>(half)))
        }
    }

    #[inline(always)]
    fn splat_half(self, half: [u8; 2]) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_cvtph_ps(_mm256_set1_epi16(i16::from_le_bytes(half))) }
    }

    #[inline(always)]
    fn join(self, low: &[f32; 8], high: &[f32; 8]) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_insertf32x8::<1>(_mm512_castps256_ps512(cast(*low)), cast(*high)) }
    }

    #[inline(always)]
    fn unzip(self, a: __m512, b: __m512) -> [__m512; 2] {
        let even = cast([0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30]);
        let odd = cast([1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31]);
        // SAFETY: `self` proves the features.
        unsafe { [_mm512_permutex2var_ps(a, even, b), _mm512_permutex2var_ps(a, odd, b)] }
    }

    #[inline(always)]
    fn hadamard(self, mut x: __m512) -> __m512 {
        const fn signs(distance: usize) -> [f32; 16] {
            let (mut signs, mut i) = ([1.0; 16], 0);
            while i < 16 {
                signs[i] = if i & distance == 0 { 1.0 } else { -1.0 };
                i += 1;
            }
            signs
        }
        let signs = const { [signs(1), signs(2), signs(4), signs(8)] };
        // SAFETY: `self` proves the features.
        unsafe {
            x = _mm512_fmadd_ps(x, cast(signs[0]), _mm512_permute_ps::<0xb1>(x));
            x = _mm512_fmadd_ps(x, cast(signs[1]), _mm512_permute_ps::<0x4e>(x));
            x = _mm512_fmadd_ps(x, cast(signs[2]), _mm512_shuffle_f32x4::<0xb1>(x, x));
            _mm512_fmadd_ps(x, cast(signs[3]), _mm512_shuffle_f32x4::<0x4e>(x, x))
        }
    }
}

impl Isa for Avx512 {
    const TABLES: bool = true;

    fn lanes_product(self, m: &Grouped, x: &[Lanes], out: &mut [f32]) {
        // SAFETY: `self` proves the features.
        unsafe {
            match self.is_amd && m.code == Code::Q8 {
                true => lanes::q8_in_two_streams(m, x, out),
                false => lanes::product(m, [x], [out]),
            }
        }
    }

    fn lanes_pair_product(self, m: &Grouped, x: [&[Lanes]; 2], out: [&mut [f32]; 2]) {
        // SAFETY: `self` proves the features.
        unsafe { lanes::product(m, x, out) }
    }

    fn build_table(self, books: &Codebooks, x: &[[i16; 8]], planes: &mut [Line]) {
        // SAFETY: `self` proves the features.
        unsafe { rvq::build(books, x, planes) }
    }

    fn table_product(self, m: &Rvq, segment: &Segment, sums: &mut [[f32; BLOCK]]) {
        // SAFETY: `self` proves the features.
        unsafe { rvq::product(m, segment, sums) }
    }

    #[inline(always)]
    fn trellis_product<const T: usize>(
        self,
        m: &Trellis,
        x: [&[TrellisLanes]; T],
        out: [&mut [f32]; T],
    ) {
        crate::backends::trellis::product(self, self, m, x, out);
    }

    fn pack_grouped(self, m: &Grouped, first: usize, panels: &mut [Panel]) {
        // SAFETY: `self` proves the features.
        unsafe { tile::pack(m, first, panels) }
    }

    fn pack_rvq(self, m: &Rvq, first: usize, panels: &mut [Panel]) {
        // SAFETY: `self` proves the features.
        unsafe { rvq::pack(m, first, panels) }
    }

    fn tile_product(self, panels: &[Panel], x: &[&[Group]], sums: &mut [[f32; BLOCK]]) {
        // SAFETY: `self` proves the features.
        unsafe { tile::product(panels, x, sums) }
    }

    fn trellis_product_without_panels(
        self,
        m: &Trellis,
        x: &[&[Group]],
        scratch: &mut [f32],
        out: &mut GridMut,
    ) -> bool {
        let most = if self.uses_amx() { TILE_TOKENS } else { strips::MAX_TOKENS };
        let suits = x.len() <= most && x.len() * strips::token_floats(m) <= scratch.len();
        if suits {
            // SAFETY: `self` proves the features.
            unsafe { strips::product(self, m, x, scratch, out) };
        }
        suits
    }

    fn trellis_tile_tokens(self) -> usize {
        if self.uses_amx() { MAX_TILE_TOKENS } else { TILE_TOKENS }
    }

    fn trellis_tile_product(
        self,
        panels: &[Panel],
        x: &[&[Group]],
        sums: &mut [[f32; BLOCK]],
        upcoming: &mut Upcoming,
    ) {
        // Both kernels give the same bits, so the number of tokens may choose between them.
        #[cfg(target_os = "linux")]
        if x.len() > TILE_TOKENS && self.uses_amx() {
            // SAFETY: `self` proves the features, and the system has allowed AMX.
            return unsafe { amx::product(panels, x, sums, upcoming) };
        }
        // SAFETY: `self` proves the features.
        unsafe { tile::rotated_product(panels, x, sums, upcoming) }
    }

    fn peak_int8_loop(self, rounds: usize) -> usize {
        // SAFETY: `self` proves the features.
        unsafe { tile::peak_int8_loop(rounds) }
    }
}
