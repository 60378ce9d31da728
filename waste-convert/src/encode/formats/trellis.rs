//! Experts in trellis codes, which need no codebooks and so no sample of the layer.

use half::f16;
use rayon::prelude::*;
use waste_format::{Container, Manifest, Model, Part, RecordLayout, Trellis};
use waste_kernels::Matrix;

use super::{ExpertEncoder, MatrixOutput, StoredMatrix, decode_matrix};
use crate::Result;
use crate::encode::Expert;
use crate::encode::calibrate::ExpertInputs;
use crate::encode::calibrate::trellis::{column_importance, encode_calibrated, rotated_feedback};
use crate::encode::importance::neuron_importance;
use crate::encode::trellis::TrellisMatrix;

/// Rotates each matrix, and searches the trellis for its codes.
pub(super) struct TrellisEncoder<'a> {
    model: &'a Model,
    layout: &'a RecordLayout,
    trellis: Trellis,
}

impl<'a> TrellisEncoder<'a> {
    pub fn new(manifest: &'a Manifest, layout: &'a RecordLayout, trellis: Trellis) -> Self {
        Self { model: manifest.model(), layout, trellis }
    }

    fn matrix<'m>(
        &self,
        expert: &'m Expert,
        part: Part,
        column_scales: &'m [f32],
    ) -> TrellisMatrix<'m> {
        let (weights, (_, cols)) = (&expert[part as usize], self.layout.shape(part));
        TrellisMatrix { weights, cols, bits: self.trellis.bits(part), column_scales }
    }

    fn encode_gate_and_up(
        &self,
        expert: &Expert,
        inputs: Option<&ExpertInputs>,
        outputs: [MatrixOutput; 2],
    ) -> Result<()> {
        let feedback = inputs.map(|inputs| [rotated_feedback(inputs.gate_and_up_moments(), &[])]);
        outputs.into_par_iter().try_for_each(|MatrixOutput { part, values, scales }| {
            let matrix = self.matrix(expert, part, &[]);
            match &feedback {
                Some(feedback) => encode_calibrated(&matrix, feedback, values, scales),
                None => matrix.encode(values, scales),
            }
        })
    }

    fn encode_down(
        &self,
        expert: &Expert,
        inputs: Option<&ExpertInputs>,
        output: MatrixOutput,
    ) -> Result<()> {
        let importance = neuron_importance(self.model, expert)?;
        let moments = inputs.map(|inputs| inputs.down_moments(expert, &importance)).transpose()?;
        let importance = moments.as_ref().map_or(importance, column_importance);

        // The rotation spreads each error over all columns, so only its scale can spare one.
        let (scales, stored) = output.scales.split_at_mut(2 * self.layout.width());
        let halves: Vec<f16> = importance.iter().map(|i| f16::from_f32(i.sqrt().recip())).collect();
        stored
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(&halves)
            .for_each(|(to, half)| *to = half.to_le_bytes());
        let column_scales: Vec<f32> = halves.iter().map(|half| half.to_f32()).collect();

        let matrix = self.matrix(expert, Part::Down, &column_scales);
        match moments {
            Some(moments) => {
                let feedback = rotated_feedback(moments, &column_scales);
                encode_calibrated(&matrix, &[feedback], output.values, scales)
            }
            None => matrix.encode(output.values, scales),
        }
    }
}

impl ExpertEncoder for TrellisEncoder<'_> {
    fn is_lossy(&self) -> bool {
        true
    }

    fn warning(&self) -> Option<&'static str> {
        (self.trellis == Trellis::T2).then_some("2-bit experts have twice the error of 3-bit ones")
    }

    fn encode(
        &self,
        expert: &Expert,
        inputs: Option<ExpertInputs>,
        [gate, up, down]: [MatrixOutput; 3],
    ) -> Result<()> {
        let (gate_and_up, down) = rayon::join(
            || self.encode_gate_and_up(expert, inputs.as_ref(), [gate, up]),
            || self.encode_down(expert, inputs.as_ref(), down),
        );
        gate_and_up.and(down)
    }

    fn decode(&self, _: &Container, matrix: StoredMatrix) -> Vec<f32> {
        let ((rows, cols), bits) = (self.layout.shape(matrix.part), self.trellis.bits(matrix.part));
        decode_matrix(&Matrix::trellis([rows, cols], bits as u32, matrix.values, matrix.scales))
    }
}
