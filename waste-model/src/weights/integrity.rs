//! Deciding which reads of weights are compared with their checksums.
//!
//! By default a part of a file is checked the first time that it is read. Whatever the policy, a
//! file that changes while it is open is checked on every read from then on. A part is always checked
//! before it is used, so nothing is computed from weights that a check finds damaged.

use std::sync::atomic::{AtomicBool, Ordering};

use waste_io::{DirectFile, FileStamp};

use crate::options::CheckPolicy;
use crate::{Error, Result};

/// Remembers which parts of one file have passed their check.
pub(crate) struct ReadChecks {
    policy: CheckPolicy,
    passed: Box<[AtomicBool]>,
}

impl ReadChecks {
    pub fn new(policy: CheckPolicy, parts: usize) -> Self {
        Self { policy, passed: (0..parts).map(|_| false.into()).collect() }
    }

    /// Whether the next read of `part` is checked even if the file has not changed.
    pub fn is_due(&self, part: usize) -> bool {
        match self.policy {
            CheckPolicy::Never => false,
            CheckPolicy::FirstRead => !self.passed[part].load(Ordering::Relaxed),
            CheckPolicy::EveryRead => true,
        }
    }

    /// Calls `check` with the file's stamp, if the read of `part` that has just ended needs it.
    pub fn after_read<E: From<waste_io::Error>>(
        &self,
        file: &DirectFile,
        part: usize,
        check: impl FnOnce(FileStamp) -> Result<(), E>,
    ) -> Result<(), E> {
        // The stamp is taken after the read, because a write sets it before it changes any byte.
        let stamp = file.stamp()?;
        if self.is_due(part) || stamp != file.opened_stamp() {
            check(stamp)?;
            self.passed[part].store(true, Ordering::Relaxed);
        }
        Ok(())
    }
}

/// The only check that is possible for weights without a checksum: that their file, which now has
/// `stamp`, has not been written to since it was opened.
pub(crate) fn check_unmodified(file: &DirectFile, stamp: FileStamp) -> Result<()> {
    match stamp.is_modified_since(&file.opened_stamp()) {
        true => Err(Error::Overwritten { path: file.path().to_owned() }),
        false => Ok(()),
    }
}
