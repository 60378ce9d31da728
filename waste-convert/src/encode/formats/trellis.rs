//! Experts in trellis codes, which need no codebooks and so no sample of the layer.

use half::f16;
use rayon::prelude::*;
use waste_format::{Container, Manifest, Model, Part, RecordLayout, Trellis};
use waste_kernels::Matrix;

use super::{ExpertEncoder, MatrixOutput, StoredMatrix, decode_matrix};
use crate::Result;
use crate::encode::Expert;
use crate::encode::calibrate::ExpertInputs;
use crate::encode::calibrate::trellis::{encode_calibrated, rotated_feedback};
use crate::encode::importance::neuron_importance_by_size;
use crate::encode::trellis::{TrellisMatrix, column_scales};

/// The dampings of calibration. An expert sees only some hundreds of tokens, and with less damping the
/// error grows on any text but those.
const INPUT_DAMPING: f32 = 1.6;
const NEURON_DAMPING: f32 = 1.0;

/// The squared relative error of codes of 2, 3 and 4 bits.
const NOISE: [f32; 3] = [0.09, 0.023, 0.006];
/// The neurons of massive activations are strengthened by this many times the noise. It was measured on
/// Granite, where 3 to 5 serve about equally well.
const MASSIVE_GAIN: f32 = 4.0;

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
        outputs: [&mut MatrixOutput; 2],
    ) -> Result<()> {
        let feedback =
            inputs.map(|inputs| [rotated_feedback(inputs.gate_and_up_moments(INPUT_DAMPING), &[])]);
        outputs.into_par_iter().try_for_each(|MatrixOutput { part, values, scales }| {
            let matrix = self.matrix(expert, *part, &[]);
            match &feedback {
                Some(feedback) => encode_calibrated(&matrix, feedback, values, scales),
                None => matrix.encode(values, scales),
            }
        })
    }

    /// The factor for the output of a neuron of this importance.
    ///
    /// An ordinary neuron is damped by the share of its output that is noise. The neurons of massive
    /// activations feed each other from layer to layer, and the noise of each layer dilutes the input of
    /// the next once it is normalised. They are strengthened, or the first token may fail to become an
    /// attention sink.
    fn neuron_gain(&self, importance: f32) -> f32 {
        let noise: f32 =
            Part::ALL.map(|part| NOISE[self.trellis.bits(part) - 2] / 3.0).iter().sum();
        if importance > 1.0 { 1.0 + MASSIVE_GAIN * noise } else { 1.0 - noise }
    }

    fn encode_down(
        &self,
        expert: &Expert,
        inputs: Option<&ExpertInputs>,
        importance: &[f32],
        output: MatrixOutput,
    ) -> Result<()> {
        let moments = inputs
            .map(|inputs| inputs.down_moments(expert, importance, NEURON_DAMPING))
            .transpose()?;

        let (scales, stored) = output.scales.split_at_mut(2 * self.layout.width());
        let halves = column_scales(&expert[Part::Down as usize], importance)?;
        for (neuron, stored) in stored.as_chunks_mut().0.iter_mut().enumerate() {
            // Calibration sees to the neurons' outputs itself.
            let gain = if inputs.is_some() { 1.0 } else { self.neuron_gain(importance[neuron]) };
            *stored = f16::from_f32(halves[neuron].to_f32() * gain).to_le_bytes();
        }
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
        [mut gate, mut up, down]: [MatrixOutput; 3],
    ) -> Result<()> {
        self.encode_gate_and_up(expert, inputs.as_ref(), [&mut gate, &mut up])?;
        // A row's scale is in proportion to its length.
        let scales = gate.scales.as_chunks().0.iter().zip(up.scales.as_chunks().0);
        let widen = |&half| f16::from_le_bytes(half).to_f32();
        let sizes: Vec<f32> = scales.map(|(gate, up)| widen(gate) * widen(up)).collect();
        let importance = neuron_importance_by_size(self.model, expert, &sizes)?;
        self.encode_down(expert, inputs.as_ref(), &importance, down)
    }

    fn decode(&self, _: &Container, matrix: StoredMatrix) -> Vec<f32> {
        let ((rows, cols), bits) = (self.layout.shape(matrix.part), self.trellis.bits(matrix.part));
        decode_matrix(&Matrix::trellis([rows, cols], bits as u32, matrix.values, matrix.scales))
    }
}
