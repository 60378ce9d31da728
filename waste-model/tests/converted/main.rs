//! Tests that convert a checkpoint of their own. They need waste-convert, so the package leaves them out.

mod gpt_oss;
mod hyper;
#[path = "../support/mod.rs"]
mod support;
