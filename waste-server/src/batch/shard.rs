//! Dividing the lines of an input among several runs.

use std::fmt;

/// One of several equal shares of an input's lines. The default is the whole input.
///
/// Lines are dealt out by their numbers alone, so mending one or adding more moves no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    number: u32,
    count: u32,
}

impl Shard {
    /// The shard with this `number`, counted from 1, of so many. It is `None` if there is no such shard.
    pub fn new(number: u32, count: u32) -> Option<Self> {
        (1..=count).contains(&number).then_some(Self { number, count })
    }

    /// Whether it has the line with this number, counted from 1.
    pub(super) fn has(self, line: u64) -> bool {
        let (index, count) = (line - 1, u64::from(self.count));
        // Each round starts one shard later. Otherwise a file with a blank line after each request
        // would leave half of the shards idle.
        (index + index / count) % count + 1 == u64::from(self.number)
    }
}

impl Default for Shard {
    fn default() -> Self {
        Self { number: 1, count: 1 }
    }
}

/// Writes it as `2/8`.
impl fmt::Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.number, self.count)
    }
}
