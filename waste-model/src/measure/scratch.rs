//! A container of random weights, in a folder that lasts while it is measured.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use tempfile::TempDir;
use waste_format::{Container, Manifest, synth};

use crate::{Error, Observer, Progress, Result, Stage};

const PREFIX: &str = ".waste-measure-";
const RANDOM_CHARS: usize = 6;
/// A measurement takes minutes, so a folder that has not changed for a day is a killed one's.
const IDLE_LIMIT: Duration = Duration::from_secs(24 * 3600);

/// Writes a random container to a new folder in `dir`, as the first half of a measurement's progress.
pub(super) fn write(
    dir: &Path,
    manifest: Manifest,
    observer: &mut dyn Observer,
) -> Result<(TempDir, Container)> {
    let folder = create(dir).map_err(waste_format::Error::io(dir))?;
    let progress = |done, total| {
        observer.progress(Progress { stage: Stage::Measuring, done, total: 2 * total })
    };
    match synth::write_manifest(&folder, manifest, 1, progress) {
        Err(waste_format::Error::Cancelled) => Err(Error::Cancelled),
        other => Ok((folder, other?)),
    }
}

/// Makes a folder in `dir` that is deleted when dropped, and deletes those of killed measurements.
fn create(dir: &Path) -> io::Result<TempDir> {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten().filter(is_abandoned) {
        let _ = fs::remove_dir_all(entry.path());
    }
    tempfile::Builder::new().prefix(PREFIX).rand_bytes(RANDOM_CHARS).tempdir_in(dir)
}

fn is_abandoned(entry: &fs::DirEntry) -> bool {
    let name = entry.file_name();
    let random = name.to_str().and_then(|name| name.strip_prefix(PREFIX));
    let age =
        || entry.metadata().ok().filter(fs::Metadata::is_dir)?.modified().ok()?.elapsed().ok();
    random.is_some_and(|random| random.len() == RANDOM_CHARS) && age() > Some(IDLE_LIMIT)
}

// Only Unix can open a folder as a file, to set its time.
#[cfg(all(test, unix))]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::*;

    #[test]
    fn only_the_folder_of_a_killed_measurement_is_removed() {
        let dir = tempfile::tempdir().unwrap();
        let (live, killed) = (create(dir.path()).unwrap(), create(dir.path()).unwrap().keep());
        let users = dir.path().join("measurements");
        fs::create_dir(&users).unwrap();
        for old in [&killed, &users] {
            fs::write(old.join("trunk.bin"), "weights").unwrap();
            fs::File::open(old).unwrap().set_modified(UNIX_EPOCH).unwrap();
        }
        create(dir.path()).unwrap();
        assert!(live.path().exists() && users.exists() && !killed.exists());
    }
}
