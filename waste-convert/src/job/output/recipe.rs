//! What identifies a conversion, so that only its own work is ever resumed or joined.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::hex::{hex, is_hex};
use crate::hub::Origin;

/// What a conversion makes, as its manifest records it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Recipe {
    /// A hash of the source's headers, samples of its weights, the layout and the encoder.
    pub fingerprint: String,
    /// The settings, for people.
    pub settings: String,
    #[serde(flatten)]
    pub origin: Origin,
}

/// What one run knew of its recipe, which is less than all if it lacked some shards.
///
/// Each has a file named after its content, so all of them survive when folders are copied
/// together. The run that finishes sees every shard, and so checks every share in full.
#[derive(Serialize, Deserialize)]
pub(crate) struct RunRecord {
    /// The settings, for people.
    pub settings: String,
    /// A hash of the layout and the encoder.
    pub layout: String,
    /// The digest of each shard.
    pub shards: BTreeMap<String, String>,
}

impl RunRecord {
    pub fn agrees_with(&self, other: &Self) -> bool {
        let same = |(name, digest)| other.shards.get(name).is_none_or(|other| other == digest);
        self.layout == other.layout && self.shards.iter().all(same)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec_pretty(self).expect("a share is plain data")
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
pub(crate) struct Identity {
    pub recipe: Recipe,
    pub run: RunRecord,
}
