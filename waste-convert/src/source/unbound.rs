//! The tensors of a checkpoint that the model does not call for.
//!
//! Leaving one out could silently change the model, so each is an error unless the family lists it
//! as ignorable or the user has allowed it.

use std::collections::{BTreeSet, HashMap, HashSet};

use waste_format::Model;
use wildmatch::WildMatch;

use super::Index;
use crate::{Error, Result};

/// The verdict on the tensors that nothing has bound.
pub(crate) struct UnboundTensors {
    location: String,
    ignored: Tally,
    unexpected: Tally,
}

/// A number of tensors, and the name that sorts first among them.
#[derive(Default)]
struct Tally {
    count: usize,
    first: Option<String>,
}

impl UnboundTensors {
    /// `patterns` are the user's, and `location` names the checkpoint in errors.
    pub(super) fn new<'a>(
        names: impl Iterator<Item = &'a str>,
        model: &Model,
        patterns: &[String],
        location: &str,
    ) -> Self {
        let patterns: Vec<_> = patterns.iter().map(|pattern| WildMatch::new(pattern)).collect();
        let tower = VisionTower::of(model);
        let (mut ignored, mut unexpected) = (Tally::default(), Tally::default());
        for name in names {
            let is_ignored = patterns.iter().any(|pattern| pattern.matches(name))
                || is_ignorable(model, &tower, name);
            if is_ignored { ignored.add(name) } else { unexpected.add(name) }
        }
        Self { location: location.to_owned(), ignored, unexpected }
    }

    /// Fails if any tensor is unexpected.
    pub fn check(&self) -> Result<()> {
        let Some(name) = &self.unexpected.first else { return Ok(()) };
        let (others, them) = match self.unexpected.count - 1 {
            0 => (String::new(), "it"),
            1 => (" and 1 more tensor".to_owned(), "them"),
            count => (format!(" and {count} more tensors"), "them"),
        };
        let reason = format!(
            "has {name}{others}, which the config does not call for; if the model is right without \
             {them}, convert with --ignore-tensors PATTERN, in which * stands for any text"
        );
        Err(Error::checkpoint(&self.location, reason))
    }

    /// Warns that the tensors are left out.
    pub fn warn(&self) {
        if let Some(name) = self.unexpected.first.as_ref().or(self.ignored.first.as_ref()) {
            let count = self.unexpected.count + self.ignored.count;
            tracing::warn!("leaving out {count} unused tensors, such as {name}");
        }
    }
}

/// The shards that hold nothing but tensors which the family leaves out, such as multi-token
/// prediction layers. They are neither read nor downloaded.
pub(crate) fn unused_shards<'a>(index: &'a Index, model: &Model) -> BTreeSet<&'a str> {
    let (mut unused, tower) = (index.shards(), VisionTower::of(model));
    for (name, shard) in index.entries() {
        if unused.contains(shard) && !is_ignorable(model, &tower, name) {
            unused.remove(shard);
        }
    }
    unused
}

fn is_ignorable(model: &Model, tower: &VisionTower, name: &str) -> bool {
    model.ignores_tensor(name) && !tower.is_changed_by(name)
}

impl Tally {
    fn add(&mut self, name: &str) {
        self.count += 1;
        if self.first.as_deref().is_none_or(|first| name < first) {
            self.first = Some(name.to_owned());
        }
    }
}

/// The names in the vision tower that is converted, if there is one. A family may list its whole
/// tower as ignorable, but that does not excuse a tensor which this tower would be wrong without.
struct VisionTower<'a> {
    /// The modules that have a `weight`.
    modules: HashSet<&'a str>,
    /// The highest number in each list of blocks, by the name of the list.
    last_blocks: HashMap<&'a str, u64>,
}

impl<'a> VisionTower<'a> {
    fn of(model: &'a Model) -> Self {
        let names = model.vision.iter().map(|tensor| tensor.name.as_str());
        let mut last_blocks = HashMap::new();
        for (list, number) in names.clone().filter_map(split_at_number) {
            let last = last_blocks.entry(list).or_insert(number);
            *last = number.max(*last);
        }
        Self {
            modules: names.filter_map(|name| name.strip_suffix(".weight")).collect(),
            last_blocks,
        }
    }

    /// Whether `name` belongs to a module that is used, as a bias does, or to a further block.
    fn is_changed_by(&self, name: &str) -> bool {
        let is_further =
            |(list, number)| self.last_blocks.get(list).is_some_and(|&last| number > last);
        name.rsplit_once('.').is_some_and(|(module, _)| self.modules.contains(module))
            || split_at_number(name).is_some_and(is_further)
    }
}

/// Splits a name such as `encoder.blocks.3.norm.weight` into `encoder.blocks` and 3.
fn split_at_number(name: &str) -> Option<(&str, u64)> {
    name.match_indices('.')
        .find_map(|(dot, _)| Some((&name[..dot], name[dot + 1..].split('.').next()?.parse().ok()?)))
}
