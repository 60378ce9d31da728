//! Token embeddings, which stay on disk unless they are also the output head.

use std::path::Path;

use parking_lot::Mutex;
use waste_format::{Manifest, TrunkEntry, model as spec};
use waste_io::{Access, DirectFile};
use waste_kernels::{Backend, Worker};

use crate::Result;
use crate::batch::Context;
use crate::profile::Phase;
use crate::trunk::{Weight, not_finite, view};

pub(crate) struct Embedding {
    table: Table,
    width: usize,
    multiplier: f32,
}

enum Table {
    Resident(Weight),
    /// Read through the page cache, which keeps the few rows that a text uses most.
    OnDisk(DirectFile, TrunkEntry),
}

impl Embedding {
    pub fn resident(model: &spec::Model, table: &Weight) -> Self {
        Self::new(model, Table::Resident(table.clone()))
    }

    pub fn on_disk(manifest: &Manifest, trunk: &Path) -> Result<Self> {
        let (model, file) = (manifest.model(), DirectFile::open(trunk, Access::Buffered)?);
        Ok(Self::new(model, Table::OnDisk(file, manifest.entry(&model.embedding).clone())))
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
                Table::OnDisk(file, entry) => {
                    if let Err(error) = read_row(backend, worker, file, entry, id, out) {
                        *failure.lock() = Err(error);
                    }
                }
            }
            backend.scale(out, self.multiplier);
        });
        cx.clock.lap(Phase::Embedding);
        failure.into_inner()
    }
}

fn read_row(
    backend: Backend,
    worker: &mut Worker,
    file: &DirectFile,
    entry: &TrunkEntry,
    id: u32,
    out: &mut [f32],
) -> Result<()> {
    let (values, rest) = bytemuck::cast_slice_mut(&mut worker.floats).split_at_mut(entry.row_bytes);
    let scales = &mut rest[..2 * entry.groups_per_row()];
    for (bytes, start) in [(&mut *values, entry.values.start), (&mut *scales, entry.scales.start)] {
        file.read_exact_at(bytes, start + u64::from(id) * bytes.len() as u64)?;
    }
    backend.decode_row(&view(entry.storage, [1, entry.cols], entry.group, values, scales), 0, out);
    if out.iter().all(|value| value.is_finite()) {
        Ok(())
    } else {
        Err(not_finite(file.path(), entry))
    }
}
