//! Trellis-coded quantization of rotated rows, with an f16 scale for each row. The down matrix also has
//! one for each column.

use half::f16;
use serde_json::{Value, json};

use super::{Encoding, MatrixFault, Part, RandomMatrix, Sections, all_finite_f16};
use crate::files::fields::{Fields, Result};
use crate::random::Random;

/// Rows are padded to a multiple of this many columns.
pub(crate) const CHUNK: usize = 32;

/// The widths of a trellis code: 2, 3 or 4 bits a weight for each of an expert's matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Trellis([u8; 3]);

impl Trellis {
    /// 2 bits a weight.
    pub const T2: Self = Self([2; 3]);
    /// 3 bits a weight.
    pub const T3: Self = Self([3; 3]);
    /// 4 bits a weight.
    pub const T4: Self = Self([4; 3]);

    /// The code with these bits for the gate, up and down matrices, if each is 2, 3 or 4.
    pub fn new(bits: [usize; 3]) -> Option<Self> {
        bits.iter().all(|bits| (2..=4).contains(bits)).then(|| Self(bits.map(|bits| bits as u8)))
    }

    /// The bits of a weight of `part`.
    pub fn bits(self, part: Part) -> usize {
        self.0[part as usize].into()
    }

    /// Reads the widths from a manifest's `expert_quant`, or from its entry for a bank.
    pub(crate) fn parse(quant: &Fields) -> Result<Self> {
        let bits = quant.required("bits", quant.ints("bits", 2..=4)?)?;
        let trellis = bits.try_into().ok().and_then(Self::new);
        trellis.ok_or_else(|| quant.invalid("bits", "must list the gate, up and down matrices"))
    }
}

/// Fills the codes of some rows at random, and gives them scales for a standard deviation of `std`.
pub(crate) fn fill_random(random: &mut Random, bits: usize, rows: Sections<&mut [u8]>, std: f32) {
    // These are the root mean squares of the levels, which random codes choose evenly.
    let spread = [30.7, 32.3, 26.8][bits - 2] / 32.0;
    random.fill(rows.values);
    random.fill_scales(rows.scales, std / spread);
}

impl Encoding for Trellis {
    fn name(&self) -> String {
        match self.0 {
            [gate, up, down] if gate == up && up == down => format!("T{gate}"),
            [gate, up, down] => format!("T{gate}{up}{down}"),
        }
    }

    fn version(&self) -> usize {
        2
    }

    fn record_codes(&self) -> &'static [u8] {
        &[12]
    }

    fn to_json(&self) -> Value {
        let mean = f64::from(self.0.iter().sum::<u8>()) / 3.0;
        json!({ "fmt": "TRELLIS", "bits": self.0, "bits_per_weight": mean })
    }

    fn side_multiple(&self) -> usize {
        1
    }

    fn matrix_bytes(&self, part: Part, rows: usize, cols: usize) -> Sections<usize> {
        let scales = if part == Part::Down { rows + cols } else { rows };
        Sections {
            values: rows * cols.next_multiple_of(CHUNK) * self.bits(part) / 8,
            scales: 2 * scales,
        }
    }

    fn find_fault(&self, matrix: Sections<&[u8]>) -> Option<MatrixFault> {
        (!all_finite_f16(matrix.scales)).then_some(MatrixFault::NonFiniteScale)
    }

    fn fill_random(&self, random: &mut Random, matrix: RandomMatrix) {
        let RandomMatrix { part, rows, std, sections: Sections { values, scales } } = matrix;
        let (scales, column_scales) = scales.split_at_mut(2 * rows);
        column_scales.as_chunks_mut().0.fill(f16::ONE.to_le_bytes());
        fill_random(random, self.bits(part), Sections { values, scales }, std);
    }
}
