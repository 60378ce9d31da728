//! Saving to a session file without losing what another process has saved there.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use super::contents::{Turn, Work};
use super::layout::{DATA_START, ROOT_BYTES, ROOTS, starts_this_version};
use super::update::Target;

/// A session file that other processes may save to as well, for [`Conversation::save_shared`] and
/// [`Generator::resumable`].
///
/// It remembers what the file held when it was made, so make it before loading the file. If a save
/// finds anything else there, that is another's work and stays. This save and all later ones then
/// go to `FILE.PID`, or if that is taken to `FILE.PID-2` and so on.
///
/// [`Conversation::save_shared`]: crate::Conversation::save_shared
/// [`Generator::resumable`]: crate::Generator::resumable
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

    /// Calls `save` under the lock of a file that holds no other's work.
    fn save(
        &mut self,
        fingerprint: &[u8; 32],
        save: impl FnOnce(&Self, &Target) -> io::Result<()>,
    ) -> io::Result<()> {
        loop {
            // The first check passes over a file that is no session. The second, under the lock, decides.
            if self.is_ours()? {
                let target = Target::lock(&self.path, fingerprint)?;
                if self.is_ours()? {
                    let saved = save(self, &target);
                    // A save that fails may have come as far as a root.
                    self.known = Stamp::of(&self.path)?;
                    return saved;
                }
            }
            self.move_aside();
        }
    }

    /// Saves `work` beside the file's turn.
    ///
    /// A file that is new or of an earlier version has to be written first. That takes the `turn` from
    /// which the work goes on, and without one nothing is saved. `may_replace` says that this turn is
    /// the one that the file holds, or that it is wanted there.
    pub(super) fn save_work(
        &mut self,
        fingerprint: &[u8; 32],
        work: &Work,
        turn: Option<&Turn>,
        may_replace: bool,
    ) -> io::Result<()> {
        self.save(fingerprint, |file, target| {
            let mut old = target.stored();
            if let (None, Some(turn)) = (&old, turn) {
                if !may_replace && file.path.metadata().is_ok_and(|found| found.len() > 0) {
                    return Err(io::Error::other("it holds another sequence, in another format"));
                }
                target.save_turn(turn)?;
                old = target.stored();
            }
            old.map_or(Ok(()), |old| target.save_work(old, work))
        })
    }
}

/// The bytes of a file that change with every save: its roots, or else its length and its last bytes,
/// which hold a checksum. A modification time would not do: it may be coarse, and a network share may
/// change it after the file is closed.
#[derive(Debug, PartialEq, Eq)]
struct Stamp(Vec<u8>);

impl Stamp {
    const TAIL_BYTES: u64 = 64;

    /// `None` unless `path` is a regular file.
    fn of(path: &Path) -> io::Result<Option<Self>> {
        if !path.is_file() {
            return Ok(None);
        }
        let (mut file, mut start) = (File::open(path)?, Vec::new());
        (&file).take(DATA_START).read_to_end(&mut start)?;
        if starts_this_version(&start) && start.len() == DATA_START as usize {
            return Ok(Some(Self(ROOTS.map(|at| &start[at as usize..][..ROOT_BYTES]).concat())));
        }
        let length = file.metadata()?.len();
        let mut stamp = length.to_le_bytes().to_vec();
        file.seek(SeekFrom::Start(length.saturating_sub(Self::TAIL_BYTES)))?;
        file.take(Self::TAIL_BYTES).read_to_end(&mut stamp)?;
        Ok(Some(Self(stamp)))
    }
}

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

    pub(super) fn save(&mut self, fingerprint: &[u8; 32], turn: &Turn) -> io::Result<()> {
        match self {
            Self::Path(path) => Target::lock(path, fingerprint)?.save_turn(turn),
            Self::Shared(file) => file.save(fingerprint, |_, target| target.save_turn(turn)),
        }
    }
}
