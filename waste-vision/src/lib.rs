//! Kimi K3's eyes: from an image file to embeddings for the text model.
//!
//! A [`Picture`] is an image that is decoded, upright, shrunk and padded as Moonshot's processor does
//! it. A [`Tower`] turns each 2 × 2 of its patches into one embedding.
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

mod attention;
mod config;
mod decode;
mod error;
mod picture;
mod resize;
mod tower;

pub use config::{Config, Preparation};
pub use decode::{MAX_PIXELS, dimensions};
pub use error::{Error, Result};
pub use picture::Picture;
pub use tower::{Block, Tower};
