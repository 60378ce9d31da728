//! The building blocks that all families share. Each describes its sizes, and the name and shape of
//! its tensors. `waste-model` runs them, mostly in a module of the same name under `network/`.

pub(crate) mod attention;
pub(crate) mod expert_source;
pub(crate) mod feed_forward;
pub(crate) mod hyper;
pub(crate) mod mlp;
pub(crate) mod model;
pub(crate) mod moe;
pub(crate) mod ngram;
pub(crate) mod norm;
pub(crate) mod residual;
pub(crate) mod rope;
pub(crate) mod router;
pub(crate) mod tensor;
pub(crate) mod vision;
