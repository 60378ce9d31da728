//! The cache against a scripted disk.

mod announcements;
mod faults;
mod hotlist;
mod loans;
mod lookahead;
mod model;
mod monitor;
mod policy;
mod requests;
mod rows;
mod support;
