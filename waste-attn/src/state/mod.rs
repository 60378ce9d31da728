//! What an attention layer remembers of a sequence between calls.

mod kda;
mod kv_cache;
mod row_cache;
mod row_window;
mod stored;
mod window;

pub use kda::KdaState;
pub(crate) use kda::Update;
pub(crate) use kv_cache::BLOCK;
pub use kv_cache::{KvCache, KvShape};
pub use row_cache::RowCache;
pub use row_window::RowWindow;
pub use window::WindowCache;
