//! KDA, MLA and grouped-query attention, with their state.
//!
//! Each takes the projections of one sequence's new tokens, token by token in flat slices, and
//! runs on the threads of an [`Engine`](waste_kernels::Engine). A token's result is the same, to
//! the bit, however the sequence is cut into calls.
//!
//! New tokens are tentative. `commit` keeps them, and `roll_back` returns a state to its last
//! commit, so a pass that fails halfway loses nothing.

mod gqa;
mod history;
mod kda;
mod latent;
mod mla;
mod pages;
mod span;

pub use gqa::Gqa;
pub use history::History;
pub use kda::{Kda, KdaInputs, KdaShape, KdaState, KdaWeights};
pub use mla::Mla;
