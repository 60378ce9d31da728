//! Saving the hotlist, which several engines that share a container may do at once.

use std::path::Path;

use waste_cache::{Hotlist, HotlistError};
use waste_format::{AtomicFile, remove_abandoned};

use crate::error::io_cause;

pub(crate) fn save(hotlist: &Hotlist, path: &Path) -> Result<(), HotlistError> {
    remove_abandoned(path, |stem| is_old_leftover(stem, path));
    let write = || {
        let mut file = AtomicFile::create_unique(path)?;
        file.append(&hotlist.to_bytes())?;
        file.commit_without_folder_sync()
    };
    write().map_err(|error| HotlistError::new(path, io_cause(error)))
}

/// Earlier releases wrote `NAME.HEX.tmp`, with a random 64-bit number and no leading zeros. A much
/// shorter number is more likely to be the user's.
fn is_old_leftover(stem: &str, path: &Path) -> bool {
    stem.rsplit_once('.').is_some_and(|(name, number)| {
        path.file_name() == Some(name.as_ref())
            && (12..=16).contains(&number.len())
            && number.bytes().all(|byte| byte.is_ascii_hexdigit())
    })
}
