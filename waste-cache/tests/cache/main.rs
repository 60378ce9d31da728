//! The cache against a scripted disk.

mod announcements;
mod faults;
mod hit_rates;
mod hotlist;
mod loans;
mod lookahead;
mod model;
mod monitor;
mod policy;
#[path = "../../examples/eviction/replay.rs"]
mod replay;
mod requests;
#[path = "../../examples/eviction/routes.rs"]
mod routes;
mod rows;
mod support;
