//! Experts in residual vector quantization (RVQ): each run of 8 weights becomes a sum of entries
//! from codebooks, which are fitted for each kind of matrix in each layer.

mod codebooks;

use std::path::Path;

use half::f16;
use ndarray::ArrayView2;
use rayon::prelude::*;
use waste_format::{
    Codebooks, Container, INDEX_BLOCK, Manifest, Model, Part, RecordLayout, VECTOR, Vq,
};
use waste_kernels::Matrix;
use waste_kernels::encode::{BLOCK_ROWS, Beam, Rvq};

use self::codebooks::CodebookFitter;
use super::{ExpertEncoder, MatrixOutput, StoredMatrix, decode_matrix};
use crate::Result;
use crate::encode::calibrate::{DAMPING, ExpertInputs, Feedback};
use crate::encode::floats::check_scales;
use crate::encode::importance::neuron_importance;
use crate::encode::{ConversionContext, Expert};

/// The codebooks are fitted to as many experts as have this many weights, and to at least two.
const SAMPLE_ELEMENTS: usize = 96 << 20;
/// The rows that one task encodes with error feedback.
const TASK_ROWS: usize = 4 * BLOCK_ROWS;

/// The [`DAMPING`] of the down matrix. It is higher because a neuron that is silent on this text may be
/// busy on another kind.
const NEURON_DAMPING: f32 = 0.5;

const _: () = assert!(BLOCK_ROWS == INDEX_BLOCK);

/// Fits each layer's codebooks, and searches them for the indices of every expert.
pub(super) struct RvqEncoder<'a> {
    model: &'a Model,
    layout: &'a RecordLayout,
    vq: Vq,
    fitter: CodebookFitter,
    beam: Beam,
    /// The current layer's quantizers for its gate, up and down matrices.
    quantizers: Vec<Rvq>,
}

impl<'a> RvqEncoder<'a> {
    pub fn new(manifest: &'a Manifest, vq: Vq) -> Self {
        Self {
            model: manifest.model(),
            layout: manifest.record_layout(),
            vq,
            fitter: CodebookFitter::new(vq),
            beam: Beam::Greedy,
            quantizers: Vec::new(),
        }
    }

    /// Encodes a matrix so that its weights are as close as they can be.
    fn encode_plain(&self, expert: &Expert, output: MatrixOutput) -> Result<()> {
        let MatrixOutput { part, values, scales } = output;
        let (weights, quantizer) = (&expert[part as usize], &self.quantizers[part as usize]);
        let (rows, cols) = self.layout.shape(part);
        let importance = match part {
            Part::Down => neuron_importance(self.model, expert)?,
            Part::Gate | Part::Up => vec![1.0; cols],
        };
        let blocks = values.par_chunks_mut(values.len() / rows.div_ceil(BLOCK_ROWS));
        let blocks = blocks.zip(scales.par_chunks_mut(2 * BLOCK_ROWS)).enumerate();
        blocks.try_for_each(|(block, (indices, scales))| {
            let rows = weights.decode(block * BLOCK_ROWS * cols, scales.len() / 2 * cols)?;
            quantizer.encode_block(
                self.beam,
                &rows,
                &importance,
                self.vq.index_bits,
                indices,
                scales,
            );
            check_scales(weights, scales)
        })
    }

    /// Encodes a matrix so that its products with the calibration inputs are as close as they can
    /// be.
    fn encode_calibrated(
        &self,
        expert: &Expert,
        feedback: &Feedback<VECTOR>,
        output: MatrixOutput,
    ) -> Result<()> {
        let MatrixOutput { part, values, scales } = output;
        let (weights, quantizer) = (&expert[part as usize], &self.quantizers[part as usize]);
        let (rows, cols) = self.layout.shape(part);
        let block_bytes = values.len() / rows.div_ceil(BLOCK_ROWS);
        let tasks = values.par_chunks_mut(block_bytes * TASK_ROWS / BLOCK_ROWS);
        let tasks = tasks.zip(scales.par_chunks_mut(2 * TASK_ROWS)).enumerate().with_max_len(1);
        tasks.try_for_each(|(task, (indices, scales))| {
            let count = scales.len() / 2;
            let rows = weights.decode(task * TASK_ROWS * cols, count * cols)?;
            let mut positions = quantizer.position_encoder(
                self.beam,
                &rows,
                cols,
                self.vq.index_bits,
                indices,
                scales,
            );
            check_scales(weights, scales)?;
            let rows = ArrayView2::from_shape((count, cols), &rows).expect("whole rows");
            feedback
                .round(rows, |position, costs, targets| positions.encode(position, costs, targets));
            Ok(())
        })
    }
}

impl ExpertEncoder for RvqEncoder<'_> {
    fn is_lossy(&self) -> bool {
        true
    }

    fn warning(&self) -> Option<&'static str> {
        (self.vq == Vq::VQ2R).then_some("2-bit experts have nearly twice the error of 3-bit ones")
    }

    fn sample_size(&self) -> usize {
        (SAMPLE_ELEMENTS / (3 * self.layout.width() * self.layout.inner())).max(2)
    }

    fn start_layer(
        &mut self,
        cx: &mut ConversionContext,
        layer: usize,
        sample: &[Expert],
    ) -> Result<Option<Vec<u8>>> {
        self.beam = cx.beam;
        self.quantizers.clear();
        for part in Part::ALL {
            let matrices: Vec<_> = sample.iter().map(|expert| &expert[part as usize]).collect();
            let (_, cols) = self.layout.shape(part);
            self.quantizers.push(self.fitter.fit(cx, &matrices, cols)?);
        }
        let entries: Vec<_> = self.quantizers.iter().flat_map(Rvq::stored_entries).collect();
        Ok(Some(Codebooks::encode(self.vq, self.layout.codebook_base(layer), &entries)))
    }

    fn encode(
        &self,
        expert: &Expert,
        inputs: Option<ExpertInputs>,
        output: [MatrixOutput; 3],
    ) -> Result<()> {
        let Some(inputs) = inputs else {
            return output.into_par_iter().try_for_each(|output| self.encode_plain(expert, output));
        };
        let [gate, up, down] = output;
        let encode_gate_and_up = || {
            let feedback = Feedback::of(&inputs.gate_and_up_moments(DAMPING));
            let encode = |output| self.encode_calibrated(expert, &feedback, output);
            let (gate, up) = rayon::join(|| encode(gate), || encode(up));
            gate.and(up)
        };
        let encode_down = || {
            let feedback = Feedback::of(&inputs.down_moments(
                expert,
                &neuron_importance(self.model, expert)?,
                NEURON_DAMPING,
            )?);
            self.encode_calibrated(expert, &feedback, down)
        };
        let (gate_and_up, down) = rayon::join(encode_gate_and_up, encode_down);
        gate_and_up.and(down)
    }

    fn parse_codebooks(
        &self,
        layer: usize,
        bytes: &[u8],
        origin: &Path,
    ) -> Result<Vec<[u16; VECTOR]>> {
        Ok(Codebooks::decode(self.vq, self.layout.codebook_base(layer), bytes, origin)?)
    }

    fn decode(&self, container: &Container, matrix: StoredMatrix) -> Vec<f32> {
        let StoredMatrix { layer, part, values, scales } = matrix;
        let halves = container.codebooks().stages(self.layout.codebook_base(layer), part);
        let entries: Vec<_> =
            halves.as_flattened().iter().map(|&bits| f16::from_bits(bits).to_f32()).collect();
        let codebooks =
            waste_kernels::Codebooks::new(self.vq.stages, self.vq.index_bits as u32, &entries);
        let (rows, cols) = self.layout.shape(part);
        decode_matrix(&Matrix::rvq([rows, cols], &codebooks, values, scales))
    }
}
