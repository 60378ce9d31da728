//! What can be wrong with a config or a container.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

/// A file that cannot be read, written or trusted.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The operating system refused.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// A file's content is damaged or contradicts the manifest.
    #[error("{}: {reason}", path.display())]
    #[non_exhaustive]
    Invalid {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// A field of a JSON file is missing, impossible or not supported.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    Field {
        /// The JSON file.
        path: PathBuf,
        /// The field and its fault.
        cause: FieldError,
    },
    /// A progress callback asked to stop.
    #[error("cancelled")]
    Cancelled,
}

impl Error {
    /// Names `path` in an error of the system; made for [`Result::map_err`].
    pub fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { path: path.to_owned(), cause }
    }

    pub(crate) fn invalid(path: &Path, reason: impl Display) -> Self {
        Self::Invalid { path: path.to_owned(), reason: reason.to_string() }
    }
}

/// A fault in one field of a config or a manifest.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FieldError {
    /// A required field is absent or null.
    #[error("`{field}` is missing")]
    #[non_exhaustive]
    Missing {
        /// The path of the field.
        field: String,
    },
    /// A field has an impossible value.
    #[error("`{field}` {reason}")]
    #[non_exhaustive]
    Invalid {
        /// The path of the field.
        field: String,
        /// What is wrong, as the rest of a sentence.
        reason: String,
    },
    /// A field asks for something that changes the result and is not implemented.
    #[error("`{field}` is {value}, which this version does not support")]
    #[non_exhaustive]
    Unsupported {
        /// The path of the field.
        field: String,
        /// Its value, shortened.
        value: String,
    },
}

impl FieldError {
    /// Names the file that holds the field.
    pub fn in_file(self, path: impl Into<PathBuf>) -> Error {
        Error::Field { path: path.into(), cause: self }
    }

    pub(crate) fn invalid(field: impl Display, reason: impl Display) -> Self {
        Self::Invalid { field: field.to_string(), reason: reason.to_string() }
    }
}
