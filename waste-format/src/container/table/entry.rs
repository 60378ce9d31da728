//! The layout of a table's file, and its entry in the manifest.

use std::ops::Range;

use serde_json::{Value, json};

use super::sealer::CRC_BYTES;
use super::{NgramHash, TableFormat, trailer};
use crate::container::checksums::set_crc;
use crate::container::manifest::bare_file_name;
use crate::files::fields::{Fields, Result};
use crate::model::Ngram;
use crate::{Model, PAGE};

/// The first version of the container format that has tables.
pub(crate) const TABLES_VERSION: usize = 3;

/// The layout of the file with one layer's n-gram table.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TableEntry {
    /// The layer's number, from 0.
    pub layer: usize,
    /// A bare file name.
    pub file: String,
    /// The encoding of the rows.
    pub format: TableFormat,
    /// The number of rows.
    pub rows: u64,
    /// The number of values in a row.
    pub width: usize,
    /// The checksum of the trailer.
    pub(crate) crc: Option<u32>,
    pub(super) hash_bytes: usize,
}

impl TableEntry {
    /// The entry of `ngram`, which is in `layer`. A format that cannot hold its rows gives way to
    /// one that keeps as much.
    pub(crate) fn new(model: &Model, layer: usize, ngram: &Ngram, format: TableFormat) -> Self {
        Self {
            layer,
            file: format!("ngrams-L{layer}.bin"),
            format: if format.holds(ngram.width) { format } else { TableFormat::F32 },
            rows: ngram.rows,
            width: ngram.width,
            crc: None,
            hash_bytes: NgramHash::stored_bytes(model, ngram),
        }
    }

    /// The size of a row, with its scales.
    pub fn row_bytes(&self) -> usize {
        self.format.row_bytes(self.width)
    }

    /// The size of a page. It is [`PAGE`], or a multiple if a row needs that.
    pub fn page_bytes(&self) -> usize {
        (self.row_bytes() + CRC_BYTES).next_multiple_of(PAGE)
    }

    /// The number of rows in a page.
    pub fn rows_per_page(&self) -> usize {
        (self.page_bytes() - CRC_BYTES) / self.row_bytes()
    }

    /// The number of pages with rows.
    pub fn pages(&self) -> u64 {
        self.rows.div_ceil(self.rows_per_page() as u64)
    }

    /// The number of the page that has `row`.
    pub fn page_of(&self, row: u64) -> u64 {
        row / self.rows_per_page() as u64
    }

    /// Where the page with this number starts in the file.
    pub fn page_offset(&self, page: u64) -> u64 {
        page * self.page_bytes() as u64
    }

    /// Where `row` lies in its page.
    pub fn place_in_page(&self, row: u64) -> Range<usize> {
        let start = (row % self.rows_per_page() as u64) as usize * self.row_bytes();
        start..start + self.row_bytes()
    }

    /// The size of the trailer, which is also about the memory that an open
    /// [`Table`](crate::Table) holds.
    pub fn trailer_bytes(&self) -> usize {
        (trailer::HEADER_BYTES + self.hash_bytes + CRC_BYTES).next_multiple_of(PAGE)
    }

    /// The size of the file.
    pub fn bytes(&self) -> u64 {
        self.page_offset(self.pages()) + self.trailer_bytes() as u64
    }

    /// Reads the `tables` of a manifest, which must be exactly those of `model`.
    pub(crate) fn parse_all(top: &Fields, model: &Model, version: usize) -> Result<Vec<Self>> {
        if model.ngram_layers().next().is_none() && version < TABLES_VERSION {
            return Ok(Vec::new());
        }
        if version < TABLES_VERSION {
            let reason =
                format!("must be at least {TABLES_VERSION} for a model with n-gram tables");
            return Err(top.invalid("format_version", reason));
        }
        let Some(tables) = top.object("tables")? else {
            return top.required("tables", model.ngram_layers().next().is_none().then(Vec::new));
        };
        let entries = model.ngram_layers().map(|(layer, ngram)| {
            let key = layer.to_string();
            Self::parse(&tables.required(&key, tables.object(&key)?)?, model, layer, ngram)
        });
        let entries = entries.collect::<Result<Vec<_>>>()?;
        match tables.map().keys().find(|&key| entries.iter().all(|e| e.layer.to_string() != *key)) {
            Some(key) => Err(tables.invalid(key, "is not a layer with an n-gram table")),
            None => Ok(entries),
        }
    }

    fn parse(fields: &Fields, model: &Model, layer: usize, ngram: &Ngram) -> Result<Self> {
        let name = fields.required("fmt", fields.text("fmt")?)?;
        let format = TableFormat::ALL.into_iter().find(|format| format.name() == name);
        let format = format.ok_or_else(|| fields.unsupported("fmt"))?;
        if !format.holds(ngram.width) {
            return Err(fields.invalid("fmt", format!("cannot hold rows of {}", ngram.width)));
        }
        let entry = Self {
            file: bare_file_name(fields)?.to_owned(),
            crc: fields.crc("crc32")?,
            ..Self::new(model, layer, ngram, format)
        };
        for (key, expected) in [("rows", entry.rows), ("bytes", entry.bytes())] {
            let found = fields.required_int(key, 0..=usize::MAX)? as u64;
            if found != expected {
                let reason = format!("is {found}, but config and fmt imply {expected}");
                return Err(fields.invalid(key, reason));
            }
        }
        Ok(entry)
    }

    /// Its key and its value in the `tables` of a manifest.
    pub(crate) fn to_json(&self) -> (String, Value) {
        let mut json = json!({
            "file": self.file, "fmt": self.format.name(), "rows": self.rows, "bytes": self.bytes(),
        });
        set_crc(&mut json, "crc32", self.crc);
        (self.layer.to_string(), json)
    }
}
