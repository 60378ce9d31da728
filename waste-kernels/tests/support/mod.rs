//! Random stored matrices, with their weights worked out from the format's definition.

pub mod trellis;

use half::{bf16, f16};
use rand_xoshiro::SplitMix64;
use rand_xoshiro::rand_core::{Rng, SeedableRng};
use waste_kernels::{Codebooks, Matrix};

/// A seeded source of test data.
pub struct Random(SplitMix64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(SplitMix64::seed_from_u64(seed))
    }

    pub fn bits(&mut self) -> u64 {
        self.0.next_u64()
    }

    pub fn bytes(&mut self, len: usize) -> Vec<u8> {
        (0..len).map(|_| self.bits() as u8).collect()
    }

    /// Roughly normal values.
    pub fn floats(&mut self, len: usize) -> Vec<f32> {
        let mut one = || self.bits().to_le_bytes().map(f32::from).iter().sum::<f32>();
        (0..len).map(|_| (one() - 1020.0) / 209.0).collect()
    }

    fn halves(&mut self, len: usize) -> Vec<u8> {
        self.floats(len).into_iter().flat_map(|v| f16::from_f32(v).to_le_bytes()).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    F32,
    Bf16,
    Grouped { bits: usize, group: usize },
    Mxfp4,
    Rvq { stages: usize, entries: usize, bits: u32 },
    Trellis { bits: usize, has_column_scales: bool },
}

pub const Q3G: Format = Format::Grouped { bits: 3, group: 128 };
pub const Q4G: Format = Format::Grouped { bits: 4, group: 128 };
pub const Q8G: Format = Format::Grouped { bits: 8, group: 128 };
pub const VQ3R: Format = Format::Rvq { stages: 3, entries: 256, bits: 8 };
pub const VQ2R: Format = Format::Rvq { stages: 2, entries: 256, bits: 8 };
pub const VQ4P: Format = Format::Rvq { stages: 4, entries: 64, bits: 6 };
pub const T2: Format = Format::Trellis { bits: 2, has_column_scales: false };
pub const T3: Format = Format::Trellis { bits: 3, has_column_scales: true };
pub const T4: Format = Format::Trellis { bits: 4, has_column_scales: false };

pub struct Stored {
    format: Format,
    rows: usize,
    cols: usize,
    /// The weights of an f32 matrix, or the codebooks of an RVQ one.
    pub floats: Vec<f32>,
    values: Vec<u8>,
    pub scales: Vec<u8>,
    books: Option<Codebooks>,
    /// The weights of a trellis matrix, each of which depends on a whole block of codes.
    unrotated: Vec<f64>,
}

impl Stored {
    /// `cols` is rounded up to what the format can hold.
    pub fn random(format: Format, rows: usize, cols: usize, random: &mut Random) -> Self {
        let (floats, values, scales) = (Vec::new(), Vec::new(), Vec::new());
        let mut m =
            Self { format, rows, cols, floats, values, scales, books: None, unrotated: Vec::new() };
        match format {
            Format::F32 => m.floats = random.floats(rows * cols),
            Format::Bf16 => {
                let floats = random.floats(rows * cols).into_iter();
                m.values = floats.flat_map(|v| bf16::from_f32(v).to_le_bytes()).collect();
            }
            Format::Grouped { bits, group } => {
                let row_bytes = (cols.next_multiple_of(group) * bits).div_ceil(8);
                m.values = random.bytes(rows * (row_bytes + usize::from(bits == 3)));
                m.scales = random.halves(rows * cols.div_ceil(group));
            }
            Format::Mxfp4 => {
                m.cols = cols.next_multiple_of(32);
                m.values = random.bytes(rows * m.cols / 2);
                m.scales = random.bytes(rows * m.cols / 32).iter().map(|b| 120 + b % 6).collect();
            }
            Format::Rvq { stages, entries, bits } => {
                m.cols = cols.next_multiple_of(8);
                let bytes = stages * bits as usize / 8;
                m.values = random.bytes(rows.next_multiple_of(64) * m.cols / 8 * bytes);
                m.scales = random.halves(rows);
                for stage in 0..stages {
                    let spread = 0.5f32.powi(stage as i32);
                    m.floats.extend(random.floats(entries * 8).iter().map(|v| v * spread));
                }
                m.books = Some(Codebooks::new(stages, bits, &m.floats));
            }
            Format::Trellis { bits, has_column_scales } => {
                m.values = random.bytes(rows * cols.next_multiple_of(32) * bits / 8);
                m.scales = random.halves(rows);
                for scale in random.floats(if has_column_scales { cols } else { 0 }) {
                    m.scales.extend(f16::from_f32(1.0 + scale / 8.0).to_le_bytes());
                }
                m.unrotated = trellis::weights([rows, cols], bits, &m.values, &m.scales);
            }
        }
        m
    }

    pub fn matrix(&self) -> Matrix<'_> {
        let Self { rows, cols, values, scales, .. } = self;
        match self.format {
            Format::F32 => Matrix::f32(*rows, *cols, &self.floats),
            Format::Bf16 => Matrix::bf16(*rows, *cols, values),
            Format::Grouped { bits, group } => {
                Matrix::grouped([*rows, *cols], bits as u32, group, values, scales)
            }
            Format::Trellis { bits, .. } => {
                Matrix::trellis([*rows, *cols], bits as u32, values, scales)
            }
            Format::Mxfp4 => Matrix::mxfp4(*rows, *cols, values, scales),
            Format::Rvq { .. } => {
                Matrix::rvq([*rows, *cols], self.books.as_ref().unwrap(), values, scales)
            }
        }
    }

    pub fn weight(&self, row: usize, col: usize) -> f64 {
        let half = |i: usize| f16::from_le_bytes(self.scales.as_chunks().0[i]).to_f64();
        let field = |byte: usize, bit: usize, bits: usize| -> usize {
            let get = |b: usize| usize::from(self.values[byte + b / 8] >> (b % 8) & 1);
            (0..bits).map(|i| get(bit + i) << i).sum()
        };
        let at = row * self.cols + col;
        match self.format {
            Format::F32 => self.floats[at].into(),
            Format::Trellis { .. } => self.unrotated[at],
            Format::Bf16 => bf16::from_bits(field(at * 2, 0, 16) as u16).to_f64(),
            Format::Grouped { bits, group } => {
                let code = field(row * (self.values.len() / self.rows), col * bits, bits) as i32;
                let integer =
                    if bits == 8 { i32::from(code as i8) } else { code - (1 << (bits - 1)) };
                f64::from(integer) * half(row * self.cols.div_ceil(group) + col / group)
            }
            Format::Mxfp4 => {
                let code = field(0, at * 4, 4);
                let magnitude = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][code % 8];
                let sign = if code < 8 { 1.0 } else { -1.0 };
                sign * magnitude * 2f64.powi(i32::from(self.scales[at / 32]) - 127)
            }
            Format::Rvq { stages, entries, bits } => {
                let bits = bits as usize;
                let vector = (row / 64 * (self.cols / 8) + col / 8) * 64 + row % 64;
                let stage = |s: usize| match field(vector * stages * bits / 8, s * bits, bits) {
                    k if k < entries => f64::from(self.floats[(s * entries + k) * 8 + col % 8]),
                    _ => 0.0,
                };
                (0..stages).map(stage).sum::<f64>() * half(row)
            }
        }
    }
}
