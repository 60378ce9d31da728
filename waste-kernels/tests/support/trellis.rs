//! The trellis format as `docs/format.md` defines it, one weight at a time.

use half::f16;

use super::Random;

fn magnitudes(bits: usize) -> &'static [f64] {
    match bits {
        2 => &[5., 17., 29., 51.],
        3 => &[3., 7., 13., 19., 25., 33., 45., 63.],
        _ => &[1., 3., 5., 7., 9., 11., 13., 15., 19., 21., 25., 29., 33., 39., 47., 59.],
    }
}

/// The level at `row` and the rotated column `col`, in a matrix whose planes have `plane_bytes`.
fn level(bits: usize, values: &[u8], plane_bytes: usize, row: usize, col: usize) -> f64 {
    let (byte, j) = (col / 32 * 4 + col % 4, col / 4 % 8);
    let bit = |row: usize, plane: usize, place: usize| {
        usize::from(values[(row * bits + plane) * plane_bytes + byte] >> place & 1)
    };
    let coded = |above: usize| if row % 256 < above { 0 } else { bit(row - above, 0, j) };
    let subset = 2 * (coded(0) ^ coded(2) ^ coded(5)) + coded(3);
    let pair = || bit(row, 1 + j % 2, (j & 6) ^ 2) + 2 * bit(row, 1 + j % 2, (j & 6) ^ 3);
    let (magnitudes, half) = (magnitudes(bits), 1 << bits);
    let ascending =
        |i: usize| if i < half { -magnitudes[half - 1 - i] } else { magnitudes[i - half] };
    match bits {
        2 => ascending(4 * bit(row, 1, j ^ 2) + subset),
        3 => ascending(4 * pair() + subset),
        _ if bit(row, 3, j) == 0 => magnitudes[4 * pair() + subset],
        _ => -magnitudes[4 * pair() + 3 - subset],
    }
}

/// Multiplies by Sylvester's Hadamard matrix, scaled to be orthonormal.
fn hadamard(x: &[f64]) -> Vec<f64> {
    if x.len() == 1 {
        return x.to_vec();
    }
    let (low, high) = (hadamard(&x[..x.len() / 2]), hadamard(&x[x.len() / 2..]));
    let half = |sign: f64| low.iter().zip(&high).map(move |(a, b)| (a + sign * b) / 2f64.sqrt());
    half(1.0).chain(half(-1.0)).collect()
}

/// All weights of a stored matrix, row by row.
pub fn weights([rows, cols]: [usize; 2], bits: usize, values: &[u8], scales: &[u8]) -> Vec<f64> {
    let half =
        |i: usize| scales.as_chunks().0.get(i).map_or(1.0, |&h| f16::from_le_bytes(h).to_f64());
    let (padded, mut random) = (cols.next_multiple_of(32), Random::new(0));
    let words: Vec<u64> = (0..16).map(|_| random.bits()).collect();
    let sign = |col: usize| if words[col / 64 % 16] >> (col % 64) & 1 == 1 { -1.0 } else { 1.0 };
    let row_weights = |row: usize| {
        let levels: Vec<f64> =
            (0..padded).map(|col| level(bits, values, padded / 8, row, col)).collect();
        let mut unrotated = Vec::new();
        while unrotated.len() < padded {
            let size = (1 << (padded - unrotated.len()).ilog2()).min(1024);
            unrotated.extend(hadamard(&levels[unrotated.len()..][..size]));
        }
        (0..cols).map(move |col| half(row) / 32.0 * half(rows + col) * sign(col) * unrotated[col])
    };
    (0..rows).flat_map(row_weights).collect()
}
