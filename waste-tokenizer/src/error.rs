//! The errors of this crate.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a tokenizer does not open, or a text or a conversation cannot be encoded.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The folder holds no tokenizer. A model without one still runs on token ids.
    #[error("{dir} has no tokenizer: no tokenizer.model, tiktoken.model or tokenizer.json")]
    NoTokenizer {
        /// The folder.
        dir: PathBuf,
    },
    /// The tokenizer comes without a chat format. The model still continues raw text.
    #[error("the model has no chat format: no chat.json and no Jinja chat template")]
    NoChatFormat,
    /// A file or folder cannot be read.
    #[error("{path}: {cause}")]
    #[non_exhaustive]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// What the system reports.
        cause: io::Error,
    },
    /// A file is cut short, is malformed, or contradicts another file.
    #[error("{path}: {reason}")]
    #[non_exhaustive]
    Damaged {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// A file asks for something that is not implemented.
    #[error("{path}: not supported: {what}")]
    #[non_exhaustive]
    Unsupported {
        /// The file.
        path: PathBuf,
        /// The field or feature.
        what: String,
    },
    /// One word, number or stretch of blanks is too long. Only a `tokenizer.json` has this limit,
    /// since Kimi's tokenizer cuts long runs itself.
    #[error("the text has an unbroken run of {len} bytes; the limit is {limit}")]
    #[non_exhaustive]
    RunTooLong {
        /// The length of the run in bytes.
        len: usize,
        /// The longest run that can be encoded, 1 MiB.
        limit: usize,
    },
    /// The vocabulary lacks a token for one of this character's bytes.
    #[error("the vocabulary cannot spell the character U+{:04X}", u32::from(*.0))]
    Unspellable(char),
    /// The chat format refuses these messages or options.
    #[error("cannot render the conversation: {0}")]
    Conversation(String),
    /// A field of a [`Request`](crate::Request) is malformed, or asks for what the model lacks.
    #[error("{field}: {reason}")]
    #[non_exhaustive]
    Request {
        /// Its path, such as `messages[1].role`.
        field: String,
        /// What is wrong with it.
        reason: String,
        /// Whether the field is well formed, but this model's chat format cannot express it.
        is_unsupported: bool,
    },
}

impl Error {
    pub(crate) fn io(path: &Path, cause: io::Error) -> Self {
        Self::Io { path: path.into(), cause }
    }

    pub(crate) fn damaged(path: &Path, reason: impl Display) -> Self {
        Self::Damaged { path: path.into(), reason: reason.to_string() }
    }

    pub(crate) fn unsupported(path: &Path, what: impl Display) -> Self {
        Self::Unsupported { path: path.into(), what: what.to_string() }
    }
}
