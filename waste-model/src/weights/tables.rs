//! N-gram tables, which stay on disk and are read by row.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use waste_cache::{RowError, RowFault, RowId, RowReader, RowShape, RowSource, Rows, Stats};
use waste_format::{Container, Manifest, Table, TableEntry};
use waste_io::DirectFile;
use waste_kernels::Backend;

use crate::{Error, Options, Result};

/// The dimensions of the reader of a model's tables, for batches of `tokens` and without a cache.
/// `None` if the model has no tables.
pub(crate) fn row_shape(manifest: &Manifest, tokens: usize) -> Option<RowShape> {
    let columns = manifest.model().ngram_layers().map(|(_, ngram)| ngram.columns());
    Some(RowShape {
        row_bytes: manifest.tables().iter().map(TableEntry::row_bytes).max()?,
        page_bytes: manifest.tables().iter().map(TableEntry::page_bytes).max()?,
        request_rows: tokens * columns.sum::<usize>(),
        cache_bytes: 0,
    })
}

/// Some open tables, in layer order.
struct Source(Arc<[Table]>);

impl RowSource for Source {
    type Error = waste_format::Error;

    fn page(&self, id: RowId) -> Range<u64> {
        let entry = self.0[id.table].entry();
        let page = entry.page_of(id.row);
        entry.page_offset(page)..entry.page_offset(page + 1)
    }

    fn row<'a>(&self, id: RowId, page: &'a [u8]) -> Result<&'a [u8], Self::Error> {
        self.0[id.table].row(page, id.row)
    }
}

/// Fetches the rows that a batch needs. Every read is checked, whatever the policy for other weights.
pub(crate) struct TableReader {
    reader: RowReader<Source>,
    tables: Arc<[Table]>,
    /// For each table, where its rows start in the request.
    starts: Vec<usize>,
}

/// The rows of one table for a batch: those of its first token, those of the second, and so on.
pub(crate) struct BatchRows<'a> {
    entry: &'a TableEntry,
    rows: Rows<'a>,
    start: usize,
}

impl TableReader {
    /// Opens the tables of `container` for batches of `tokens`. `None` if it has none.
    pub fn open(
        container: &Container,
        tokens: usize,
        cache_bytes: usize,
        options: &Options,
    ) -> Result<Option<Self>> {
        let shape = row_shape(container.manifest(), tokens);
        let open =
            |shape| Self::new(container.tables(), RowShape { cache_bytes, ..shape }, options);
        shape.map(open).transpose()
    }

    /// Opens only the table of `layer` in `dir`, without a cache. `None` if the layer has none.
    pub fn single(
        dir: &Path,
        manifest: &Manifest,
        layer: usize,
        tokens: usize,
    ) -> Result<Option<Self>> {
        let entry = manifest.tables().iter().find(|entry| entry.layer == layer);
        let Some((entry, shape)) = entry.zip(row_shape(manifest, tokens)) else { return Ok(None) };
        let table = Table::open(dir, manifest.model(), entry)?;
        Self::new(&[table], shape, &Options::default()).map(Some)
    }

    fn new(tables: &[Table], shape: RowShape, options: &Options) -> Result<Self> {
        let files = tables.iter().map(|table| DirectFile::open(table.path(), options.access()));
        let (files, tables) = (files.collect::<Result<_, _>>()?, Arc::<[_]>::from(tables));
        let reader = RowReader::new(Source(tables.clone()), files, shape, options.timeout())?;
        Ok(Self { reader, starts: vec![0; tables.len()], tables })
    }

    pub fn files(&self) -> &[DirectFile] {
        self.reader.files()
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        self.reader.add_stats(stats);
    }

    /// Starts reading the rows of a batch, for the tables from `first_layer` on. For each token,
    /// `recent` gives its id and then the ids before it.
    pub fn request(
        &mut self,
        first_layer: usize,
        recent: impl Iterator<Item = impl Iterator<Item = u32>> + Clone,
    ) {
        let (tokens, mut start) = (recent.clone().count(), 0);
        let tables = self.tables.iter().enumerate();
        let tables = tables.filter(|(_, table)| table.entry().layer >= first_layer);
        for (number, table) in tables.clone() {
            self.starts[number] = start;
            start += tokens * table.hash().rows([]).count();
        }
        self.reader.request(tables.flat_map(|(number, table)| {
            let rows = recent.clone().flat_map(|ids| table.hash().rows(ids));
            rows.map(move |row| RowId { table: number, row })
        }));
    }

    /// Waits for the rows that have been requested of the table of `layer`.
    pub fn wait(&mut self, layer: usize) -> Result<BatchRows<'_>> {
        let number = self.tables.iter().position(|table| table.entry().layer == layer);
        let number = number.expect("the layer's table is open");
        let rows = self.reader.wait(number).map_err(|error| explain(&self.tables, error))?;
        Ok(BatchRows { entry: self.tables[number].entry(), rows, start: self.starts[number] })
    }
}

impl BatchRows<'_> {
    /// The number of values in a row.
    pub fn width(&self) -> usize {
        self.entry.width
    }

    /// Writes the values of the row with this number.
    pub fn decode(&self, backend: Backend, number: usize, out: &mut [f32]) {
        let row = &self.rows.get(self.start + number)[..self.entry.row_bytes()];
        backend.vectorize(
            #[inline(always)]
            || self.entry.format.decode(row, out),
        );
    }
}

/// Turns a failed read into an error that names the table's file, and names it once.
fn explain(tables: &[Table], error: RowError<waste_format::Error>) -> Error {
    let path = tables[error.id.table].path().to_owned();
    let reason = match error.fault {
        RowFault::Read(waste_io::Error::Read { cause, .. }) => cause.to_string(),
        RowFault::Read(waste_io::Error::Short { .. }) => {
            "short read; the table has been cut".to_owned()
        }
        RowFault::Damaged(waste_format::Error::Invalid { reason, .. }) => reason,
        fault => fault.to_string(),
    };
    Error::TableRow { path, row: error.id.row, reason }
}
