//! Why a batch does not start, or stops by itself.

use std::io;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use waste_model::{Observer, Progress, Stage, format};

/// Why a batch does not start, or stops by itself. A bad line is no such error: it gets a row.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model, or the folder of checkpoints, cannot be opened, or the observer has cancelled.
    #[error(transparent)]
    Model(#[from] waste_model::Error),
    /// The system refuses a thread.
    #[error("cannot run the batch: {0}")]
    System(io::Error),
    /// The input cannot be read, or is not text.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    Input {
        /// The input file.
        path: PathBuf,
        /// What is wrong.
        cause: io::Error,
    },
    /// The output, or a file beside it, cannot be read or written. The rows so far are kept.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    Output {
        /// The file, or its folder.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// Another batch is writing to the output.
    #[error("{}: another batch is writing to it, and each needs an output of its own", path.display())]
    #[non_exhaustive]
    Busy {
        /// The output file.
        path: PathBuf,
    },
    /// The output is not this batch's: it is the input, some other file, or the work of another model
    /// or shard. It is left as it is.
    #[error("{}: {reason}", path.display())]
    #[non_exhaustive]
    WrongOutput {
        /// The output file.
        path: PathBuf,
        /// Whose it is, and what to do.
        reason: String,
    },
    /// Lines that have been answered have changed, moved or gone. The output is left as it is.
    #[error(
        "{input}: the input has changed: line {line} is not the one that {output} has answered{more}. \
         Put it back as it was, or delete the row with \"line\":{line} to have it answered again, or \
         name a new output. Lines keep their numbers, so add new ones at the end, and leave a blank \
         line for one that you remove",
        input = input.display(),
        output = output.display(),
        more = if *count > 1 { format!(" ({count} lines differ)") } else { String::new() },
    )]
    #[non_exhaustive]
    InputChanged {
        /// The input file.
        input: PathBuf,
        /// The output file.
        output: PathBuf,
        /// The number of the first such line, from 1.
        line: u64,
        /// How many such lines there are.
        count: u64,
    },
}

impl Error {
    /// Names the input in an error of the system; made for [`Result::map_err`].
    pub(super) fn input(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Input { path: path.into(), cause }
    }

    /// Names a file that is written in an error of the system; made for [`Result::map_err`].
    pub(super) fn output(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Output { path: path.into(), cause }
    }

    pub(super) fn wrong_output(path: &Path, reason: impl Into<String>) -> Self {
        Self::WrongOutput { path: path.into(), reason: reason.into() }
    }

    /// Converts an error of writing a file under a temporary name.
    pub(super) fn of_atomic_file(error: format::Error) -> Self {
        match error {
            format::Error::Io { path, cause, .. } => Self::Output { path, cause },
            other => Self::Model(other.into()),
        }
    }
}

impl From<crate::Error> for Error {
    fn from(error: crate::Error) -> Self {
        match error {
            crate::Error::Model(error) => Self::Model(error),
            crate::Error::System(cause) => Self::System(cause),
        }
    }
}

/// Asks the `observer` whether to go on with reading files, which has no known end.
pub(super) fn ask(observer: &mut dyn Observer) -> ControlFlow<()> {
    observer.progress(Progress::new(Stage::Identifying, 0, 1))
}

/// Fails if the `observer` wants to stop.
pub(super) fn check_cancelled(observer: &mut dyn Observer) -> Result<(), Error> {
    ask(observer).continue_value().ok_or(Error::Model(waste_model::Error::Cancelled))
}
