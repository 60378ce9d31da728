//! Checksums for an embedding table that stays on disk and is read a row at a time.

use std::ops::{ControlFlow, Range};
use std::path::Path;

use crc32fast::Hasher;
use serde_json::{Value, json};

use super::{Reader, compare, encode_list, parse_list};
use crate::files::fields::Fields;
use crate::{Error, FieldError, Manifest, TRUNK_FILE, TrunkEntry};

/// These keep the list short, and a block quick to read.
const MOST_BLOCKS: usize = 4096;
const LEAST_BLOCK_BYTES: usize = 32 << 10;

/// A CRC-32 for each block of consecutive rows of the embedding table, so that a row can be checked
/// without reading the whole table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EmbeddingBlocks {
    table: TrunkEntry,
    rows_per_block: usize,
    crcs: Vec<u32>,
}

impl EmbeddingBlocks {
    /// The number of blocks.
    pub fn count(&self) -> usize {
        self.crcs.len()
    }

    /// The block that holds `row`.
    pub fn block_of(&self, row: usize) -> usize {
        row / self.rows_per_block
    }

    /// The places in `trunk.bin` of a block's values and of its scales. Its CRC covers both, in
    /// this order.
    pub fn ranges(&self, block: usize) -> [Range<u64>; 2] {
        let first = block * self.rows_per_block;
        self.table.row_ranges(first..self.table.rows.min(first + self.rows_per_block))
    }

    /// Compares a block's checksum with the CRC of what was read from `path`.
    pub fn check_crc(&self, path: &Path, block: usize, computed: u32) -> Result<(), Error> {
        compare(path, &self.table.name, Some(self.crcs[block]), || Ok(computed))
    }

    pub(super) fn parse(fields: &Fields, table: &TrunkEntry) -> Result<Self, FieldError> {
        let rows_per_block = fields.required_int("rows", 1..=u32::MAX as usize)?;
        let crcs = parse_list(fields, "crc32", table.rows.div_ceil(rows_per_block))?;
        Ok(Self { table: table.clone(), rows_per_block, crcs })
    }

    pub(super) fn to_json(&self) -> Value {
        json!({ "rows": self.rows_per_block, "crc32": encode_list(&self.crcs) })
    }
}

impl Manifest {
    /// The checksums for the rows of the embedding table in `dir`. There are none if the table is
    /// also the output head, which is loaded and checked whole, or if it has no checksum at all.
    ///
    /// If the manifest has only a checksum of the whole table, this reads the table once and checks
    /// it against that. `progress` is then called between reads, and may cancel.
    pub fn embedding_blocks(
        &self,
        dir: impl AsRef<Path>,
        mut progress: impl FnMut() -> ControlFlow<()>,
    ) -> Result<Option<EmbeddingBlocks>, Error> {
        let table = self.entry(&self.model().embedding);
        if self.model().head.is_none() || table.crc.is_none() {
            return Ok(None);
        }
        if let Some(recorded) = &self.checksums.embedding_blocks {
            return Ok(Some(recorded.clone()));
        }
        let path = dir.as_ref().join(TRUNK_FILE);
        let mut reader = Reader::open(&path)?;
        let rows_per_block =
            table.rows.div_ceil(MOST_BLOCKS).max(LEAST_BLOCK_BYTES.div_ceil(table.row_bytes));
        let mut blocks = EmbeddingBlocks { table: table.clone(), rows_per_block, crcs: Vec::new() };
        let (mut all_values, mut all_scales) = (Hasher::new(), Hasher::new());
        for block in 0..table.rows.div_ceil(rows_per_block) {
            let [values, scales] = blocks.ranges(block);
            let mut values = reader.hash([values], &mut progress)?;
            let scales = reader.hash([scales], &mut progress)?;
            all_values.combine(&values);
            all_scales.combine(&scales);
            values.combine(&scales);
            blocks.crcs.push(values.finalize());
        }
        all_values.combine(&all_scales);
        table.check_crc(&path, all_values.finalize())?;
        Ok(Some(blocks))
    }
}
