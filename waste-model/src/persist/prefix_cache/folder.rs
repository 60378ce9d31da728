//! The files of checkpoints. `docs/format.md` gives their layout.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use waste_format::{AtomicFile, remove_abandoned};

use super::entry::{Entry, FileState, Kind, Label};
use super::{MAX_ROWS, key};
use crate::error::io_cause;
use crate::persist::{Checked, invalid, old_temporary_target};
use crate::{Error, Result};

const MAGIC: [u8; 8] = *b"WASTEPFX";
const VERSION: u32 = 1;
const EXTENSION: &str = "prefix";
const LOCK_FILE: &str = "prefixes.lock";
const HEADER_BYTES: usize = 24;

/// A folder that no other process is using.
pub(super) struct Folder {
    dir: PathBuf,
    _lock: File,
}

/// A file in it.
#[derive(Clone)]
pub(super) struct Stored {
    pub path: PathBuf,
    pub bytes: u64,
}

impl Folder {
    /// Creates the folder if need be, and lists its checkpoints.
    pub fn open(dir: &Path) -> Result<(Self, Vec<Entry>)> {
        let fail = |cause: io::Error| Error::State { path: dir.into(), reason: cause.to_string() };
        let mut builder = fs::DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(dir).map_err(fail)?;
        let lock = File::options().append(true).create(true).open(dir.join(LOCK_FILE));
        let lock = lock.map_err(fail)?;
        // A file system that has no locks is used without one.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return Err(fail(io::Error::other("another process keeps its checkpoints here")));
        }

        remove_abandoned(&dir.join(LOCK_FILE), |_| false);

        let mut entries = Vec::new();
        for item in fs::read_dir(dir).map_err(fail)? {
            let path = item.map_err(fail)?.path();
            let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
            let Some((stem, ending)) = name.split_once('.') else { continue };
            if stem.len() != 32 || !stem.bytes().all(|byte| byte.is_ascii_hexdigit()) {
                continue;
            }
            let old_target = name.strip_suffix(".tmp").and_then(old_temporary_target);
            if ending == EXTENSION {
                entries.extend(list(path));
            } else if old_target == Some(&format!("{stem}.{EXTENSION}")) {
                // Earlier releases lock the folder too, so the writer of this file is dead.
                let _ = fs::remove_file(&path);
            }
        }
        Ok((Self { dir: dir.into(), _lock: lock }, entries))
    }

    pub fn path(&self, label: &Label) -> PathBuf {
        let name = u128::from_be_bytes(key::mark(&[&head(label)]));
        self.dir.join(format!("{name:032x}.{EXTENSION}"))
    }
}

/// A file that is damaged or of a later version matches nothing, and counts towards the limit.
fn list(path: PathBuf) -> Option<Entry> {
    let metadata = fs::metadata(&path).ok().filter(fs::Metadata::is_file)?;
    let label = File::open(&path).and_then(|file| read_head(&mut BufReader::new(file)));
    let used = metadata.modified().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    Some(Entry {
        label: label.unwrap_or(Label { kind: Kind::State, start: 0, marks: Vec::new() }),
        memory: None,
        file: Some(Stored { path, bytes: metadata.len() }),
        file_state: FileState::Current,
        used: used.map_or(0, |time| time.as_nanos() as u64),
    })
}

fn head(Label { kind, start, marks }: &Label) -> Vec<u8> {
    let numbers = [VERSION, *kind as u32, *start as u32, marks.len() as u32].map(u32::to_le_bytes);
    [&MAGIC, numbers.as_flattened(), marks.as_flattened()].concat()
}

fn read_head(source: &mut dyn Read) -> io::Result<Label> {
    let (mut magic, mut numbers) = ([0; 8], [[0; 4]; 4]);
    source.read_exact(&mut magic)?;
    source.read_exact(numbers.as_flattened_mut())?;
    let [version, kind, start, count] = numbers.map(u32::from_le_bytes);
    let kind = Kind::ALL.into_iter().find(|known| *known as u32 == kind);
    let most = if kind == Some(Kind::Rows) { MAX_ROWS } else { 1 };
    let (Some(kind), MAGIC, VERSION, true) = (kind, magic, version, count as usize <= most) else {
        return Err(invalid("not a checkpoint of this version"));
    };
    let mut marks = vec![[0; 16]; count as usize];
    source.read_exact(marks.as_flattened_mut())?;
    Ok(Label { kind, start: start as usize, marks })
}

impl Stored {
    pub fn size(label: &Label, content: usize) -> u64 {
        (HEADER_BYTES + size_of_val(&label.marks[..]) + content + 4) as u64
    }

    pub fn write(
        &self,
        label: &Label,
        content: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut file = AtomicFile::create_private(&self.path).map_err(io_cause)?;
        let mut out = Checked::new(&mut file);
        out.write_all(&head(label))?;
        content(&mut out)?;
        out.seal()?;
        file.commit_without_folder_sync().map_err(io_cause)
    }

    /// What `content` has read is to be trusted only if this succeeds.
    pub fn read(
        &self,
        label: &Label,
        content: impl FnOnce(&mut dyn Read) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut source = Checked::new(BufReader::new(File::open(&self.path)?));
        if read_head(&mut source)? != *label {
            return Err(invalid("it has been replaced"));
        }
        content(&mut source)?;
        source.verify()
    }

    /// Records the order of use for the next start. A failure only changes what is evicted first.
    pub fn touch(&self, used: u64) {
        let file = File::options().write(true).open(&self.path);
        let _ = file.and_then(|file| file.set_modified(UNIX_EPOCH + Duration::from_nanos(used)));
    }

    pub fn remove(self) {
        match fs::remove_file(&self.path) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                tracing::warn!("{}: {cause}", self.path.display());
            }
            _ => {}
        }
    }
}
