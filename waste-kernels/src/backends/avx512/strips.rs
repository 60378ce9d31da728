//! The matrix product of trellis codes and the few tokens that an expert gets, without panels.
//!
//! Writing a panel takes as long as multiplying it by eight tokens. Here the planes of a *strip* of 16
//! rows are only transposed, and each register of weights multiplies all tokens as soon as it has been
//! decoded. The sums are those of the product on panels, to the bit.

use std::arch::x86_64::*;

use bytemuck::{Pod, Zeroable, cast, cast_slice_mut};

use super::Avx512;
use super::tile::total_bias;
use crate::backends::layouts::{Group, ROTATED_GROUPS};
use crate::backends::trellis::{Bytes, Planes, Reader, by_bits};
use crate::formats::trellis::{CHUNK, LEVEL_UNIT};
use crate::formats::{GROUP, Trellis};
use crate::memory::{GridMut, prefetch, stream};

/// The most tokens for which this is faster than panels.
pub(super) const MAX_TOKENS: usize = 64;
const ROWS: usize = 16;
/// The most tokens whose sums are held in registers.
const PASS_TOKENS: usize = 16;
/// The chunks of a *span*, which is the columns that share a scale.
const CHUNKS: usize = ROTATED_GROUPS * GROUP / CHUNK;
/// The bytes of a plane that a span takes.
const SPAN_BYTES: usize = 4 * CHUNKS;

/// One token's activations for a chunk, in runs of four.
type Chunk = [[i8; 4]; CHUNK / 4];

/// What one token's activations for a span have in common.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Span {
    scale: f32,
    bias: i32,
}

/// The floats of scratch memory that [`product`] needs for each token.
pub(super) fn token_floats(m: &Trellis) -> usize {
    m.plane_bytes.div_ceil(SPAN_BYTES) * (size_of::<Span>() + size_of::<[Chunk; CHUNKS]>()) / 4
}

/// Writes the products of `m` and the tokens `x`.
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
pub(super) fn product(
    s: Avx512,
    m: &Trellis,
    x: &[&[Group]],
    scratch: &mut [f32],
    out: &mut GridMut,
) {
    // The tokens are copied side by side, so that they are read in order through one address register.
    let (tokens, spans) = (x.len(), x.len() * m.plane_bytes.div_ceil(SPAN_BYTES));
    let (chunks, rest) = scratch.split_at_mut(spans * size_of::<[Chunk; CHUNKS]>() / 4);
    let chunks: &mut [Chunk] = cast_slice_mut(chunks);
    let spans: &mut [Span] = cast_slice_mut(&mut rest[..spans * size_of::<Span>() / 4]);
    for (token, groups) in x.iter().enumerate() {
        for (span, groups) in groups.chunks(ROTATED_GROUPS).enumerate() {
            spans[span * tokens + token] =
                Span { scale: groups[0].scale, bias: total_bias(groups) };
        }
        for (number, group) in groups.iter().enumerate() {
            for (chunk, &runs) in (number * GROUP / CHUNK..).zip(group.values.as_chunks().0) {
                chunks[chunk * tokens + token] = runs;
            }
        }
    }
    by_bits!(m, |BITS| strips::<BITS>(s, m, chunks, spans, out));
}

#[inline(never)]
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
fn strips<const BITS: usize>(
    s: Avx512,
    m: &Trellis,
    chunks: &[Chunk],
    spans: &[Span],
    out: &mut GridMut,
) {
    let (m, tokens) = (&Trellis { bits: BITS, ..*m }, out.rows());
    let per_pass = tokens.div_ceil(tokens.div_ceil(PASS_TOKENS));
    let mut sums = [_mm512_setzero_ps(); MAX_TOKENS];
    let zero = _mm512_setzero_si512();
    let mut planes = [Planes { low: zero, high: zero, plain: [zero; 3] }; CHUNKS];
    for top in (0..m.rows()).step_by(ROWS) {
        let (rows, sums) = (top..m.rows().min(top + ROWS), &mut sums[..tokens]);
        let (is_easy, row_scales) = (
            Reader::<false>(m).easy_rows(top, SPAN_BYTES) >= ROWS,
            row_scales(&m.scales[rows.clone()]),
        );
        sums.fill(_mm512_setzero_ps());
        for (span, at) in (0..m.plane_bytes).step_by(SPAN_BYTES).enumerate() {
            // SAFETY: the hasty reader gets only easy rows, and `at` lies within a plane.
            unsafe {
                match is_easy {
                    true => transpose::<BITS, false>(s, Reader(m), top, at, &mut planes),
                    false => transpose::<BITS, true>(s, Reader(m), top, at, &mut planes),
                }
            }
            let planes = &planes[..CHUNKS.min((m.plane_bytes - at) / 4)];
            let ahead = (m.first_row + top + ROWS) * m.row_bytes() + ROWS * BITS * at;
            let mut strip = Strip { planes, row_scales, tokens, ahead: Some((m.values, ahead)) };
            let mut first = 0;
            while first < tokens {
                let pass = first..tokens.min(first + per_pass);
                let (x, spans) =
                    (&chunks[span * CHUNKS * tokens + first..], &spans[span * tokens..]);
                strip.add_any::<BITS>(s, x, &spans[pass.clone()], &mut sums[pass.clone()]);
                (first, strip.ahead) = (pass.end, None);
            }
        }
        for (token, &sums) in sums.iter().enumerate() {
            let out = &mut out.row(token)[rows.clone()];
            // The tokens' rows lie too far apart for the hardware prefetcher.
            prefetch(out, 128);
            // SAFETY: the mask has a bit for each element of `out`.
            unsafe {
                _mm512_mask_storeu_ps(out.as_mut_ptr(), u16::MAX >> (ROWS - out.len()), sums)
            };
        }
    }
}

#[inline]
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
fn row_scales(halves: &[[u8; 2]]) -> __m512 {
    let mask = u16::MAX >> (ROWS - halves.len());
    // SAFETY: the mask has no more bits than there are halves.
    let halves = unsafe { _mm256_maskz_loadu_epi16(mask, halves.as_ptr().cast()) };
    _mm512_mul_ps(_mm512_cvtph_ps(halves), _mm512_set1_ps(LEVEL_UNIT))
}

/// Writes the planes of each chunk of the span at byte `at`, with a word for each row from `top` on.
///
/// # Safety
/// `reader` must suit those rows, and the span must start within a plane.
#[inline(never)]
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
unsafe fn transpose<const BITS: usize, const CAREFUL: bool>(
    s: Avx512,
    reader: Reader<CAREFUL>,
    top: usize,
    at: usize,
    out: &mut [Planes<__m512i>; CHUNKS],
) {
    let zero = _mm512_setzero_si512();
    // These are indexed by plane, by half of the strip, and by `r`, and hold the rows `r` and `r + 4`.
    let mut words = [[[zero; 4]; 2]; 5];
    for half in 0..2 {
        for r in 0..4 {
            let row = top + 8 * half + r;
            let Planes { low, high, plain } = Planes::read::<_, BITS>(
                s,
                #[inline(always)]
                // SAFETY: the caller vouches for the rows and the span, and `s` for the features.
                |source| unsafe {
                    let upper = _mm512_castsi256_si512(reader.read(row, source, at));
                    _mm512_inserti64x4::<1>(upper, reader.read(row + 4, source, at))
                },
            );
            for (words, plane) in words.iter_mut().zip([low, high, plain[0], plain[1], plain[2]]) {
                words[half][r] = plane;
            }
        }
    }
    for (plane, [upper, lower]) in words.into_iter().enumerate().take(BITS.max(3) + 1) {
        let (upper, lower) = (s.transpose(upper), s.transpose(lower));
        for chunk in 0..CHUNKS {
            let (upper, lower) = (upper[chunk % 4], lower[chunk % 4]);
            let to = match plane {
                0 => &mut out[chunk].low,
                1 => &mut out[chunk].high,
                _ => &mut out[chunk].plain[plane - 2],
            };
            *to = match chunk / 4 {
                0 => _mm512_shuffle_i32x4::<0x88>(upper, lower),
                _ => _mm512_shuffle_i32x4::<0xdd>(upper, lower),
            };
        }
    }
}

/// One span of a strip.
struct Strip<'a> {
    planes: &'a [Planes<__m512i>],
    row_scales: __m512,
    /// The tokens of all passes, which is the distance from one of their chunks to the next.
    tokens: usize,
    /// The codes of the matrix, and the place from which to prefetch as many as the span has.
    ahead: Option<(&'a [u8], usize)>,
}

impl Strip<'_> {
    #[inline]
    #[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
    fn add_any<const BITS: usize>(
        &self,
        s: Avx512,
        x: &[Chunk],
        spans: &[Span],
        sums: &mut [__m512],
    ) {
        macro_rules! by_tokens {
            ($($tokens:literal)*) => {
                match spans.len() {
                    $($tokens => self.add::<BITS, $tokens>(s, x, spans, sums),)*
                    _ => self.add::<BITS, PASS_TOKENS>(s, x, spans, sums),
                }
            };
        }
        by_tokens!(1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
    }

    /// Adds the products with each of `T` tokens to its sums.
    #[inline(never)]
    #[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
    fn add<const BITS: usize, const T: usize>(
        &self,
        s: Avx512,
        x: &[Chunk],
        spans: &[Span],
        sums: &mut [__m512],
    ) {
        let (spans, sums, mut dots) = (&spans[..T], &mut sums[..T], [_mm512_setzero_si512(); T]);
        for t in 0..T {
            dots[t] = _mm512_set1_epi32(spans[t].bias);
        }
        for (chunk, &planes) in self.planes.iter().enumerate() {
            if let Some((codes, ahead)) = self.ahead {
                for line in 0..BITS {
                    stream(codes, ahead + 64 * (BITS * chunk + line));
                }
            }
            let (x, weights) = (&x[chunk * self.tokens..][..T], s.expand_for_panel::<BITS>(planes));
            for line in 0..T.div_ceil(2) {
                prefetch(x, 4 * self.tokens * size_of::<Chunk>() + 64 * line);
            }
            for run in 0..8 {
                for t in 0..T {
                    dots[t] = _mm512_dpbusd_epi32(
                        dots[t],
                        weights[run],
                        _mm512_set1_epi32(cast(x[t][run])),
                    );
                }
            }
        }
        for t in 0..T {
            let scale = _mm512_mul_ps(self.row_scales, _mm512_set1_ps(spans[t].scale));
            sums[t] = _mm512_fmadd_ps(_mm512_cvtepi32_ps(dots[t]), scale, sums[t]);
        }
    }
}
