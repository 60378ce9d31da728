//! From an image file to the patches that the tower takes: decoding, shrinking and padding.

mod decode;
mod picture;
mod resize;

pub use decode::dimensions;
pub use picture::Picture;
