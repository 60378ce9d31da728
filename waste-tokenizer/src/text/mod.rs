//! Turns text into token ids and back. Nothing here knows about conversations.
//!
//! [`load`] reads a model's vocabulary into an [`Encoder`]. The encoder finds control tokens
//! ([`controls`]), pre-tokenizes the text between them ([`split`]), and merges each piece ([`bpe`]).

mod bpe;
mod controls;
mod encoder;
pub(crate) mod load;
mod split;
mod utf8;
mod vocab;

pub(crate) use encoder::Encoder;
pub use encoder::Mode;
pub use utf8::Utf8Decoder;
