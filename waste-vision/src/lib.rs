//! Kimi K3's image encoder: from an image file to embeddings for the text model.
//!
//! A [`Picture`] is an image that has been decoded, turned upright, shrunk and padded as Moonshot's
//! processor does it. A [`Tower`], which is a vision transformer and its projector, turns each 2 ×
//! 2 of its patches into one embedding.
//!
//! ```
//! use waste_vision::{Picture, Preparation};
//!
//! // A GIF of one pixel.
//! let file = b"GIF89a\x01\0\x01\0\x80\0\0\xff\0\0\0\0\0,\0\0\0\0\x01\0\x01\0\0\x02\x02D\x01\0;";
//! let picture = Picture::decode(file, &Preparation::default(), 64 << 20)?;
//! assert_eq!((picture.size(), picture.grid(), picture.positions()), ([1, 1], [2, 2], 1));
//! # Ok::<(), waste_vision::Error>(())
//! ```

mod config;
mod error;
mod preprocess;
mod tower;

pub use config::{Config, Preparation};
pub use error::{Error, Result};
pub use preprocess::{Picture, dimensions};
pub use tower::{Block, Tower};

/// The most pixels in an image.
pub const MAX_PIXELS: u64 = 1 << 26;
