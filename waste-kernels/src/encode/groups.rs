//! The encoder for Q8G, Q4G and Q3G, which store the trunk.

use half::f16;

use super::{Isa, round, round_to_int};

/// How many weights share a scale.
pub const GROUP: usize = 128;

const LANES: usize = 16;
/// How many divisors the search for a scale tries. They lie a quarter apart.
const CANDIDATES: usize = 24;

/// Encodes one row of finite weights at 3, 4 or 8 `bits`. `values` takes whole groups (and Q3G's
/// final zero byte), and `scales` a little-endian f16 per group. A group too large for f16 gets a
/// scale that is not finite.
///
/// Below 8 bits the scale is searched for, and may be negative.
///
/// # Panics
/// For another number of bits, or if the lengths disagree.
pub fn quantize_row(isa: Isa, bits: usize, row: &[f32], values: &mut [u8], scales: &mut [u8]) {
    assert_eq!(scales.len(), 2 * row.len().div_ceil(GROUP));
    for (group, stored) in row.chunks(GROUP).zip(scales.as_chunks_mut().0) {
        let ideal = isa.best_scale(&padded(group), bits);
        let mut scale = f16::from_f32(ideal);
        if !scale.is_normal() && scale.to_f32().abs() < ideal.abs() {
            // Subnormals are far apart, and rounding down would clip the largest weights.
            scale = f16::from_bits(scale.to_bits() + 1);
        }
        *stored = scale.to_le_bytes();
    }
    Levels::new(bits).store_row(row, scales, values);
}

fn padded(group: &[f32]) -> [f32; GROUP] {
    let mut weights = [0.0; GROUP];
    weights[..group.len()].copy_from_slice(group);
    weights
}

/// The multiples of a scale that a trunk format can store.
#[derive(Clone, Copy, Debug)]
pub struct Levels {
    bits: usize,
    low: f32,
    high: f32,
    offset: i32,
}

impl Levels {
    /// The levels of the format with 3, 4 or 8 `bits`.
    ///
    /// # Panics
    /// For another number of bits.
    pub fn new(bits: usize) -> Self {
        let (low, high, offset) = match bits {
            8 => (-127.0, 127.0, 0),
            4 => (-8.0, 7.0, 8),
            3 => (-4.0, 3.0, 4),
            _ => panic!("no trunk format has {bits} bits"),
        };
        Self { bits, low, high, offset }
    }

    /// The storable weight that is nearest to `weight`.
    #[inline]
    pub fn nearest(self, weight: f32, scale: f32) -> f32 {
        if scale == 0.0 { 0.0 } else { round((weight / scale).clamp(self.low, self.high)) * scale }
    }

    /// Encodes a row as [`quantize_row`] does, but with the given `scales`.
    ///
    /// # Panics
    /// If the lengths disagree.
    pub fn store_row(self, row: &[f32], scales: &[u8], values: &mut [u8]) {
        let Self { bits, low, high, offset } = self;
        let (groups, group_bytes) = (row.len().div_ceil(GROUP), GROUP * bits / 8);
        assert_eq!(values.len(), groups * group_bytes + usize::from(bits == 3));
        assert_eq!(scales.len(), 2 * groups);
        values[groups * group_bytes..].fill(0);
        let outputs = values.chunks_mut(group_bytes).zip(scales.as_chunks().0);
        for (group, (values, &scale)) in row.chunks(GROUP).zip(outputs) {
            let scale = f16::from_le_bytes(scale).to_f32();
            let inverse = if scale == 0.0 { 0.0 } else { scale.recip() };
            let level = |w: f32| (round_to_int((w * inverse).clamp(low, high)) + offset) as u8;
            let levels = padded(group).map(level);
            if bits == 8 {
                values.copy_from_slice(&levels);
                continue;
            }
            for (bytes, levels) in values.chunks_exact_mut(bits).zip(levels.as_chunks::<8>().0) {
                let packed =
                    levels.iter().rev().fold(0, |packed, &q| packed << bits | u32::from(q));
                bytes.iter_mut().zip(packed.to_le_bytes()).for_each(|(byte, value)| *byte = value);
            }
        }
    }
}

/// The scale of one group. The levels reach one further below zero than above, so the largest
/// weight is sent to the negative side. Each candidate divisor of that weight gives levels, and the
/// levels that leave the least error under their own least-squares scale win.
#[inline(always)]
pub(super) fn best_scale(weights: &[f32; GROUP], bits: usize) -> f32 {
    let chunks = weights.as_chunks::<LANES>().0;
    let (mut least, mut most) = ([0f32; LANES], [0f32; LANES]);
    for chunk in chunks {
        for lane in 0..LANES {
            least[lane] = if chunk[lane] < least[lane] { chunk[lane] } else { least[lane] };
            most[lane] = if chunk[lane] > most[lane] { chunk[lane] } else { most[lane] };
        }
    }
    let (least, most) =
        (least.into_iter().fold(0.0, f32::min), most.into_iter().fold(0.0, f32::max));
    let peak = if most > -least { most } else { least };
    if bits == 8 || peak.abs() < 1e-20 {
        return peak.abs() / 127.0;
    }
    let (low, high, first) = if bits == 4 { (-8.0, 7.0, 6.5) } else { (-4.0, 3.0, 3.0) };

    // One candidate per lane, so that no sum crosses lanes.
    let divisors: [f32; CANDIDATES] = std::array::from_fn(|i| first + 0.25 * i as f32);
    let (mut overlap, mut energy) = ([0f32; CANDIDATES], [0f32; CANDIDATES]);
    let inverse = -peak.recip();
    for weight in weights {
        let x = weight * inverse;
        for i in 0..CANDIDATES {
            let level = round((x * divisors[i]).clamp(low, high));
            overlap[i] += x * level;
            energy[i] += level * level;
        }
    }
    let gain = |i: usize| overlap[i] * overlap[i] / energy[i];
    let best = (1..CANDIDATES).fold(0, |best, i| if gain(i) > gain(best) { i } else { best });
    -peak * overlap[best] / energy[best]
}
