//! Tests of whole models with random weights. They are one program, since each program takes seconds
//! to build.

mod checksums;
mod drafts;
mod drives;
mod dropping;
mod editing;
mod editing_files;
mod failures;
mod families;
mod generation;
#[cfg(feature = "gpu")]
mod gpu;
mod growth;
mod images;
mod integrity;
mod placement;
mod preference;
mod prefixes;
mod qwen3_moe;
mod qwen3_next;
mod resuming;
mod saves;
mod sessions;
mod state;
#[path = "../support/mod.rs"]
mod support;
mod thinking;
mod tool_calls;
mod trellis;
mod widths;
mod windows;
