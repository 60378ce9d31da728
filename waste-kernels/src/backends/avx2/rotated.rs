//! The matrix product on panels of trellis codes, whose weights are `(level + 63) / 2`.

use std::arch::x86_64::*;

use bytemuck::{cast, cast_ref};

use super::pack::{Strip, Strips};
use super::{Dot, add_pairs};
use crate::backends::layouts::{Group, Panel};
use crate::formats::{BLOCK, GROUP};
use crate::memory::Upcoming;

/// The strips that are multiplied at a time. With six tokens, their sums take 12 of the 16 registers.
const STRIPS: usize = 2;

#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn product<const VNNI: bool>(
    dot: Dot<VNNI>,
    panels: &[Panel],
    x: &[&[Group]],
    sums: &mut [[f32; BLOCK]],
    upcoming: &mut Upcoming,
) {
    match x.len() {
        1 => tokens::<VNNI, 1>(dot, panels, x, sums, upcoming),
        2 => tokens::<VNNI, 2>(dot, panels, x, sums, upcoming),
        3 => tokens::<VNNI, 3>(dot, panels, x, sums, upcoming),
        4 => tokens::<VNNI, 4>(dot, panels, x, sums, upcoming),
        5 => tokens::<VNNI, 5>(dot, panels, x, sums, upcoming),
        _ => tokens::<VNNI, 6>(dot, panels, x, sums, upcoming),
    }
}

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
fn tokens<const VNNI: bool, const T: usize>(
    dot: Dot<VNNI>,
    panels: &[Panel],
    x: &[&[Group]],
    sums: &mut [[f32; BLOCK]],
    upcoming: &mut Upcoming,
) {
    let (x, sums) = (&x[..T], &mut sums[..T]);
    let mut biases = [0i32; T];
    for t in 0..T {
        for group in x[t] {
            biases[t] = biases[t].wrapping_add((group.bias >> 7).wrapping_mul(63));
        }
    }
    for first in (0..BLOCK / 8).step_by(STRIPS) {
        let mut dots = [[_mm256_setzero_si256(); STRIPS]; T];
        for (number, panel) in panels.iter().enumerate() {
            let mut groups = [&x[0][number]; T];
            for t in 1..T {
                groups[t] = &x[t][number];
            }
            let strips = &cast_ref::<_, Strips>(&panel.values).as_chunks().0[first / STRIPS];
            for phase in 0..4 {
                upcoming.prefetch(3);
                add_runs(dot, &mut dots, strips, groups, phase);
            }
        }
        for t in 0..T {
            for r in 0..STRIPS {
                let doubled = _mm256_add_epi32(dots[t][r], dots[t][r]);
                let dots = _mm256_add_epi32(doubled, _mm256_set1_epi32(biases[t]));
                let scale = cast(panels[0].scale.as_chunks::<8>().0[first + r]);
                let scale = _mm256_mul_ps(scale, _mm256_set1_ps(x[t][0].scale));
                let sums = &mut sums[t].as_chunks_mut::<8>().0[first + r];
                *sums = cast(_mm256_fmadd_ps(_mm256_cvtepi32_ps(dots), scale, cast(*sums)));
            }
        }
    }
}

/// Adds the products of every fourth run from `phase` on. Without VNNI they are summed in 16 bits,
/// which a rotated [`Group`] allows.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn add_runs<const VNNI: bool, const T: usize>(
    dot: Dot<VNNI>,
    dots: &mut [[__m256i; STRIPS]; T],
    strips: &[Strip; STRIPS],
    groups: [&Group; T],
    phase: usize,
) {
    let mut sums = if VNNI { *dots } else { [[_mm256_setzero_si256(); STRIPS]; T] };
    for step in 0..GROUP / 16 {
        let run = 4 * step + phase;
        for t in 0..T {
            let x = _mm256_set1_epi32(cast(groups[t].values[run]));
            for r in 0..STRIPS {
                sums[t][r] = match VNNI {
                    true => dot.add(sums[t][r], strips[r][run], x),
                    false => _mm256_add_epi16(sums[t][r], _mm256_maddubs_epi16(strips[r][run], x)),
                };
            }
        }
    }
    for t in 0..T {
        for r in 0..STRIPS {
            dots[t][r] = if VNNI { sums[t][r] } else { add_pairs(dots[t][r], sums[t][r]) };
        }
    }
}
