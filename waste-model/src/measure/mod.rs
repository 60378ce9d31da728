//! Measuring a model and the machine: quality, speed, hardware limits and routing.

pub(crate) mod estimate;
pub(crate) mod forecast;
pub(crate) mod limits;
pub(crate) mod perplexity;
pub(crate) mod routes;
pub(crate) mod scorecard;
mod scratch;
pub(crate) mod time_left;
pub(crate) mod verdict;
mod workload;
