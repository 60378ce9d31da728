//! Operations on plain floats. Each is written once, as a method of [`Backend`](crate::Backend),
//! and compiled for every instruction set.

mod convolution;
mod delta_rule;
mod gathered;
mod kv_block;
pub(crate) mod kv_rows;
mod matmul;
pub(crate) mod rotation;
mod streams;
mod vector;

pub use delta_rule::DeltaRuleInputs;
pub use gathered::Gathered;
pub use kv_block::KvBlock;
pub use vector::Activation;
