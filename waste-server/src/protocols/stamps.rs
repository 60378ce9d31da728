//! The ids and times that protocols put on their responses.

use std::hash::{BuildHasher, RandomState};
use std::time::UNIX_EPOCH;

/// `prefix` and 24 random hex digits.
pub(super) fn unique_id(prefix: &str) -> String {
    let random = RandomState::new();
    format!("{prefix}{:016x}{:08x}", random.hash_one(0), random.hash_one(1) as u32)
}

/// The seconds since 1970.
pub(super) fn unix_time() -> u64 {
    UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
