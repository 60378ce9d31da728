//! The errors of this crate.

use std::time::Duration;

/// Why a cache cannot be built.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SetupError {
    /// A dimension or option is outside its documented range.
    #[error("expert cache: {name} is {value}, but must be between {min} and {max}")]
    #[allow(missing_docs, reason = "the message says what the fields hold")]
    OutOfRange { name: &'static str, value: usize, min: usize, max: usize },
    /// The system refused memory or a thread.
    #[error("expert cache: {0}")]
    System(waste_io::Error),
}

/// An expert that could not be delivered. The message includes the cause.
#[derive(Debug, thiserror::Error)]
#[error("expert {expert} of layer {layer}: {fault}")]
#[non_exhaustive]
pub struct ReadError<E> {
    /// Its layer.
    pub layer: usize,
    /// Its number in the layer.
    pub expert: u32,
    /// What went wrong.
    pub fault: Fault<E>,
}

/// What went wrong with a read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Fault<E> {
    /// The source's own error.
    #[error("{0}")]
    Source(E),
    /// The read took longer than this timeout, or every slot is held by a read that did.
    #[error("the disk has not answered for {0:?}")]
    Stalled(Duration),
    /// The source panicked with this message.
    #[error("the read panicked: {0}")]
    Panicked(String),
}
