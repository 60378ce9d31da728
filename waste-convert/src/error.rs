//! Why a conversion stops.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

/// Why a conversion stops. Whatever it had finished is kept for the next attempt.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file cannot be read or written, or a config is refused.
    #[error(transparent)]
    Format(#[from] waste_format::Error),
    /// Calibration cannot run a layer.
    #[error(transparent)]
    Calibration(#[from] waste_model::Error),
    /// The checkpoint is incomplete, damaged or of a kind that is not supported.
    #[error("{file}: {reason}")]
    #[non_exhaustive]
    Checkpoint {
        /// The path or address of the file.
        file: String,
        /// What is wrong, naming the tensor if there is one.
        reason: String,
    },
    /// The hub refuses a request, or keeps failing.
    #[error("{url}: {reason}")]
    #[non_exhaustive]
    Hub {
        /// The address asked for.
        url: String,
        /// What happened.
        reason: String,
    },
    /// A name or an option that means nothing.
    #[error("{0}")]
    Usage(String),
    /// Another conversion is writing to the folder.
    #[error("{}: another conversion is writing here", .0.display())]
    Busy(PathBuf),
    /// The folder holds other work, and [`Options::replace`](crate::Options::replace) is off.
    #[error("{}: holds {what}; remove it or choose another folder", dir.display())]
    #[non_exhaustive]
    Occupied {
        /// The output folder.
        dir: PathBuf,
        /// What is there.
        what: String,
    },
    /// The system cannot start a thread.
    #[error("cannot start a thread: {0}")]
    Thread(String),
    /// The progress callback asked to stop.
    #[error("the conversion was stopped; running it again resumes it")]
    Cancelled,
}

impl Error {
    pub(crate) fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| waste_format::Error::io(path)(cause).into()
    }

    pub(crate) fn checkpoint(file: impl Display, reason: impl Display) -> Self {
        Self::Checkpoint { file: file.to_string(), reason: reason.to_string() }
    }
}
