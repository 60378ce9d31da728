//! The encoders of routed experts, one module for each weight format.
//!
//! To add a format, implement [`ExpertEncoder`] in a new module and give it an arm in [`encoder`].

mod bf16;
mod f32;
mod mxfp4;
mod rvq;
mod trellis;

use std::path::Path;

use waste_format::{Container, ExpertFormat, Manifest, Part, RecordLayout, VECTOR};
use waste_kernels::Matrix;

use super::calibrate::ExpertInputs;
use super::{ConversionContext, Expert};
use crate::{Error, Result};

/// The encoder of records with one of the layouts of `manifest`.
pub(crate) fn encoder<'a>(
    manifest: &'a Manifest,
    layout: &'a RecordLayout,
) -> Result<Box<dyn ExpertEncoder + 'a>> {
    Ok(match layout.format() {
        ExpertFormat::Vq(vq) => Box::new(rvq::RvqEncoder::new(manifest, vq)),
        ExpertFormat::Bf16 => Box::new(bf16::Bf16Encoder(layout)),
        ExpertFormat::Mxfp4 => Box::new(mxfp4::Mxfp4Encoder(layout)),
        ExpertFormat::F32 => Box::new(f32::F32Encoder(layout)),
        ExpertFormat::Trellis(bits) => {
            Box::new(trellis::TrellisEncoder::new(manifest, layout, bits))
        }
        other => {
            return Err(Error::Usage(format!("experts cannot be encoded as {}", other.name())));
        }
    })
}

/// All that the converter needs to know about one weight format. A format without codebooks needs
/// none of the methods that have defaults.
pub(crate) trait ExpertEncoder: Sync {
    /// Whether it rounds weights, so that effort and calibration change its bytes.
    fn is_lossy(&self) -> bool;

    /// What to warn a user of who chooses it.
    fn warning(&self) -> Option<&'static str> {
        None
    }

    /// How many of a layer's first experts [`start_layer`](Self::start_layer) needs to see.
    fn sample_size(&self) -> usize {
        0
    }

    /// Prepares to encode the experts of a layer, given a sample of them. Returns the layer's part
    /// of `codebooks.bin`, if it has one. The result must not depend on which layers came before,
    /// or a resumed conversion would give other bytes.
    fn start_layer(
        &mut self,
        _cx: &mut ConversionContext,
        _layer: usize,
        _sample: &[Expert],
    ) -> Result<Option<Vec<u8>>> {
        Ok(None)
    }

    /// Encodes one expert of the current layer. It runs in the thread pool, and its bytes must not
    /// depend on the number of threads. A lossy format is given `inputs` when it is calibrated.
    fn encode(
        &self,
        expert: &Expert,
        inputs: Option<ExpertInputs>,
        output: [MatrixOutput; 3],
    ) -> Result<()>;

    /// Parses what [`start_layer`](Self::start_layer) returned, so that calibration can run the
    /// layer. `origin` names the bytes in errors.
    fn parse_codebooks(
        &self,
        _layer: usize,
        _bytes: &[u8],
        _origin: &Path,
    ) -> Result<Vec<[u16; VECTOR]>> {
        Ok(Vec::new())
    }

    /// Decodes a stored matrix to row-major weights, so that it can be compared with its source.
    fn decode(&self, container: &Container, matrix: StoredMatrix) -> Vec<f32>;
}

/// The bytes of an expert's record that one of its matrices is encoded into.
pub(crate) struct MatrixOutput<'a> {
    pub part: Part,
    pub values: &'a mut [u8],
    pub scales: &'a mut [u8],
}

impl<'a> MatrixOutput<'a> {
    /// Splits a record into the outputs of the gate, up and down matrices.
    pub fn split(layout: &RecordLayout, record: &'a mut [u8]) -> [Self; 3] {
        let [gate, up, down] = Part::ALL;
        let ranges = [
            layout.values(gate),
            layout.values(up),
            layout.values(down),
            layout.scales(gate),
            layout.scales(up),
            layout.scales(down),
        ];
        let [gate_values, up_values, down_values, gate_scales, up_scales, down_scales] =
            record.get_disjoint_mut(ranges).expect("the sections of a record do not overlap");
        [
            Self { part: gate, values: gate_values, scales: gate_scales },
            Self { part: up, values: up_values, scales: up_scales },
            Self { part: down, values: down_values, scales: down_scales },
        ]
    }
}

/// One matrix of an expert in a finished container.
pub(crate) struct StoredMatrix<'a> {
    pub layer: usize,
    pub part: Part,
    pub values: &'a [u8],
    pub scales: &'a [u8],
}

/// The weights of a matrix in row-major order, as the kernels read them.
pub(crate) fn decode_matrix(matrix: &Matrix) -> Vec<f32> {
    let (backend, mut weights) =
        (waste_kernels::Backend::best(), vec![0.0; matrix.rows() * matrix.cols()]);
    for (row, weights) in weights.chunks_mut(matrix.cols()).enumerate() {
        backend.decode_row(matrix, row, weights);
    }
    weights
}
