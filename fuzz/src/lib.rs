//! What each fuzz target does with its input. A panic is a finding.
//!
//! Random bytes seldom get past a header, so an input is read as a list of edits to a valid file.
//! The targets therefore need no stored corpus.

mod anthropic_requests;
mod batches;
mod client;
mod completion_requests;
mod containers;
mod edits;
mod history_requests;
mod images;
mod models;
mod ollama_requests;
mod page_replies;
mod requests;
mod responses_requests;
mod schemas;
mod state;
mod tables;
mod text;
mod tool_requests;

pub use containers::{codebooks, config, container, manifest, record, safetensors};
pub use images::psd;
pub use requests::request;
pub use state::{hotlist, session};
pub use tables::table;
pub use text::{gbnf, reply, tokenizer};
