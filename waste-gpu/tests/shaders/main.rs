//! The shaders on a real driver, against the portable kernels that define their results.

mod experts;
mod failures;
mod products;
mod support;
