//! Aligned buffers, two-dimensional views and prefetch hints.

mod buffer;
mod grid;
mod prefetch;

pub use buffer::Floats;
pub(crate) use buffer::LINE;
pub use grid::{Grid, GridMut};
pub(crate) use prefetch::{prefetch, prefetch_all};
