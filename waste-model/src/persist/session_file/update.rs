//! Writing a session file so that a crash at any byte leaves its last whole save.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};

use waste_format::{AtomicFile, remove_abandoned, sync_file};

use super::blobs::BlobWriter;
use super::contents::{Turn, Work};
use super::layout::{Index, ROOTS, Root, Stored, blank_start};
use super::lock::SaveLock;
use super::{MAGIC, require_replaceable, resolve};
use crate::error::io_cause;
use crate::persist::old_temporary_target;
use crate::state::Session;

trait Output: Write + Seek {}

impl<T: Write + Seek> Output for T {}

/// Writes the blobs of a save, and returns its index.
trait Content: FnOnce(&mut BlobWriter<&mut dyn Output>) -> io::Result<Index> {}

impl<T: FnOnce(&mut BlobWriter<&mut dyn Output>) -> io::Result<Index>> Content for T {}

/// The place of a session file, which no other process saves to or loads while this lives.
pub(super) struct Target<'a> {
    /// It has no symbolic link, so that a link stays a link to a new file.
    path: PathBuf,
    fingerprint: &'a [u8; 32],
    lock: SaveLock,
}

impl<'a> Target<'a> {
    /// Waits for the lock. It refuses a file that is not to be replaced.
    pub fn lock(path: &Path, fingerprint: &'a [u8; 32]) -> io::Result<Self> {
        require_replaceable(path)?;
        let path = resolve(path);
        // This comes first, since the leftovers may be what fills the disk.
        remove_abandoned(&path, |stem| is_old_leftover(stem, &path));
        Ok(Self { lock: SaveLock::take(&path)?, path, fingerprint })
    }

    /// What the file holds, if a save can add to it.
    pub fn stored(&self) -> Option<Stored> {
        File::open(&self.path).and_then(|file| Stored::read(file, self.fingerprint)).ok()
    }

    pub fn save_turn(&self, turn: &Turn) -> io::Result<()> {
        let old = self.stored().map(Stored::without_damaged_work);
        match old.filter(|old| turn.continues(&old.index) && old.has_sound_turn(turn.session)) {
            Some(old) => {
                self.update(&old, |out| turn.write(Some(&old.index), out))?;
                drop(old);
                self.compact(turn);
            }
            None => self.replace(None, |out| turn.write(None, out))?,
        }
        self.mark_as_known(turn.session);
        Ok(())
    }

    pub fn save_work(&self, old: Stored, work: &Work) -> io::Result<()> {
        let was_known = old.is_known_to(work.session);
        let old = if work.is_first { old.without_damaged_work() } else { old };
        self.update(&old, |out| work.write(&old.index, out))?;
        if was_known {
            self.mark_as_known(work.session);
        }
        Ok(())
    }

    /// Gives back the space of abandoned work, once the `turn` that has just been saved is the lesser
    /// part of the file. That save counts already, so a failure here costs nothing.
    fn compact(&self, turn: &Turn) {
        if self.stored().is_some_and(|now| now.index.unfinished.is_none() && now.is_mostly_gaps()) {
            let _ = self.replace(None, |out| turn.write(None, out));
        }
    }

    /// It opens the file anew, since Windows may set its time only once the writer has closed it.
    fn mark_as_known(&self, session: &Session) {
        if let Some(stored) = self.stored() {
            stored.mark_as_known(session);
        }
    }

    /// Writes a new file or a changed copy of the `old` one under a temporary name, and renames it.
    fn replace(&self, old: Option<&Stored>, content: impl Content) -> io::Result<()> {
        let mut file = AtomicFile::create_private(&self.path).map_err(io_cause)?;
        match old.map(|old| &old.file) {
            Some(mut old) => old.rewind().and_then(|()| io::copy(&mut old, &mut file)).map(drop)?,
            None => file.write_all(&blank_start(self.fingerprint))?,
        }
        let (root, _) = write_data(&mut file, old, content)?;
        (0..ROOTS.len()).try_for_each(|copy| root.write(copy, &mut file))?;
        file.commit().map_err(io_cause)
    }

    /// Adds to the file in place, unless that would change more than this user's file of this name.
    /// Without locks, only a rename keeps other processes from seeing half a save.
    fn update(&self, old: &Stored, content: impl Content) -> io::Result<()> {
        let opened =
            File::options().write(true).open(&self.path).ok().filter(|_| self.lock.is_held);
        let Some(mut file) = opened.filter(|file| claim(file, &self.lock).unwrap_or(false)) else {
            return self.replace(Some(old), content);
        };
        let len = file.metadata()?.len();
        let written = write_data(&mut file, Some(old), content);
        let (root, end) =
            written.and_then(|data| sync_file(&file).map(|()| data)).inspect_err(|_| {
                // A disk that is full gets its space back.
                let _ = file.set_len(len);
            })?;
        // The copy that leads to the last save is overwritten only once the other leads to this one.
        root.write(1 - old.copy, &mut file)?;
        sync_file(&file)?;
        // The save counts now. The rest only guards against damage and gives space back.
        let _ = root.write(old.copy, &mut file).and_then(|()| file.set_len(end));
        Ok(())
    }
}

/// Writes all of a save but its root. It returns that, and where the last of its bytes ends.
fn write_data(
    file: &mut dyn Output,
    old: Option<&Stored>,
    content: impl Content,
) -> io::Result<(Root, u64)> {
    let generation = old.map_or(Some(0), |old| old.root.generation.checked_add(1));
    let generation = generation.ok_or_else(|| io::Error::other("its count of saves is damaged"))?;
    let mut out = BlobWriter::new(file, old);
    let index = content(&mut out)?;
    let mut root = out.finish(&index, generation)?;
    if let Some(old) = old.filter(|old| index.unfinished.is_some() && old.index.turn == index.turn)
    {
        let own = (old.root.index.clone(), old.root.index_crc);
        root.turn_index = old.root.turn_index.clone().or(Some(own));
    }
    let spans = index.blobs().flat_map(|blob| &blob.spans).chain(root.spans());
    let end = spans.map(|span| span.end).fold(0, u64::max);
    Ok((root, end))
}

/// Whether `file` has one name and the owner that a new file would have. It is then made private.
#[cfg(unix)]
fn claim(file: &File, lock: &SaveLock) -> io::Result<bool> {
    use std::os::unix::fs::{MetadataExt, PermissionsExt};

    let found = file.metadata()?;
    let is_own = found.nlink() == 1 && Some(found.uid()) == lock.owner();
    if is_own && found.mode() & 0o077 != 0 {
        // Some file systems keep no permissions, and refuse.
        let _ = file.set_permissions(std::fs::Permissions::from_mode(0o600));
    }
    Ok(is_own)
}

/// Whether `file` has one name. On Windows its folder decides who may read it.
#[cfg(windows)]
fn claim(file: &File, _lock: &SaveLock) -> io::Result<bool> {
    Ok(winapi_util::file::information(file)?.number_of_links() == 1)
}

/// Whether `STEM.tmp`, in the folder of `path`, is an earlier release's unfinished session. A name
/// such as `report.2024-11.tmp` may be the user's, so for other sessions the content must agree.
fn is_old_leftover(stem: &str, path: &Path) -> bool {
    let starts_as_session = || {
        let (file, mut start) = (File::open(path.with_file_name(format!("{stem}.tmp"))), [0; 8]);
        file.and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == MAGIC
    };
    old_temporary_target(stem)
        .is_some_and(|target| path.file_name() == Some(target.as_ref()) || starts_as_session())
}
