//! The record of which hub model and commit some files come from.

use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};
use waste_format::{read_json, write_atomic};

use super::is_commit;
use crate::{Error, Result};

/// The file in which a download folder keeps its [`Origin`].
pub(crate) const ORIGIN_FILE: &str = ".download-source";

/// The model on the hub that some weights come from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Origin {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hub_id: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
}

impl Origin {
    /// What a download has recorded in `dir`; empty if nothing.
    pub fn of(dir: &Path) -> Result<Self> {
        let path = dir.join(ORIGIN_FILE);
        if fs::metadata(&path).is_err() {
            return Ok(Self::default());
        }
        let origin = serde_json::from_value::<Self>(read_json(&path)?).ok();
        let origin = origin.filter(|origin| origin.commit.as_deref().is_none_or(is_commit));
        origin.ok_or_else(|| Error::checkpoint(path.display(), "not a hub id and a commit"))
    }

    pub fn save(&self, dir: &Path) -> Result<()> {
        let text = serde_json::to_vec_pretty(self).expect("an origin is plain data");
        Ok(write_atomic(&dir.join(ORIGIN_FILE), &text)?)
    }
}
