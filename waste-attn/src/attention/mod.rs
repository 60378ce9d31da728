//! One module for each kind of attention. [`span`] has the blockwise softmax that all softmax
//! attention shares, [`dense`] has what GQA and MLA share, [`prefill`] has their integer path for
//! prompts, and [`linear`] has what KDA and Gated DeltaNet share.

pub(crate) mod compressed;
pub(crate) mod delta_net;
pub(crate) mod dense;
pub(crate) mod gqa;
pub(crate) mod kda;
mod linear;
pub(crate) mod mla;
mod prefill;
pub(crate) mod span;
pub(crate) mod sparse_gqa;
