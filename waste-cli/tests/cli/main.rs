//! The binary, on random containers.

mod bad_input;
mod checkpoint;
mod checks;
mod converting;
#[cfg(unix)]
mod images;
mod interruptions;
#[cfg(target_os = "linux")]
mod linux;
mod reports;
mod saving;
mod serving;
#[cfg(target_os = "linux")]
mod soak;
#[path = "../support/mod.rs"]
mod support;
mod talking;
mod text;
mod unused;
