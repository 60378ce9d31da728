//! Tests of the binary, on containers with random weights.

mod bad_input;
mod batches;
mod catalogue;
mod chat_commands;
mod checkpoint;
mod checks;
mod conversations;
mod converting;
mod dropping;
mod fit;
mod gpu;
mod growing;
#[cfg(unix)]
mod images;
mod interruptions;
#[cfg(target_os = "linux")]
mod linux;
mod pulling;
mod reports;
#[cfg(target_os = "linux")]
mod resuming;
mod saving;
mod serving;
#[cfg(target_os = "linux")]
mod soak;
#[path = "../support/mod.rs"]
mod support;
#[cfg(target_os = "linux")]
mod terminal;
mod text;
mod unused;
mod verdict;
