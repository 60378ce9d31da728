//! The cache that Hugging Face's own tools fill.

use std::path::{Path, PathBuf};

use waste_format::decode_text;

use super::{HubId, is_commit};
use crate::disk::{entry_names, read_file};

/// One model's folder in the cache, which has `refs/REVISION` and `snapshots/COMMIT/FILE`. It is
/// never written to. If anything in it is unreadable, that file is downloaded instead.
pub(super) struct Cache(PathBuf);

impl Cache {
    pub fn find(root: &Path, id: &HubId) -> Option<Self> {
        let wanted = format!("models--{}--{}", id.owner(), id.name());
        let names = entry_names(root).ok()?;
        let exact = names.iter().find(|name| **name == wanted);
        let name = exact.or_else(|| names.iter().find(|name| name.eq_ignore_ascii_case(&wanted)));
        Some(Self(root.join(name?)))
    }

    /// The commit that `revision` stood for when it was cached.
    pub fn commit(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.to_owned());
        }
        let path = self.0.join("refs").join(revision);
        let text = decode_text(&read_file(&path).ok()??, &path).ok()?.into_owned();
        Some(String::from_utf8(text).ok()?.trim().to_owned()).filter(|text| is_commit(text))
    }

    /// The path of a cached file. Hugging Face puts a file in a snapshot only once it is complete.
    pub fn file(&self, commit: &str, name: &str) -> Option<PathBuf> {
        Some(self.0.join("snapshots").join(commit).join(name)).filter(|path| path.is_file())
    }

    /// The total size of the shards that are cached for `commit`.
    pub fn shard_bytes(&self, commit: &str) -> u64 {
        let names = entry_names(&self.0.join("snapshots").join(commit)).unwrap_or_default();
        let shards = names.iter().filter(|name| name.ends_with(".safetensors"));
        shards.filter_map(|name| Some(self.file(commit, name)?.metadata().ok()?.len())).sum()
    }
}
