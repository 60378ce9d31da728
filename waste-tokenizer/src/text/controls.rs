//! Control tokens, and finding their names in markup.

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};

/// The most bytes that the names of all added tokens may take together.
const MAX_NAME_BYTES: usize = 1 << 20;

/// Builds an automaton that finds the leftmost of `names`, and of those the longest.
pub(crate) fn name_finder<'a>(
    names: impl Iterator<Item = &'a str> + Clone,
) -> Result<AhoCorasick, String> {
    if names.clone().map(str::len).sum::<usize>() > MAX_NAME_BYTES {
        return Err(format!("the added tokens' names exceed {MAX_NAME_BYTES} bytes"));
    }
    AhoCorasick::builder()
        .match_kind(MatchKind::LeftmostLongest)
        .kind(Some(AhoCorasickKind::ContiguousNFA))
        .build(names)
        .map_err(|error| error.to_string())
}

/// The control tokens of a vocabulary.
pub(crate) struct Controls {
    /// The tokens' ids, which ascend and are in the order of the finder's patterns.
    ids: Vec<u32>,
    finder: AhoCorasick,
}

impl Controls {
    /// `tokens` are in ascending order of id.
    pub fn new(tokens: &[(u32, String)]) -> Result<Self, String> {
        if let Some(pair) = tokens.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            return Err(format!("id {} names two control tokens", pair[0].0));
        }
        if let Some((id, _)) = tokens.iter().find(|(_, name)| name.is_empty()) {
            return Err(format!("control token {id} has an empty name"));
        }
        let finder = name_finder(tokens.iter().map(|(_, name)| &**name))?;
        Ok(Self { ids: tokens.iter().map(|&(id, _)| id).collect(), finder })
    }

    pub fn contains(&self, id: u32) -> bool {
        self.ids.binary_search(&id).is_ok()
    }

    /// The control token with exactly this name.
    pub fn id(&self, name: &str) -> Option<u32> {
        let found = self.finder.find(name).filter(|found| found.len() == name.len())?;
        Some(self.ids[found.pattern()])
    }

    /// Yields each control token in `markup` with the text before it, and then the text that remains.
    pub fn split<'a>(&'a self, markup: &'a str) -> impl Iterator<Item = (&'a str, Option<u32>)> {
        let mut start = 0;
        self.finder.find_iter(markup).map(Some).chain([None]).map(move |found| match found {
            Some(found) => {
                let before = &markup[start..found.start()];
                start = found.end();
                (before, Some(self.ids[found.pattern()]))
            }
            None => (&markup[start..], None),
        })
    }
}
