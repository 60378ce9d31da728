//! The binary, on random containers.

mod bad_input;
mod reports;
#[path = "../support/mod.rs"]
mod support;
mod talking;
mod text;
