//! The product of one token and rows of Q4G, Q8G or MXFP4.

use crate::backends::layouts::Lanes;
use crate::formats::{Code, Grouped};
use crate::math::{power_of_two, widen};

/// Twice the value of each MXFP4 code, plus 12.
pub(crate) const MX_LEVELS: [u8; 16] = [12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0];

pub(crate) fn product(m: &Grouped, x: &[Lanes], out: &mut [f32]) {
    for (row, out) in out.iter_mut().enumerate() {
        let (values, scales) = m.row(row);
        let mut sums = [0.0; 16];
        for (group, x) in x.iter().enumerate() {
            let weights = unsigned(m.code, values, group);
            for lane in 0..16 {
                let mut dot = x.bias[lane];
                for i in lane * 4..lane * 4 + 4 {
                    dot += i32::from(weights[0][i]) * i32::from(x.halves[0][i]);
                    dot += i32::from(weights[1][i]) * i32::from(x.halves[1][i]);
                }
                let scale = match m.code {
                    Code::Mx => 0.5 * power_of_two(scales[group * 4 + lane / 4]),
                    _ => widen(scales.as_chunks().0[group]),
                };
                sums[lane] += dot as f32 * x.scale[lane] * scale;
            }
        }
        *out = sums.iter().sum();
    }
}

/// One group's weights, with the offset and in the order that [`Lanes`] expects.
#[inline(always)]
fn unsigned(code: Code, values: &[u8], group: usize) -> [[u8; 64]; 2] {
    let runs = values.as_chunks::<64>().0;
    match code {
        Code::Q8 => [0, 1].map(|half| runs[group * 2 + half].map(|byte| byte ^ 128)),
        Code::Mx => [0, 4].map(|by| runs[group].map(|b| MX_LEVELS[usize::from(b >> by & 15)])),
        Code::Q3 | Code::Q4 => [0, 4].map(|by| runs[group].map(|byte| byte >> by & 15)),
    }
}
