//! What each fuzz target does with its input. A panic is a finding.
//!
//! Random bytes seldom get past a header, so an input is a list of edits to a sound file. That needs
//! no stored corpus.

mod containers;
mod edits;
mod models;
mod requests;
mod schemas;
mod state;
mod text;

pub use containers::{codebooks, config, container, manifest, record, safetensors};
pub use requests::{psd, request};
pub use state::{hotlist, session};
pub use text::{gbnf, reply, tokenizer};
