//! One module for each kind of attention. [`span`] has the blockwise softmax that GQA and MLA share.

pub(crate) mod gqa;
pub(crate) mod kda;
pub(crate) mod mla;
mod span;
