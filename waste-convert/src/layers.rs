//! Lists of layers.

use std::collections::BTreeSet;
use std::fmt;

/// Layer numbers, from 0, written as in `1,4,7-10`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layers(BTreeSet<usize>);

impl Layers {
    /// The numbers in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = usize> {
        self.0.iter().copied()
    }

    pub(crate) fn contains(&self, layer: usize) -> bool {
        self.0.contains(&layer)
    }
}

impl FromIterator<usize> for Layers {
    fn from_iter<I: IntoIterator<Item = usize>>(layers: I) -> Self {
        Self(layers.into_iter().collect())
    }
}

impl fmt::Display for Layers {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let layers: Vec<_> = self.iter().collect();
        let runs = layers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        f.write_str(&runs.collect::<Vec<_>>().join(","))
    }
}
