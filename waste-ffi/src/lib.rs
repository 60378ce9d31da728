//! `libwaste`: the C engine's API on `waste-model`, so that its programs link unchanged.
//!
//! `include/waste.h` is generated from these items. Rust programs use `waste-model` itself.
//!
//! # Safety
//!
//! Every function has one contract. A pointer is null, or valid for what its type and its count say.
//! A string ends in NUL. A context comes from [`waste_open`], has not been closed, and is used by
//! one call at a time.
#![allow(unsafe_code, non_camel_case_types)]
#![allow(clippy::missing_safety_doc, reason = "the crate's contract holds for all")]

mod boundary;
mod context;
mod generate;
mod images;
mod machine;
mod sampling;
mod state;
mod status;
mod text;
mod types;

pub use boundary::waste_last_error;
pub use context::*;
pub use generate::*;
pub use images::*;
pub use machine::*;
pub use sampling::*;
pub use state::*;
pub use status::*;
pub use text::*;
pub use types::*;
