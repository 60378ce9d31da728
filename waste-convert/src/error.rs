//! Why a conversion stops.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use waste_io::{format_size_down, format_size_up};

use crate::Layers;

/// An error whose reason starts with one of these would go away if more were downloaded.
pub(crate) const MISSING: &str = "missing";
pub(crate) const CUT_SHORT: &str = "cut short";

/// Why a conversion or a download stops. Whatever it had finished is kept for the next attempt.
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
    /// A name or an option is not valid, or options contradict each other.
    #[error("{0}")]
    Usage(String),
    /// Another conversion or download is writing to the folder.
    #[error("{}: a conversion or a download is running here", .0.display())]
    Busy(PathBuf),
    /// The folder holds other work, and [`Options::replace`](crate::Options::replace) is off.
    #[error("{}: holds {what}; to go on with that, repeat its source and settings, or else choose another folder", dir.display())]
    #[non_exhaustive]
    Occupied {
        /// The output folder.
        dir: PathBuf,
        /// What is there.
        what: String,
    },
    /// The disk has no room for what is still to be written.
    #[error("{}: needs {} of free space, and has {}", dir.display(), format_size_up(*needed), format_size_down(*free))]
    #[non_exhaustive]
    NoSpace {
        /// The folder to be written.
        dir: PathBuf,
        /// The bytes that must be free.
        needed: u64,
        /// The bytes that are free.
        free: u64,
    },
    /// The run has converted the part that it was asked to, and the container still lacks others.
    #[error("{}: not a container yet: {}", dir.display(), lacks(*trunk, layers, *absent_shards))]
    #[non_exhaustive]
    Unfinished {
        /// The output folder.
        dir: PathBuf,
        /// Whether it lacks the trunk.
        trunk: bool,
        /// The layers whose experts or n-gram table it lacks.
        layers: Layers,
        /// How many of the source's shards are missing or short.
        absent_shards: usize,
    },
    /// The system cannot start a thread.
    #[error("cannot start a thread: {0}")]
    Thread(String),
    /// The progress callback asked to stop.
    #[error("the work was stopped; running it again resumes it")]
    Cancelled,
    /// Even the narrowest widths take more than [`Options::fit`](crate::Options::fit).
    #[error("the model does not fit in {}; the least that it fits in is {}, or {:.2} GB ({least} bytes)", format_size_down(*size), format_size_up(*least), least.div_ceil(10_000_000) as f64 / 100.0)]
    #[non_exhaustive]
    DoesNotFit {
        /// The size given.
        size: u64,
        /// The least size that would be accepted.
        least: u64,
    },
}

impl Error {
    pub(crate) fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| waste_format::Error::io(path)(cause).into()
    }

    pub(crate) fn checkpoint(file: impl Display, reason: impl Display) -> Self {
        Self::Checkpoint { file: file.to_string(), reason: reason.to_string() }
    }

    /// Whether the error is that a file is missing or cut short.
    pub(crate) fn is_incomplete(&self) -> bool {
        let Self::Checkpoint { reason, .. } = self else { return false };
        reason.starts_with(MISSING) || reason.starts_with(CUT_SHORT)
    }
}

fn lacks(trunk: bool, layers: &Layers, absent_shards: usize) -> String {
    let layers = match layers.iter().count() {
        0 => None,
        1 => Some(format!("layer {layers}")),
        _ => Some(format!("layers {layers}")),
    };
    let parts: Vec<_> = trunk.then(|| "the trunk".to_owned()).into_iter().chain(layers).collect();
    let parts = parts.join(" and ");
    match absent_shards {
        0 => format!("it lacks {parts}"),
        count => format!("it lacks {parts}, and the source lacks {count} of its shards"),
    }
}
