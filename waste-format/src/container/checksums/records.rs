//! Checksums that tie each expert record to the manifest.
//!
//! A record's header holds the CRC of its content, so a record from another conversion passes its
//! own check. Only the manifest can tell that it is not the one that belongs here.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use super::{Progress, Reader, encode_list, parse_list};
use crate::container::record::HEADER_BYTES;
use crate::files::fields::Fields;
use crate::{Bank, Error, FieldError, Manifest};

/// The CRC-32 of the header of each record in one bank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RecordChecksums(Vec<u32>);

impl RecordChecksums {
    /// Whether `record` has the header that `expert` had when the container was written.
    pub fn matches(&self, expert: usize, record: &[u8]) -> bool {
        let crc = record.get(..HEADER_BYTES).map(crc32fast::hash);
        crc.is_some() && self.0.get(expert).copied() == crc
    }
}

impl Bank {
    /// Whether the manifest has a checksum of all the bank's headers together.
    pub fn has_checksum(&self) -> bool {
        self.headers_crc.is_some()
    }

    /// Reads every record's header, and gives their checksums if the manifest's checksum of them all
    /// vouches for them. `read` fills a buffer from an offset of the bank.
    pub fn read_record_checksums<E>(
        &self,
        mut read: impl FnMut(&mut [u8], u64) -> Result<(), E>,
    ) -> Result<Option<RecordChecksums>, E> {
        let mut headers = vec![[0; HEADER_BYTES]; self.experts];
        let offsets = (0..self.bytes).step_by(self.record_bytes());
        headers.iter_mut().zip(offsets).try_for_each(|(header, offset)| read(header, offset))?;
        let is_vouched = self.headers_crc == Some(crc32fast::hash(headers.as_flattened()));
        let crcs = headers.iter().map(|header| crc32fast::hash(header));
        Ok(is_vouched.then(|| RecordChecksums(crcs.collect())))
    }
}

/// The manifest's `checksums.records`, by layer.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct RecordLists(BTreeMap<usize, RecordChecksums>);

impl RecordLists {
    pub fn parse(checksums: &Fields, banks: &[Bank]) -> Result<Self, FieldError> {
        let Some(lists) = checksums.object("records")? else { return Ok(Self::default()) };
        let listed = banks.iter().filter(|bank| lists.get(&bank.layer.to_string()).is_some());
        let parse = |bank: &Bank| {
            let crcs = parse_list(&lists, &bank.layer.to_string(), bank.experts)?;
            Ok((bank.layer, RecordChecksums(crcs)))
        };
        listed.map(parse).collect::<Result<_, _>>().map(Self)
    }

    /// Adds them to a manifest's `checksums`.
    pub fn write(&self, checksums: &mut Value) {
        for (layer, RecordChecksums(crcs)) in &self.0 {
            checksums["records"][layer.to_string()] = encode_list(crcs);
        }
    }

    /// Adds the list of each bank in `dir` that has none, and whose checksum vouches for it.
    pub fn complete(
        &mut self,
        dir: &Path,
        banks: &[Bank],
        progress: Progress,
    ) -> Result<(), Error> {
        for bank in banks.iter().filter(|bank| bank.has_checksum()) {
            if self.0.contains_key(&bank.layer) {
                continue;
            }
            progress().continue_value().ok_or(Error::Cancelled)?;
            let path = dir.join(&bank.file);
            let mut reader = Reader::open(&path)?;
            let found = bank.read_record_checksums(|bytes, offset| reader.read(bytes, offset))?;
            let list = found.ok_or_else(|| super::mismatch(&path, "the experts' headers"))?;
            self.0.insert(bank.layer, list);
        }
        Ok(())
    }
}

impl Manifest {
    /// The checksums of the records of `layer`, if the manifest lists them.
    pub fn record_checksums_of(&self, layer: usize) -> Option<&RecordChecksums> {
        self.checksums.records.0.get(&layer)
    }
}
