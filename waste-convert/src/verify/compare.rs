//! Comparing a sample of a container's weights with its checkpoint.

use std::ops::{ControlFlow, Range};
use std::path::Path;
use std::sync::Arc;

use waste_format::{Container, Part, Storage, Table, TrunkEntry};
use waste_io::{Access, DirectFile};
use waste_kernels::{Backend, Floats, Matrix};

use super::Damage;
use crate::encode::formats::{self, StoredMatrix, decode_matrix};
use crate::progress::Reporter;
use crate::source::{Checkpoint, MissingShards, SourceFiles, Span, side_files};
use crate::{Error, HubOptions, Result, Source};

/// The number of experts that are compared in each layer.
const EXPERTS: usize = 4;
/// The number of pages that are compared in each n-gram table.
const TABLE_PAGES: u64 = 256;
/// The number of leading weights that are compared in each trunk matrix.
const TRUNK_WEIGHTS: usize = 1 << 20;
/// A matrix with this relative error is not an encoding of its source. Even 2 bits stay far below
/// it, and unrelated weights are at 1.4.
const MISMATCH_ERROR: f64 = 0.7;

/// How far a container's weights are from their source.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Comparison {
    /// The first million weights of each matrix of the text model's trunk.
    pub trunk: WeightError,
    /// Four experts of each layer.
    pub experts: WeightError,
    /// Up to 256 pages from all over each n-gram table, which count as one matrix.
    pub tables: WeightError,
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

/// Adds to `mismatches` each matrix that is not an encoding of its source at all.
pub(super) fn with_source(
    container: &Container,
    source: &Path,
    mismatches: &mut Vec<Damage>,
    mut report: impl FnMut() -> Result<()>,
) -> Result<Comparison> {
    let files = SourceFiles::open(&Source::Folder(source.into()), &HubOptions::default(), None)?;
    let files = Arc::new(files);
    let mut go_on = |_: &_| ControlFlow::Continue(());
    let checkpoint = Checkpoint::open(
        &files,
        container.model(),
        MissingShards::Refuse,
        &mut Reporter::new(&mut go_on),
    )?;
    let (manifest, mut comparison) = (container.manifest(), Comparison::default());
    let mut compare = |errors: &mut WeightError,
                       path: &Path,
                       name: &str,
                       stored: Vec<f32>,
                       cols: usize,
                       spans: &[Span]| {
        let mut exact = Vec::new();
        for weights in Span::read_all(&files, spans)? {
            exact.append(&mut weights.decode(0, weights.span.elements)?);
        }
        let error = relative_error(stored, &exact, cols);
        if error.is_finite() {
            errors.add(name, error);
        }
        if error.is_nan() || error >= MISMATCH_ERROR {
            let reason = format!("{name} is not the source's: its relative error is {error:.2}");
            mismatches.push(Damage::new(path, reason));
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
        let stored = decode_matrix(&trunk_matrix(entry, rows, values, scales));
        compare(&mut comparison.trunk, &path, &tensor.name, stored, entry.cols, &[span])?;
    }

    for (layer, moe) in container.model().moe_layers() {
        let layout = manifest.layout_of(layer);
        let encoder = formats::encoder(manifest, layout)?;
        let path = container.bank_path(layer).expect("a layer with experts has a bank");
        for expert in (0..moe.experts).step_by(moe.experts.div_ceil(EXPERTS)) {
            let size = layout.record_bytes();
            let (record, _) = read(&path, (expert * size) as u64, size)?;
            for part in Part::ALL {
                let ((_, cols), record) = (layout.shape(part), bytes(&record));
                let (values, scales) = (&record[layout.values(part)], &record[layout.scales(part)]);
                let stored =
                    encoder.decode(container, StoredMatrix { layer, part, values, scales });
                let name =
                    format!("the {} matrix of expert {expert} of layer {layer}", part.name());
                let span = checkpoint.bind_expert(moe, expert, part)?;
                compare(&mut comparison.experts, &path, &name, stored, cols, &[span])?;
            }
        }
    }

    let (model, mut sources) = (container.model(), Vec::new());
    for (table, (layer, ngram)) in container.tables().iter().zip(model.ngram_layers()) {
        let source = checkpoint.bind_table(layer, ngram)?.expect("no shard is pending");
        let (stored, rows) = sample_table(table)?;
        let spans: Vec<_> = rows.into_iter().flat_map(|rows| source.spans(rows)).collect();
        let name = format!("the n-gram table of layer {layer}");
        compare(&mut comparison.tables, table.path(), &name, stored, ngram.width, &spans)?;
        sources.push(source);
    }
    if !sources.is_empty() {
        let side_files = side_files::gather(&files, model)?;
        let token_map = side_files::token_map(model, &side_files, &files)?;
        for (table, source) in container.tables().iter().zip(sources) {
            if source.hash(&files, model, token_map.clone())? != *table.hash() {
                let reason = "its hash constants or its token map are not the source's";
                mismatches.push(Damage::new(table.path(), reason));
            }
        }
    }
    Ok(comparison)
}

/// The values of pages spread over a table, its first and last included, and the rows of each.
fn sample_table(table: &Table) -> Result<(Vec<f32>, Vec<Range<u64>>)> {
    let (entry, mut values, mut ranges) = (table.entry(), Vec::new(), Vec::new());
    let (count, per_page) = (TABLE_PAGES.min(entry.pages()), entry.rows_per_page() as u64);
    for number in (0..count).map(|sample| sample * (entry.pages() - 1) / (count - 1).max(1)) {
        let (page, _) = read(table.path(), entry.page_offset(number), entry.page_bytes())?;
        let rows = number * per_page..entry.rows.min((number + 1) * per_page);
        for row in rows.clone() {
            let start = values.len();
            values.resize(start + entry.width, 0.0);
            entry.format.decode(&bytes(&page)[entry.place_in_page(row)], &mut values[start..]);
        }
        ranges.push(rows);
    }
    Ok((values, ranges))
}

/// Reads `length` bytes of a file into memory that is aligned for floats, and returns it with
/// `length`.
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
        Storage::T4 => Matrix::trellis([rows, entry.cols], 4, values, scales),
        other => {
            Matrix::grouped([rows, entry.cols], other.bits() as u32, entry.group, values, scales)
        }
    }
}

/// `‖stored − exact‖ / ‖exact‖`. Each row of `cols` weights is summed in f32, and the rows in f64.
fn relative_error(mut stored: Vec<f32>, exact: &[f32], cols: usize) -> f64 {
    let (backend, mut wrong, mut all) = (Backend::best(), 0.0, 0.0);
    for (stored, exact) in stored.chunks_mut(cols).zip(exact.chunks(cols)) {
        backend.add_scaled(stored, -1.0, exact);
        wrong += f64::from(backend.dot(stored, stored));
        all += f64::from(backend.dot(exact, exact));
    }
    if wrong == 0.0 { 0.0 } else { (wrong / all).sqrt() }
}
