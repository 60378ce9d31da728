//! The product of one token and rows of Q3G, Q4G, Q8G or MXFP4.

use crate::backends::layouts::Lanes;
use crate::formats::{Code, GROUP, Grouped, integer, mx_blocks};
use crate::math::{power_of_two, widen};

/// Twice the value of each MXFP4 code, plus 12.
pub(crate) const MX_LEVELS: [u8; 16] = [12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0];

/// Picks the bytes of 32 codes of Q3G, so that each half of a word has four codes. The first half has
/// them from bit 0 on, and the second from bit 4.
pub(crate) const Q3_BYTES: [u8; 16] = [0, 1, 1, 2, 3, 4, 4, 5, 6, 7, 7, 8, 9, 10, 10, 11];

pub(crate) fn product(m: &Grouped, x: &[Lanes], out: &mut [f32]) {
    for (row, out) in out.iter_mut().enumerate() {
        let (values, scales) = m.row(row);
        let mut sums = [0.0; 16];
        for (group, x) in x.iter().enumerate() {
            let (weights, factors) = unpack(m.code, (values, scales), group);
            for lane in 0..16 {
                let mut dot = x.bias[lane];
                for i in lane * 4..lane * 4 + 4 {
                    dot += i32::from(weights[0][i]) * i32::from(x.halves[0][i]);
                    dot += i32::from(weights[1][i]) * i32::from(x.halves[1][i]);
                }
                sums[lane] += dot as f32 * x.scale[lane] * factors[lane / 4];
            }
        }
        *out = sums.iter().sum();
    }
}

/// One group's weights, with the offset and in the order that [`Lanes`] expects, and the scale of
/// each four lanes.
#[inline(always)]
fn unpack(code: Code, row: (&[u8], &[u8]), group: usize) -> ([[u8; 64]; 2], [f32; 4]) {
    let runs = row.0.as_chunks::<64>().0;
    let weights = match code {
        Code::Q8 => [0, 1].map(|half| runs[group * 2 + half].map(|byte| byte ^ 128)),
        Code::Q3 => [0, 1].map(|odd| {
            std::array::from_fn(|i| (integer(code, row.0, group * GROUP + 2 * i + odd) + 4) as u8)
        }),
        Code::Q4 => [0, 4].map(|by| runs[group].map(|byte| byte >> by & 15)),
        Code::Mx => {
            let spare = &mut [0; 64];
            let (codes, powers) = mx_blocks(row, group, spare);
            let levels = [0, 4].map(|by| codes.map(|b| MX_LEVELS[usize::from(b >> by & 15)]));
            return (levels, powers.map(|power| 0.5 * power_of_two(power)));
        }
    };
    (weights, [widen(row.1.as_chunks().0[group]); 4])
}
