//! Reading and checking the records of one bank.

use std::path::Path;

use parking_lot::Mutex;
use waste_format::{Bank, ExpertRecord, RecordChecksums, RecordError, RecordLayout};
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
    #[error("the record is from another conversion; copy the bank again")]
    Foreign,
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
    policy: CheckPolicy,
    /// The manifest's checksums of the records. If it lists none, they are read from the bank once
    /// they are needed.
    records: Mutex<Option<RecordChecksums>>,
}

impl BankFile {
    pub fn open(
        dir: &Path,
        bank: &Bank,
        records: Option<&RecordChecksums>,
        access: Access,
        policy: CheckPolicy,
    ) -> Result<Self, Error> {
        let file = DirectFile::open(dir.join(&bank.file), access)?;
        let checks = ReadChecks::new(policy, bank.experts);
        Ok(Self { file, bank: bank.clone(), checks, policy, records: records.cloned().into() })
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
            self.check_origin(stamp, expert, record)
        })
    }

    /// Checks that a sound record is the one that the manifest was written for.
    fn check_origin(
        &self,
        stamp: FileStamp,
        expert: usize,
        record: &[u8],
    ) -> Result<(), RecordFault> {
        let opened = self.file.opened_stamp();
        if !self.bank.has_checksum() {
            return if stamp.is_modified_since(&opened) {
                Err(RecordFault::Overwritten)
            } else {
                Ok(())
            };
        }
        let (mut records, has_changed) = (self.records.lock(), stamp != opened);
        if records.is_none() {
            // Reading every header of a bank is too slow to do for a first read alone.
            if !has_changed && self.policy != CheckPolicy::EveryRead {
                return Ok(());
            }
            let read = |header: &mut [u8], offset| self.file.read_exact_at(header, offset);
            *records = self.bank.read_record_checksums(read)?;
        }
        match records.as_ref().is_some_and(|records| records.matches(expert, record)) {
            true => Ok(()),
            false if has_changed => Err(RecordFault::Overwritten),
            false => Err(RecordFault::Foreign),
        }
    }
}
