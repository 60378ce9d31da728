//! Trellis codes, step by step as `docs/format.md` describes them.

use half::f16;

/// A stored matrix. `scales` has those of the rows, and then those of the columns if there are any.
pub struct Matrix<'a> {
    pub rows: usize,
    pub cols: usize,
    pub bits: usize,
    pub values: &'a [u8],
    pub scales: &'a [u8],
}

impl Matrix<'_> {
    pub fn weights(&self) -> Vec<f32> {
        (0..self.rows).flat_map(|row| self.row(row)).collect()
    }

    pub fn row(&self, r: usize) -> Vec<f32> {
        let mut y: Vec<f64> = (0..self.padded_cols()).map(|c| self.level(r, c)).collect();
        let mut rest = &mut y[..];
        while !rest.is_empty() {
            let (block, after) = rest.split_at_mut(1 << rest.len().min(1024).ilog2());
            hadamard(block);
            rest = after;
        }
        let scales = self.scales.as_chunks().0;
        let scale = |i: usize| scales.get(i).map_or(1.0, |&half| f16::from_le_bytes(half).to_f64());
        let weight = |c: usize| y[c] * sign(c % 1024) * scale(r) / 32.0 * scale(self.rows + c);
        (0..self.cols).map(|c| weight(c) as f32).collect()
    }

    fn padded_cols(&self) -> usize {
        self.cols.div_ceil(32) * 32
    }

    fn level(&self, r: usize, c: usize) -> f64 {
        let (byte, j, plane_bytes) = (4 * (c / 32) + c % 4, c / 4 % 8, self.padded_cols() / 8);
        let bit_of_row = |row: usize, plane: usize, k: usize| {
            usize::from(self.values[(row * self.bits + plane) * plane_bytes + byte] >> k & 1)
        };
        let bit = |plane, k| bit_of_row(r, plane, k);
        let b = |above: usize| if above <= r % 256 { bit_of_row(r - above, 0, j) } else { 0 };
        let s = 2 * (b(0) ^ b(2) ^ b(5)) + b(3);
        let (p, k) = (1 + j % 2, (j - j % 2) ^ 2);
        let u = || bit(p, k) + 2 * bit(p, k + 1);
        let m = [1, 3, 5, 7, 9, 11, 13, 15, 19, 21, 25, 29, 33, 39, 47, 59];
        f64::from(match self.bits {
            2 => [-51, -29, -17, -5, 5, 17, 29, 51][4 * bit(1, j ^ 2) + s],
            3 => [-63, -45, -33, -25, -19, -13, -7, -3, 3, 7, 13, 19, 25, 33, 45, 63][4 * u() + s],
            _ if bit(3, j) == 0 => m[4 * u() + s],
            _ => -m[4 * u() + 3 - s],
        })
    }
}

/// Takes the sum of the description one bit of the index at a time.
fn hadamard(x: &mut [f64]) {
    let n = x.len();
    for bit in (0..n.ilog2()).map(|place| 1 << place) {
        for i in (0..n).filter(|i| i & bit == 0) {
            (x[i], x[i | bit]) = (x[i] + x[i | bit], x[i] - x[i | bit]);
        }
    }
    x.iter_mut().for_each(|x| *x /= (n as f64).sqrt());
}

fn sign(i: usize) -> f64 {
    if word(i as u64 / 64) >> (i % 64) & 1 == 1 { -1.0 } else { 1.0 }
}

const fn word(w: u64) -> u64 {
    let z = (w + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ (z >> 31)
}

const _: () = assert!(word(0) == 0xE220_A839_7B1D_CDAF);
