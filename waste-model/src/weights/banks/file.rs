//! Reading and checking the records of one bank.

use std::path::Path;

use parking_lot::Mutex;
use waste_format::{Bank, ExpertRecord, RecordError, RecordLayout};
use waste_io::{Access, DirectFile, FileStamp};

use crate::Error;
use crate::options::CheckPolicy;
use crate::weights::integrity::ReadChecks;

/// Why a record was not delivered.
#[derive(Debug, thiserror::Error)]
pub(crate) enum RecordFault {
    #[error("{}", describe(.0))]
    Read(#[from] waste_io::Error),
    #[error(transparent)]
    Damaged(#[from] RecordError),
    #[error("the bank was overwritten while the model was open; open the model again")]
    Overwritten,
}

/// The cause alone, since the caller names the file and the expert.
fn describe(error: &waste_io::Error) -> String {
    match error {
        waste_io::Error::Read { cause, .. } => cause.to_string(),
        waste_io::Error::Short { .. } => "short read; the bank has been cut".to_owned(),
        other => other.to_string(),
    }
}

/// An open copy of one layer's bank.
pub(crate) struct BankFile {
    pub file: DirectFile,
    bank: Bank,
    checks: ReadChecks,
    /// The CRC of each record's header, as the manifest vouches for it. It is empty until the file
    /// has changed.
    header_crcs: Mutex<Vec<u32>>,
}

impl BankFile {
    pub fn open(
        dir: &Path,
        bank: &Bank,
        access: Access,
        policy: CheckPolicy,
    ) -> Result<Self, Error> {
        let file = DirectFile::open(dir.join(&bank.file), access)?;
        let checks = ReadChecks::new(policy, bank.experts);
        Ok(Self { file, bank: bank.clone(), checks, header_crcs: Mutex::default() })
    }

    /// Fills `record` with an expert, and checks it as far as is due.
    pub fn read(
        &self,
        layout: &RecordLayout,
        expert: usize,
        record: &mut [u8],
    ) -> Result<(), RecordFault> {
        self.file.read_exact_at(record, (expert * layout.record_bytes()) as u64)?;
        let parsed = ExpertRecord::parse(record, self.bank.layer, expert, layout)?;
        self.checks.after_read(&self.file, expert, |stamp| {
            parsed.verify_crc()?;
            let is_ours =
                stamp == self.file.opened_stamp() || self.is_ours(stamp, expert, record)?;
            if is_ours { Ok(()) } else { Err(RecordFault::Overwritten) }
        })
    }

    /// Whether a sound record from a file that has changed is the one that the manifest was written
    /// for. The records of another conversion pass their own checksums too.
    fn is_ours(&self, stamp: FileStamp, expert: usize, record: &[u8]) -> Result<bool, RecordFault> {
        if !self.bank.has_checksum() {
            return Ok(!stamp.is_modified_since(&self.file.opened_stamp()));
        }
        let mut crcs = self.header_crcs.lock();
        if crcs.is_empty() {
            let read = |header: &mut [u8], offset| self.file.read_exact_at(header, offset);
            let headers = self.bank.recorded_headers(read)?.unwrap_or_default();
            crcs.extend(headers.iter().map(|header| crc32fast::hash(header)));
        }
        Ok(crcs.get(expert) == Some(&crc32fast::hash(&record[..Bank::HEADER_BYTES])))
    }
}
