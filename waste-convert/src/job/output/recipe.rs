//! What identifies a conversion, so that only its own work is ever resumed or joined.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::hex::{hex, is_hex};
use crate::hub::Origin;

/// The source and settings of a whole conversion, as its manifest records them.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Recipe {
    /// A hash of the source's headers, samples of its weights, the layout and the encoder.
    pub fingerprint: String,
    /// A description of the settings, for messages.
    pub settings: String,
    #[serde(flatten)]
    pub origin: Origin,
}

/// What one run knew of the [`Recipe`]. It covers only the shards that were present.
///
/// Each record is in a file `share-HASH.json` that is named after its content, so all of them
/// survive when folders are copied together. The run that finishes sees every shard, so it can
/// check every record in full.
#[derive(Serialize, Deserialize)]
pub(crate) struct RunRecord {
    /// A description of the settings, for messages.
    pub settings: String,
    /// A hash of the layout and the encoder.
    pub layout: String,
    /// The digest of each shard.
    pub shards: BTreeMap<String, String>,
}

impl RunRecord {
    /// Whether the layouts are the same, and so is every shard that both runs have seen.
    pub fn agrees_with(&self, other: &Self) -> bool {
        let same = |(name, digest)| other.shards.get(name).is_none_or(|other| other == digest);
        self.layout == other.layout && self.shards.iter().all(same)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec_pretty(self).expect("a run record is plain data")
    }

    pub fn file_name(&self) -> String {
        format!("share-{}.json", hex(&Sha256::digest(self.to_bytes())[..8]))
    }

    pub fn is_file_name(name: &str) -> bool {
        let hash = name.strip_prefix("share-").and_then(|rest| rest.strip_suffix(".json"));
        hash.is_some_and(|hash| is_hex(hash, 16))
    }
}

/// The two records of what a run makes.
pub(crate) struct OutputRecords {
    pub recipe: Recipe,
    pub run: RunRecord,
}
