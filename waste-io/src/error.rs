//! The errors of this crate.

use std::io;
use std::path::PathBuf;

/// A failure of this crate. Each message includes its cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say what the fields hold")]
pub enum Error {
    /// A file is missing, forbidden or not a regular file.
    #[error("cannot open {}: {cause}", path.display())]
    Open { path: PathBuf, cause: io::Error },
    /// The system failed a read.
    #[error("cannot read {} at byte {offset}: {cause}", path.display())]
    Read { path: PathBuf, offset: u64, cause: io::Error },
    /// A file ends before the range asked for does.
    #[error("short read: {} ends inside the {len} bytes at offset {offset}", path.display())]
    Short { path: PathBuf, offset: u64, len: usize },
    /// The system refused a buffer.
    #[error("cannot allocate {bytes} bytes: {cause}")]
    Allocate { bytes: usize, cause: io::Error },
    /// The system refused to keep a buffer in RAM.
    #[error("cannot lock {bytes} bytes in RAM (is the limit on locked memory lower?): {cause}")]
    Lock { bytes: usize, cause: io::Error },
    /// The system refused a thread.
    #[error("cannot start a reader thread: {cause}")]
    Spawn { cause: io::Error },
    /// A CPU list is malformed.
    #[error("bad CPU list {list:?}: {reason}")]
    CpuList { list: String, reason: &'static str },
    /// A thread cannot be bound. On macOS the cause is always [`io::ErrorKind::Unsupported`].
    #[error("cannot bind to CPUs {list}: {cause}")]
    Affinity { list: String, cause: io::Error },
}
