//! The shortlist scan for NEON. [`portable`](super::portable) defines it.

use std::arch::aarch64::*;

use bytemuck::{cast, cast_ref};

use super::Code;
use super::shortlist::{self, List, Nearest, Path, Scan, Stage, Steps};

/// Proof that this CPU has NEON.
#[derive(Clone, Copy)]
struct Neon(());

#[target_feature(enable = "neon")]
pub(super) fn search(stages: &[Stage], slack: u32, targets: &[Steps], codes: &mut [Code]) {
    shortlist::search(Neon(()), stages, slack, targets, codes);
}

impl Scan for Neon {
    #[inline(always)]
    fn nearest(self, lists: &[List; 256], paths: &[Path]) -> Nearest {
        // SAFETY: `self` proves the feature.
        unsafe { nearest(lists, paths) }
    }
}

#[inline]
#[target_feature(enable = "neon")]
fn nearest(lists: &[List; 256], paths: &[Path]) -> Nearest {
    let (mut least, mut from) = ([vdupq_n_u16(u16::MAX); 4], [vdupq_n_u16(0); 4]);
    for (number, path) in paths.iter().enumerate() {
        let list = &lists[usize::from(path.orthant)];
        let (pairs, halves): (&[[int8x16_t; 4]; 4], &[uint16x8_t; 4]) =
            (cast_ref(&list.pairs), cast_ref(&list.halves));
        let sizes = vreinterpret_s16_s8(vqabs_s8(cast(path.residual)));
        let sizes: [int8x16_t; 4] = cast([
            vdupq_lane_s16::<0>(sizes),
            vdupq_lane_s16::<1>(sizes),
            vdupq_lane_s16::<2>(sizes),
            vdupq_lane_s16::<3>(sizes),
        ]);
        for quarter in 0..4 {
            let (mut low, mut high) = (vdupq_n_s16(0), vdupq_n_s16(0));
            for (pairs, sizes) in pairs.iter().zip(sizes) {
                low = vmlal_s8(low, vget_low_s8(pairs[quarter]), vget_low_s8(sizes));
                high = vmlal_high_s8(high, pairs[quarter], sizes);
            }
            let sum = vaddq_u16(halves[quarter], vdupq_n_u16(path.distance));
            let distance = vsubq_u16(sum, vreinterpretq_u16_s16(vpaddq_s16(low, high)));
            let is_less = vcltq_u16(distance, least[quarter]);
            least[quarter] = vminq_u16(distance, least[quarter]);
            from[quarter] = vbslq_u16(is_less, vdupq_n_u16(number as u16), from[quarter]);
        }
    }
    Nearest { distances: cast(least), paths: cast(from) }
}
