//! Token embeddings, which stay on disk unless they are also the output head.

use std::ops::Range;
use std::path::Path;

use crc32fast::Hasher;
use parking_lot::Mutex;
use waste_format::{EmbeddingBlocks, Manifest, TRUNK_FILE, TrunkEntry, model as spec};
use waste_io::{Access, DirectFile};
use waste_kernels::{Backend, Worker};

use crate::Result;
use crate::compute::{Context, Phase};
use crate::observer::{Observer, Progress, Stage};
use crate::options::CheckPolicy;
use crate::weights::formats::{StoredMatrix, TrunkFormat};
use crate::weights::integrity::{ReadChecks, check_unmodified};
use crate::weights::trunk::{Weight, not_finite};

/// A block of rows is checked through a buffer on the stack, since a pass allocates nothing.
const CHECK_BUFFER_BYTES: usize = 32 << 10;

/// The table that turns token ids into the first rows of the residual stream.
pub(crate) struct Embedding {
    table: Table,
    width: usize,
    multiplier: f32,
}

enum Table {
    Resident(Weight),
    OnDisk(Box<DiskTable>),
}

/// A table that is read through the page cache, which keeps the few rows that a text uses most.
struct DiskTable {
    file: DirectFile,
    entry: TrunkEntry,
    format: TrunkFormat,
    blocks: Option<EmbeddingBlocks>,
    checks: ReadChecks,
}

/// The values or the scales of one row, and their place in the file.
struct RowPart<'a> {
    offset: u64,
    bytes: &'a mut [u8],
}

impl Embedding {
    pub fn resident(model: &spec::Model, table: &Weight) -> Self {
        Self::new(model, Table::Resident(table.clone()))
    }

    /// The table of the container in `dir`, whose rows are checked as `policy` says.
    pub fn on_disk(
        manifest: &Manifest,
        dir: &Path,
        policy: CheckPolicy,
        observer: &mut dyn Observer,
    ) -> Result<Self> {
        let file = DirectFile::open(dir.join(TRUNK_FILE), Access::Buffered)?;
        let entry = manifest.entry(&manifest.model().embedding).clone();
        let progress = Progress { stage: Stage::Trunk, done: 0, total: entry.bytes() };
        let blocks = match policy {
            CheckPolicy::Never => Ok(None),
            _ => manifest.embedding_blocks(dir, || observer.progress(progress)),
        };
        let blocks = blocks.map_err(|error| match error {
            waste_format::Error::Cancelled => crate::Error::Cancelled,
            other => other.into(),
        })?;
        let checks = ReadChecks::new(policy, blocks.as_ref().map_or(1, EmbeddingBlocks::count));
        let table = DiskTable { file, format: TrunkFormat::of(&entry)?, entry, blocks, checks };
        Ok(Self::new(manifest.model(), Table::OnDisk(table.into())))
    }

    fn new(model: &spec::Model, table: Table) -> Self {
        Self { table, width: model.hidden, multiplier: model.embedding_multiplier }
    }

    /// The floats that hold one stored row while it is widened.
    pub fn worker_floats(entry: &TrunkEntry) -> usize {
        (entry.row_bytes + 2 * entry.groups_per_row()).div_ceil(4)
    }

    /// Writes the row of each id to `x`.
    pub fn forward(
        &self,
        cx: &mut Context,
        ids: impl Iterator<Item = u32> + Send,
        x: &mut [f32],
    ) -> Result<()> {
        let (backend, trunk, failure) = (cx.engine.backend(), cx.trunk, Mutex::new(Ok(())));
        cx.engine.for_each(ids.zip(x.chunks_mut(self.width)), |worker, (id, out)| {
            match &self.table {
                Table::Resident(table) => {
                    backend.decode_row(&trunk.matrix(table), id as usize, out)
                }
                Table::OnDisk(table) => {
                    if let Err(error) = table.read_row(backend, worker, id, out) {
                        *failure.lock() = Err(error);
                    }
                }
            }
            backend.scale(out, self.multiplier);
        });
        cx.profiler.lap(Phase::Embedding);
        failure.into_inner()
    }
}

impl DiskTable {
    fn read_row(
        &self,
        backend: Backend,
        worker: &mut Worker,
        id: u32,
        out: &mut [f32],
    ) -> Result<()> {
        let Self { file, entry, .. } = self;
        let (values, rest) =
            bytemuck::cast_slice_mut(&mut worker.floats).split_at_mut(entry.row_bytes);
        let scales = &mut rest[..2 * entry.groups_per_row()];
        let mut parts = [(&mut *values, entry.values.start), (&mut *scales, entry.scales.start)]
            .map(|(bytes, start)| RowPart {
                offset: start + u64::from(id) * bytes.len() as u64,
                bytes,
            });
        // A check reads the row's whole block in pieces, each of which would wait for the disk in turn.
        if let Some(blocks) = &self.blocks
            && let block = blocks.block_of(id as usize)
            && self.checks.is_due(block)
        {
            blocks.ranges(block).into_iter().for_each(|range| file.read_ahead(range));
        }
        parts.iter_mut().try_for_each(|part| file.read_exact_at(part.bytes, part.offset))?;
        self.check_row(id as usize, &parts)?;
        let row = StoredMatrix { rows: 1, cols: entry.cols, values, scales };
        backend.decode_row(&self.format.view(row), 0, out);
        if out.iter().all(|value| value.is_finite()) {
            Ok(())
        } else {
            Err(not_finite(file.path(), entry))
        }
    }

    /// Checks the block of a row that has just been read, if that is due.
    fn check_row(&self, row: usize, parts: &[RowPart; 2]) -> Result<()> {
        let Self { file, checks, .. } = self;
        let Some(blocks) = &self.blocks else {
            return checks.after_read(file, 0, |stamp| check_unmodified(file, stamp));
        };
        let block = blocks.block_of(row);
        checks.after_read(file, block, |_| {
            let (mut crc, mut buffer) = (Hasher::new(), [0; CHECK_BUFFER_BYTES]);
            for (range, part) in blocks.ranges(block).into_iter().zip(parts) {
                // The row counts as it was read, since the file may have changed again by now.
                let after = part.offset + part.bytes.len() as u64;
                self.hash(range.start..part.offset, &mut buffer, &mut crc)?;
                crc.update(part.bytes);
                self.hash(after..range.end, &mut buffer, &mut crc)?;
            }
            Ok(blocks.check_crc(file.path(), block, crc.finalize())?)
        })
    }

    /// Adds a range of the file to `crc`.
    fn hash(&self, range: Range<u64>, buffer: &mut [u8], crc: &mut Hasher) -> Result<()> {
        let step = buffer.len();
        for start in range.clone().step_by(step) {
            let piece = &mut buffer[..step.min((range.end - start) as usize)];
            self.file.read_exact_at(piece, start)?;
            crc.update(piece);
        }
        Ok(())
    }
}
