//! Putting a session file in place without losing what another process has saved there.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use waste_format::{AtomicFile, remove_abandoned};

use super::lock::SaveLock;
use super::{MAGIC, require_replaceable};
use crate::error::io_cause;
use crate::persist::old_temporary_target;

/// A session file that other processes may save to as well, for [`Conversation::save_shared`].
///
/// It remembers what the file held when it was made, so make it before loading the file. If a save
/// finds anything else there, that is another's work and stays. This save and all later ones then
/// go to `FILE.PID`, or if that is taken to `FILE.PID-2` and so on.
///
/// [`Conversation::save_shared`]: crate::Conversation::save_shared
#[derive(Debug)]
pub struct SessionFile {
    original: PathBuf,
    path: PathBuf,
    /// What `path` held at the start, or after the last save.
    known: Option<Stamp>,
    /// How many names have been given up to other writers.
    moves: usize,
}

impl SessionFile {
    /// Notes what `path` holds now. It need not exist.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        Self { known: Stamp::of(&path).ok().flatten(), original: path.clone(), path, moves: 0 }
    }

    /// Where saves go.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether `path` is gone, or holds what it held before.
    fn is_ours(&self) -> io::Result<bool> {
        Ok(Stamp::of(&self.path)?.is_none_or(|now| Some(now) == self.known))
    }

    fn move_aside(&mut self) {
        self.moves += 1;
        let mut name = self.original.clone().into_os_string();
        name.push(format!(".{}", std::process::id()));
        if self.moves > 1 {
            name.push(format!("-{}", self.moves));
        }
        (self.path, self.known) = (name.into(), None);
    }

    fn save(&mut self, content: &Content) -> io::Result<()> {
        loop {
            // The first check only spares a write. The second, under the lock, decides.
            if self.is_ours()? {
                let (file, _lock) = prepare(&self.path, content)?;
                if self.is_ours()? {
                    file.commit().map_err(io_cause)?;
                    self.known = Stamp::of(&self.path)?;
                    return Ok(());
                }
            }
            self.move_aside();
        }
    }
}

/// The length and the last bytes of a file, which hold a session's checksum. A modification time
/// would not do: it may be coarse, and a network share may change it after the file is closed.
#[derive(Debug, PartialEq, Eq)]
struct Stamp {
    length: u64,
    tail: Vec<u8>,
}

impl Stamp {
    const TAIL_BYTES: u64 = 64;

    /// `None` unless `path` is a regular file.
    fn of(path: &Path) -> io::Result<Option<Self>> {
        if !path.is_file() {
            return Ok(None);
        }
        let mut file = File::open(path)?;
        let (length, mut tail) = (file.metadata()?.len(), Vec::new());
        file.seek(SeekFrom::Start(length.saturating_sub(Self::TAIL_BYTES)))?;
        file.take(Self::TAIL_BYTES).read_to_end(&mut tail)?;
        Ok(Some(Self { length, tail }))
    }
}

/// Writes all the bytes of a session file. It may be called more than once.
type Content<'a> = dyn Fn(&mut dyn Write) -> io::Result<()> + 'a;

/// Where a session is saved.
pub(crate) enum Destination<'a> {
    /// Whatever session is at this path is replaced.
    Path(&'a Path),
    Shared(&'a mut SessionFile),
}

impl Destination<'_> {
    pub fn path(&self) -> &Path {
        match self {
            Self::Path(path) => path,
            Self::Shared(file) => file.path(),
        }
    }

    pub fn save(&mut self, content: &Content) -> io::Result<()> {
        match self {
            Self::Path(path) => {
                let (file, _lock) = prepare(path, content)?;
                file.commit().map_err(io_cause)
            }
            Self::Shared(file) => file.save(content),
        }
    }
}

/// Writes and syncs the file that is to replace `path`, and then takes the lock for the rename.
fn prepare(path: &Path, content: &Content) -> io::Result<(AtomicFile, SaveLock)> {
    require_replaceable(path)?;
    // A link stays a link to the new file.
    let path = fs::canonicalize(path).unwrap_or(path.into());
    // This comes first, since the leftovers may be what fills the disk.
    remove_abandoned(&path, |stem| is_old_leftover(stem, &path));
    let mut file = AtomicFile::create_private(&path).map_err(io_cause)?;
    content(&mut file)?;
    file.sync().map_err(io_cause)?;
    Ok((file, SaveLock::take(&path)?))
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
