//! Runs mixture-of-experts models far larger than RAM.

mod sampling;

pub use sampling::{Sampler, Sampling, SamplingError};
