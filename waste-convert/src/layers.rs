//! Lists of layers.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use crate::Error;

/// Layer numbers, from 0, written as in `1,4,7-10`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layers(BTreeSet<usize>);

impl Layers {
    /// The numbers, rising.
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

impl FromStr for Layers {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let number = |text: &str| text.trim().parse::<u16>().ok().map(usize::from);
        let range = |item: &str| {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            Some(number(first)?..=number(last)?).filter(|range| !range.is_empty())
        };
        // A loop in a script leaves a comma at the end.
        let items = text.trim().trim_end_matches(',').split(',');
        match items.map(range).collect::<Option<Vec<_>>>() {
            Some(ranges) => Ok(ranges.into_iter().flatten().collect()),
            None => Err(Error::Usage(format!("{text:?} is not a list of layers such as 1,4,7-10"))),
        }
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
