//! The file that says which shard holds each tensor.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};

use serde::Deserialize;

use crate::disk::is_bare_name;
use crate::{Error, Result};

pub(crate) const INDEX_FILE: &str = "model.safetensors.index.json";
/// The only shard of a checkpoint without an index.
pub(crate) const SINGLE_FILE: &str = "model.safetensors";

/// The content of `model.safetensors.index.json`.
#[derive(Deserialize)]
pub(crate) struct Index<'a> {
    #[serde(borrow)]
    weight_map: HashMap<Name<'a>, Name<'a>>,
}

/// A name that borrows from the index's text, because Kimi K3's index has half a million of them.
#[derive(Deserialize, PartialEq, Eq, Hash)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> Index<'a> {
    /// `text` is UTF-8, and `location` names it in errors.
    pub fn parse(text: &'a [u8], location: &str) -> Result<Self> {
        let index: Self = serde_json::from_slice(text)
            .map_err(|cause| Error::checkpoint(location, format!("not a valid index: {cause}")))?;
        if let Some(shard) = index.shards().into_iter().find(|shard| !is_bare_name(shard)) {
            return Err(Error::checkpoint(location, format!("{shard:?} is not a bare file name")));
        }
        Ok(index)
    }

    pub fn shards(&self) -> BTreeSet<&str> {
        let mut shards = BTreeSet::new();
        shards.extend(self.entries().map(|(_, shard)| shard));
        shards
    }

    /// Each tensor, with its shard.
    pub(super) fn entries(&self) -> impl ExactSizeIterator<Item = (&str, &str)> {
        self.weight_map.iter().map(|(tensor, shard)| (&*tensor.0, &*shard.0))
    }

    /// Whether `tensor` is listed in a shard other than `shard`.
    pub(super) fn has_elsewhere(&self, tensor: &str, shard: &str) -> bool {
        self.weight_map.get(&Name(tensor.to_owned().into())).is_some_and(|home| home.0 != shard)
    }
}
