//! Comparing a sample of a container's weights with its checkpoint.

use std::ops::{ControlFlow, Range};
use std::path::Path;
use std::sync::Arc;

use half::f16;
use waste_format::{Container, ExpertFormat, Part, Storage, TrunkEntry};
use waste_io::{Access, DirectFile};
use waste_kernels::{Backend, Codebooks, Floats, Matrix};

use super::Damage;
use crate::checkpoint::{Checkpoint, Span};
use crate::progress::Reporter;
use crate::source::Files;
use crate::{Error, HubOptions, Result, Source};

/// The experts compared in each layer.
const EXPERTS: usize = 4;
/// The leading weights compared in each trunk matrix.
const TRUNK_WEIGHTS: usize = 1 << 20;
/// No encoder is this far off, not even at 2 bits. Unrelated weights are at 1.4.
const STRANGER: f64 = 0.7;

/// How far a container's weights are from their source.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Comparison {
    /// The first million weights of each matrix of the text model's trunk.
    pub trunk: WeightError,
    /// Four experts of each layer.
    pub experts: WeightError,
}

/// `‖stored − source‖ / ‖source‖` over some matrices.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct WeightError {
    /// How many were compared.
    pub matrices: usize,
    /// Their mean error.
    pub mean: f64,
    /// The largest error.
    pub worst: f64,
    /// The matrix that has it.
    pub worst_name: String,
}

impl WeightError {
    fn add(&mut self, name: &str, error: f64) {
        self.matrices += 1;
        self.mean += (error - self.mean) / self.matrices as f64;
        if self.matrices == 1 || error > self.worst {
            (self.worst, self.worst_name) = (error, name.to_owned());
        }
    }
}

/// Adds to `strangers` each matrix that is not an encoding of its source at all.
pub(super) fn compare(
    container: &Container,
    source: &Path,
    strangers: &mut Vec<Damage>,
    mut report: impl FnMut() -> Result<()>,
) -> Result<Comparison> {
    let files = Files::open(&Source::Folder(source.into()), &HubOptions::default(), None)?;
    let files = Arc::new(files);
    let mut checkpoint =
        Checkpoint::open(&files, &mut Reporter::new(&mut |_| ControlFlow::Continue(())))?;
    let (manifest, mut comparison) = (container.manifest(), Comparison::default());
    let mut judge =
        |errors: &mut WeightError, path: &Path, name: &str, matrix: Matrix, span: Span| {
            let exact =
                Span::read_all(&files, &[span])?[0].decode(0, matrix.rows() * matrix.cols())?;
            let error = relative_error(&matrix, &exact);
            if error.is_finite() {
                errors.add(name, error);
            }
            if error.is_nan() || error >= STRANGER {
                let reason =
                    format!("{name} is not the source's: its relative error is {error:.2}");
                strangers.push(Damage::new(path, reason));
            }
            report()
        };

    let path = container.trunk_path();
    for tensor in container.model().tensors().into_iter().filter(|t| t.role.is_matrix()) {
        let entry = manifest.entry(tensor);
        let rows = entry.rows.min(TRUNK_WEIGHTS.div_ceil(entry.cols));
        let span = checkpoint.bind(tensor)?.slice(0, rows * entry.cols);
        let leading = |all: &Range<u64>, bytes: usize| read(&path, all.start, rows * bytes);
        let (values, length) = leading(&entry.values, entry.row_bytes)?;
        let (scales, count) = leading(&entry.scales, 2 * entry.groups_per_row())?;
        let (values, scales) = (&bytes(&values)[..length], &bytes(&scales)[..count]);
        let matrix = trunk_matrix(entry, rows, values, scales);
        judge(&mut comparison.trunk, &path, &tensor.name, matrix, span)?;
    }

    let layout = manifest.record_layout();
    for (layer, moe) in container.model().moe_layers() {
        let path = container.bank_path(layer).expect("a layer with experts has a bank");
        let books = Part::ALL.map(|part| {
            let vq = layout.format().vq()?;
            let halves = container.codebooks().stages(layout.codebook_base(layer), part);
            let floats = halves.as_flattened().iter().map(|&bits| f16::from_bits(bits).to_f32());
            Some(Codebooks::new(vq.stages, vq.index_bits as u32, &floats.collect::<Vec<_>>()))
        });
        for expert in (0..moe.experts).step_by(moe.experts.div_ceil(EXPERTS)) {
            let size = layout.record_bytes();
            let (record, _) = read(&path, (expert * size) as u64, size)?;
            for part in Part::ALL {
                let ((rows, cols), record) = (layout.shape(part), bytes(&record));
                let (values, scales) = (&record[layout.values(part)], &record[layout.scales(part)]);
                let matrix = match (&books[part as usize], layout.format()) {
                    (Some(books), _) => Matrix::rvq([rows, cols], books, values, scales),
                    (None, ExpertFormat::Mxfp4) => Matrix::mxfp4(rows, cols, values, scales),
                    (None, _) => Matrix::bf16(rows, cols, values),
                };
                let name =
                    format!("the {} matrix of expert {expert} of layer {layer}", part.name());
                let span = checkpoint.bind_expert(moe, expert, part)?;
                judge(&mut comparison.experts, &path, &name, matrix, span)?;
            }
        }
    }
    Ok(comparison)
}

/// Some bytes of a file, aligned as floats, and their number.
fn read(path: &Path, offset: u64, length: usize) -> Result<(Floats, usize)> {
    let mut floats = Floats::zeros(length.div_ceil(4));
    let room = &mut bytemuck::cast_slice_mut(&mut floats)[..length];
    let read = DirectFile::open(path, Access::Buffered).and_then(|f| f.read_exact_at(room, offset));
    read.map_err(|cause| Error::io(path)(std::io::Error::other(cause)))?;
    Ok((floats, length))
}

fn bytes(floats: &Floats) -> &[u8] {
    bytemuck::cast_slice(floats)
}

fn trunk_matrix<'a>(
    entry: &TrunkEntry,
    rows: usize,
    values: &'a [u8],
    scales: &'a [u8],
) -> Matrix<'a> {
    match entry.storage {
        Storage::F32 => Matrix::f32(rows, entry.cols, bytemuck::cast_slice(values)),
        Storage::Bf16 => Matrix::bf16(rows, entry.cols, values),
        other => {
            Matrix::grouped([rows, entry.cols], other.bits() as u32, entry.group, values, scales)
        }
    }
}

fn relative_error(matrix: &Matrix, exact: &[f32]) -> f64 {
    let (backend, mut stored) = (Backend::best(), vec![0.0; matrix.cols()]);
    let (mut wrong, mut all) = (0.0, 0.0);
    for (row, exact) in exact.chunks(matrix.cols()).enumerate() {
        backend.decode_row(matrix, row, &mut stored);
        backend.add_scaled(&mut stored, -1.0, exact);
        wrong += f64::from(backend.dot(&stored, &stored));
        all += f64::from(backend.dot(exact, exact));
    }
    if wrong == 0.0 { 0.0 } else { (wrong / all).sqrt() }
}
