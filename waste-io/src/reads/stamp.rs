//! Noticing that an open file has changed.

use std::fs::File;
use std::io;
use std::time::SystemTime;

/// A file's size and times. Two stamps of one file differ if it has been written to in between, or
/// on Unix if it has been renamed, linked or given other permissions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileStamp {
    pub(crate) size: u64,
    modified: Option<SystemTime>,
    /// The time of the last status change. Unlike the time of modification it cannot be set back,
    /// which `cp -p` does after writing.
    #[cfg(unix)]
    status_changed: (i64, i64),
}

impl FileStamp {
    pub(crate) fn of(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self {
            size: metadata.len(),
            modified: metadata.modified().ok(),
            #[cfg(unix)]
            status_changed: {
                use std::os::unix::fs::MetadataExt;
                (metadata.ctime(), metadata.ctime_nsec())
            },
        })
    }

    /// Whether the size or the time of modification differs from that of an `earlier` stamp.
    pub fn is_modified_since(&self, earlier: &Self) -> bool {
        (self.size, self.modified) != (earlier.size, earlier.modified)
    }
}
