//! Turns text into token ids and back. Nothing here knows about conversations.
//!
//! [`load`] reads a model's vocabulary into an [`Encoder`]. The encoder finds the added tokens
//! ([`added`]), of which [`controls`] are those that only markup may spell. It normalizes the text
//! between them ([`normalize`]), pre-tokenizes it ([`split`]), and merges each piece ([`bpe`]).

mod added;
mod bpe;
mod controls;
mod encoder;
pub(crate) mod load;
mod normalize;
mod split;
mod utf8;
mod vocab;

pub(crate) use encoder::Encoder;
pub use encoder::Mode;
pub use utf8::Utf8Decoder;
