//! What can go wrong with a GPU.

/// The result of work on a GPU.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a GPU cannot do some work.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The device is gone, or has stopped answering. All later work on it fails too.
    #[error("the device was lost: {0}")]
    Lost(String),
    /// The device has refused to allocate memory. All later work on it fails too.
    #[error("the device is out of memory")]
    OutOfMemory,
    /// The driver has refused the device, a shader or a command. All later work on it fails too.
    #[error("the driver refused the work: {0}")]
    Refused(String),
    /// A workload needs a larger buffer than the adapter allows.
    #[error("the work needs a buffer of {needed} bytes, and the device allows {limit}")]
    TooLarge {
        /// The bytes of the buffer.
        needed: usize,
        /// The most that the adapter allows.
        limit: usize,
    },
    /// No shader has this weight format or this activation.
    #[error("no shader has {0}")]
    Unsupported(&'static str),
}
