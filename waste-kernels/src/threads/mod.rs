//! The team of compute threads.
//!
//! [`team`] takes every atomic, lock, thread and clock from [`sync`], so that two model checkers can
//! compile that same file over their own:
//!
//! - Shuttle looks for lost work, lost wake-ups and deadlocks. It is `tests/team/`, and runs in
//!   `cargo test`.
//! - Loom looks for memory orderings that are too weak, which shuttle and x86 both hide. Run it with
//!   `cargo test --manifest-path waste-kernels/loom/Cargo.toml --target-dir target/loom`.

mod cell;
mod sync;
mod team;
#[cfg(test)]
mod tests;

pub(crate) use team::Team;
