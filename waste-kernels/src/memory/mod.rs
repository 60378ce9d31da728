//! Aligned buffers, pages that grow, two-dimensional views and prefetch hints.

mod buffer;
mod grid;
mod pages;
mod prefetch;

pub use buffer::Floats;
pub(crate) use buffer::LINE;
pub use grid::{Grid, GridMut};
pub use pages::PagedBytes;
pub(crate) use prefetch::{Upcoming, prefetch, prefetch_all, prefetch_far, stream};
