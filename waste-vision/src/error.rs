//! The errors of this crate.

use std::fmt::Display;

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an image or a tower's settings cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The bytes are of no format that is read here.
    #[error("not a PNG, JPEG, GIF, BMP, TGA, PSD or WebP image")]
    Unknown,
    /// The file is truncated or damaged, or uses a rare feature of its format.
    #[error("cannot read this {format} image: {reason}")]
    #[non_exhaustive]
    Damaged {
        /// Its format.
        format: &'static str,
        /// What is wrong with it.
        reason: String,
    },
    /// Its header gives more than [`MAX_PIXELS`](crate::MAX_PIXELS), or a side above 65,535.
    #[error(
        "the image has {width} × {height} pixels, and the limit is {} in all and 65535 on a side",
        crate::MAX_PIXELS
    )]
    #[non_exhaustive]
    TooLarge {
        /// Its width.
        width: u32,
        /// Its height.
        height: u32,
    },
    /// Decoding it would take more memory than was allowed.
    #[error("decoding the image takes {} MiB, and the RAM budget leaves {} MiB for it", needed.div_ceil(1 << 20), allowed >> 20)]
    #[non_exhaustive]
    Memory {
        /// The bytes that it takes.
        needed: u64,
        /// The bytes that were allowed.
        allowed: u64,
    },
    /// A setting is missing, out of range, or of a kind of tower that is not implemented.
    #[error("{field}: {reason}")]
    #[non_exhaustive]
    Config {
        /// Its key.
        field: String,
        /// What is wrong with it.
        reason: String,
    },
}

impl Error {
    pub(crate) fn damaged(format: &'static str, reason: impl Display) -> Self {
        Self::Damaged { format, reason: reason.to_string() }
    }
}
