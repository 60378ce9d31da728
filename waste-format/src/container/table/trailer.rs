//! The end of a table's file: what the table is, its hash constants and its token map.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use super::sealer::CRC_BYTES;
use super::{NgramHash, TableEntry, TableSealer, damaged, page_crc};
use crate::files::file_size;
use crate::{Error, Model};

/// The size of the fields that say which table this is.
const LABEL_BYTES: usize = 24;
/// The size of all that goes before the constants: the label, the salt and the pages' CRC.
pub(super) const HEADER_BYTES: usize = LABEL_BYTES + 8;

/// A trailer that has been checked.
#[derive(Clone, Debug)]
pub(super) struct Trailer {
    pub hash: NgramHash,
    pub salt: u32,
    pub pages_crc: u32,
    pub crc: u32,
}

impl Trailer {
    /// Reads it from the file of `entry`, which must have the size that `entry` gives.
    pub fn read(path: &Path, model: &Model, entry: &TableEntry) -> Result<Self, Error> {
        let (size, rows, expected) = (file_size(path)?, entry.rows, entry.bytes());
        if size != expected {
            let fault = format!("has {size} bytes, but its {rows} rows take {expected}");
            return Err(damaged(path, &fault));
        }
        let mut bytes = vec![0; entry.trailer_bytes()];
        let start = SeekFrom::Start(entry.page_offset(entry.pages()));
        let read = |mut file: File| file.seek(start).and_then(|_| file.read_exact(&mut bytes));
        File::open(path).and_then(read).map_err(Error::io(path))?;
        Self::parse(&bytes, model, entry).map_err(|fault| damaged(path, &fault))
    }

    fn parse(bytes: &[u8], model: &Model, entry: &TableEntry) -> Result<Self, String> {
        let crc = page_crc(bytes);
        if crc != crc32fast::hash(&bytes[..bytes.len() - CRC_BYTES]) {
            return Err("the trailer does not match its checksum".into());
        }
        if bytes[..LABEL_BYTES] != label(entry) {
            let (format, layer) = (entry.format.name(), entry.layer);
            return Err(format!("is not the {format} table of layer {layer}"));
        }
        if entry.crc.is_some_and(|recorded| recorded != crc) {
            return Err(
                "its checksum is not the manifest's, so it is from another container".into()
            );
        }
        let word = |at: usize| u32::from_le_bytes(std::array::from_fn(|index| bytes[at + index]));
        Ok(Self {
            hash: NgramHash::parse(model, entry.layer, &bytes[HEADER_BYTES..][..entry.hash_bytes])?,
            salt: word(LABEL_BYTES),
            pages_crc: word(LABEL_BYTES + 4),
            crc,
        })
    }
}

pub(super) fn encode(entry: &TableEntry, sealer: &TableSealer, hash: &NgramHash) -> Vec<u8> {
    let mut bytes = label(entry);
    bytes.extend(sealer.salt.to_le_bytes());
    bytes.extend(sealer.pages_crc.to_le_bytes());
    hash.write(&mut bytes);
    assert_eq!(bytes.len(), HEADER_BYTES + entry.hash_bytes, "the constants of another table");
    bytes.resize(entry.trailer_bytes() - CRC_BYTES, 0);
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

fn label(entry: &TableEntry) -> Vec<u8> {
    let words = [entry.layer as u32, entry.format as u32, entry.width as u32].map(u32::to_le_bytes);
    [b"WTAB", words.as_flattened(), &entry.rows.to_le_bytes()].concat()
}
