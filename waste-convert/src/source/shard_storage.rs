//! Finding the file that holds a shard's bytes, and whether anything else uses it.
//!
//! In a Hugging Face cache, `MODEL/snapshots/COMMIT/SHARD` is a link to `MODEL/blobs/ETAG`. That is
//! either the file itself, or a second link into a store that all models of the cache share:
//! `blobs/XX/HASH`. Beside each file of the store, `HASH.refs` lists the links to it, and
//! `HASH.lock` is locked while one is added.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use crate::disk::{entry_names, remove_file};
use crate::{Error, Result};

/// The file that marks a shared store, and holds the version of its layout.
const STORE_MARKER: &str = ".huggingface-shared-blobs";
const STORE_VERSION: &str = "1";

/// The file behind a shard, which no other checkpoint uses and which can therefore be deleted.
pub(crate) struct ShardFile {
    shard: PathBuf,
    /// The file whose deletion frees the space.
    pub file: PathBuf,
    is_in_shared_store: bool,
}

impl ShardFile {
    /// Returns `None` if `shard` links to a file that something else uses, or may use.
    pub fn find(shard: &Path) -> Option<Self> {
        if !shard.is_symlink() {
            return Some(Self {
                shard: shard.into(),
                file: shard.into(),
                is_in_shared_store: false,
            });
        }
        let (file, model) = (shard.canonicalize().ok()?, model_folder(shard)?);
        let is_in_shared_store = file.parent()? != model.join("blobs").canonicalize().ok()?;
        if is_in_shared_store && !is_only_user(&model, &file)? {
            return None;
        }
        let is_only_link = count_links(&model.join("snapshots"), &file)? == 1;
        is_only_link.then(|| Self { shard: shard.into(), file, is_in_shared_store })
    }

    /// Like [`Self::find`], and Hugging Face's tools cannot link another model to the bytes until
    /// the returned lock is dropped.
    pub fn find_and_lock(shard: &Path) -> Result<Option<(Self, Option<File>)>> {
        let lock = match Self::find(shard) {
            Some(found) if found.is_in_shared_store => lock(&found.file)?,
            found => return Ok(found.map(|found| (found, None))),
        };
        // A link may have been added while this waited for the lock.
        Ok(Self::find(shard).map(|found| (found, Some(lock))))
    }

    /// Deletes the bytes first, so that an interruption leaves only links behind.
    pub fn delete(&self) -> Result<()> {
        remove_file(&self.file)?;
        if self.is_in_shared_store {
            remove_file(&self.file.with_added_extension("refs"))?;
        }
        remove_links(&self.shard)
    }
}

/// Removes the links that led from `shard` to a file which is gone.
pub(crate) fn remove_links(shard: &Path) -> Result<()> {
    let blob =
        || Some(model_folder(shard)?.join("blobs").join(shard.read_link().ok()?.file_name()?));
    if let Some(blob) = blob().filter(|blob| blob.is_symlink() && !blob.exists()) {
        remove_file(&blob)?;
    }
    remove_file(shard)
}

/// The model's folder in a Hugging Face cache, if `shard` is in one of its snapshots.
fn model_folder(shard: &Path) -> Option<PathBuf> {
    let snapshot = shard.parent()?.canonicalize().ok()?;
    let snapshots = snapshot.parent().filter(|dir| dir.ends_with("snapshots"))?;
    Some(snapshots.parent()?.to_owned())
}

/// Whether `model` is the only one that links to `file` of the shared store. Returns `None` if the
/// file is not in a store of the known layout, or if its list of links cannot be checked.
fn is_only_user(model: &Path, file: &Path) -> Option<bool> {
    let cache = model.parent()?;
    let store = cache.join("blobs").canonicalize().ok()?;
    let version = fs::read_to_string(store.join(STORE_MARKER)).ok()?;
    if file.parent()?.parent()? != store || version.trim_end() != STORE_VERSION {
        return None;
    }
    let references = fs::read_to_string(file.with_added_extension("refs")).ok()?;
    let mut is_listed = false;
    for link in references.lines().map(|line| cache.join(line)) {
        match link.canonicalize() {
            Ok(target) if target != file => {}
            Ok(_) if link.starts_with(model) => is_listed = true,
            Ok(_) => return Some(false),
            // The list keeps the names of links that have been deleted.
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
            Err(_) => return None,
        }
    }
    // A list that lacks this model's link may lack others too.
    Some(is_listed)
}

/// How many links under `dir` lead to `file`.
fn count_links(dir: &Path, file: &Path) -> Option<usize> {
    let count = |path: PathBuf| match path.is_symlink() {
        true => Some(path.canonicalize().is_ok_and(|target| target == file).into()),
        false if path.is_dir() => count_links(&path, file),
        false => Some(0),
    };
    entry_names(dir).ok()?.into_iter().map(|name| count(dir.join(name))).sum()
}

/// Takes the lock of a file in the shared store, where the file system has locks.
fn lock(file: &Path) -> Result<File> {
    let path = file.with_added_extension("lock");
    let lock = File::options().write(true).create(true).truncate(false).open(&path);
    let lock = lock.map_err(Error::io(&path))?;
    match lock.lock() {
        Err(cause) if cause.kind() != io::ErrorKind::Unsupported => Err(Error::io(&path)(cause)),
        _ => Ok(lock),
    }
}
