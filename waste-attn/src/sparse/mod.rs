//! What the kinds of sparse attention share: pooling blocks of positions, choosing the best keys, and
//! attending to a list of chosen rows.

pub(crate) mod gather;
pub(crate) mod pool;
pub(crate) mod search;
mod top_k;
