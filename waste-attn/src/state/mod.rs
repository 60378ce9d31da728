//! What an attention layer remembers of a sequence between calls.

mod kda;
mod kv_cache;
mod pages;
mod window;

pub use kda::KdaState;
pub(crate) use kda::Update;
pub use kv_cache::KvCache;
pub(crate) use kv_cache::{BLOCK, KvShape};
pub use window::WindowCache;
