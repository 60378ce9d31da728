//! Where a checkpoint has an n-gram table, and the constants that choose its rows.

use std::ops::Range;
use std::sync::Arc;

use waste_format::{Model, NgramHash, TableFormat};

use super::{CONFIG_FILE, SourceFiles, Span};
use crate::{Error, Result};

/// The bound tensors of one layer's table.
#[derive(Clone)]
pub(crate) struct TableSource {
    pub layer: usize,
    /// The number of values in a row.
    pub width: usize,
    /// Matrices whose rows, one after another, are the table's.
    pub parts: Vec<Span>,
    /// The narrowest format that keeps all parts exactly.
    pub exact_format: TableFormat,
    /// The multipliers, the columns' sizes and the columns' first rows, unless those are computed.
    pub(super) constants: Option<[Integers; 3]>,
}

/// The place of a list of 64-bit integers.
#[derive(Clone)]
pub(super) struct Integers {
    pub file: Arc<str>,
    pub bytes: Range<u64>,
}

impl TableSource {
    /// The spans that hold some rows, in order.
    pub fn spans(&self, rows: Range<u64>) -> impl Iterator<Item = Span> {
        let [start, end] = [rows.start, rows.end].map(|row| row as usize * self.width);
        let mut next = 0;
        self.parts.iter().filter_map(move |part| {
            let first = next;
            next += part.elements;
            let (from, to) = (start.max(first), end.min(next));
            (from < to).then(|| part.slice(from - first, to - from))
        })
    }

    /// The files that hold its constants.
    pub fn constant_shards(&self) -> impl Iterator<Item = &Arc<str>> {
        self.constants.iter().flatten().map(|list| &list.file)
    }

    /// Reads or computes the constants, and checks them. `token_map` is the model's.
    pub fn hash(
        &self,
        files: &SourceFiles,
        model: &Model,
        token_map: Arc<[u32]>,
    ) -> Result<NgramHash> {
        let refuse = |file: &str, fault| {
            let reason = format!("in the n-gram table of layer {}, {fault}", self.layer);
            Error::checkpoint(files.locate(file), reason)
        };
        let Some([multipliers, sizes, offsets]) = &self.constants else {
            let hash = NgramHash::computed(model, self.layer, token_map);
            return hash.map_err(|fault| refuse(CONFIG_FILE, fault));
        };
        let constants = [multipliers.read(files)?, sizes.read(files)?, offsets.read(files)?];
        let hash = NgramHash::new(model, self.layer, constants, token_map);
        hash.map_err(|fault| refuse(&multipliers.file, fault))
    }
}

impl Integers {
    /// A negative one becomes so large that no check passes it.
    fn read(&self, files: &SourceFiles) -> Result<Vec<u64>> {
        let (bytes, _) = files.read_range(&self.file, self.bytes.clone())?;
        Ok(bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect())
    }
}
