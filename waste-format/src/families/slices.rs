//! Choosing the layers of a slice.

use serde_json::{Map, Value};

use super::Config;
use crate::files::fields::Result;

/// The start of the first run of `count` layers that has the most different `kinds`.
pub(super) fn most_varied_run<T: PartialEq>(kinds: &[T], count: usize) -> usize {
    let variety = |run: &[T]| (0..run.len()).filter(|&at| !run[..at].contains(&run[at])).count();
    let runs = kinds.windows(count.max(1)).enumerate();
    runs.rev().max_by_key(|(_, run)| variety(run)).map_or(0, |(first, _)| first)
}

/// Reads something from the `config` of a model that has been described, and is not yet edited.
pub(super) fn read_whole<T>(config: &Map<String, Value>, read: fn(&Config) -> Result<T>) -> T {
    let whole = config.clone().into();
    Config::new(&whole, "").and_then(|config| read(&config)).expect("it has been read before")
}
