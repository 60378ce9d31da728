//! The files of checkpoints. `docs/format.md` gives their layout.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use waste_format::{AtomicFile, remove_abandoned};

use super::entry::{Entry, EntryHeader, EntryKind, FileState, Prefill};
use super::{MAX_ROWS, key};
use crate::error::io_cause;
use crate::persist::{Checked, invalid, old_temporary_target};
use crate::{Error, KvBits, Result};

const MAGIC: [u8; 8] = *b"WASTEPFX";
const VERSION: usize = 2;
/// The kinds in the order of their stored numbers, from 1.
const KINDS: [EntryKind; 5] = [
    EntryKind::State,
    EntryKind::StateAndLogits,
    EntryKind::Rows,
    EntryKind::Interim,
    EntryKind::Pause,
];
const EXTENSION: &str = "prefix";
const LOCK_FILE: &str = "prefixes.lock";

/// A folder that no other process is using.
pub(super) struct Folder {
    dir: PathBuf,
    _lock: File,
}

/// The file of one entry.
#[derive(Clone)]
pub(super) struct EntryFile {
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

    pub fn path(&self, header: &EntryHeader) -> PathBuf {
        let name = u128::from_be_bytes(key::hash(&[&encode_header(header)]));
        self.dir.join(format!("{name:032x}.{EXTENSION}"))
    }
}

/// The entry for a file. One that is damaged or of a later version matches no prefix, but still
/// counts towards the limit.
fn list(path: PathBuf) -> Option<Entry> {
    let metadata = fs::metadata(&path).ok().filter(fs::Metadata::is_file)?;
    let header = File::open(&path).and_then(|file| read_header(&mut BufReader::new(file)));
    let used = metadata.modified().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    Some(Entry {
        header: header.unwrap_or(EntryHeader {
            kind: EntryKind::State,
            bits: KvBits::F32,
            start: 0,
            hashes: Vec::new(),
            prefill: None,
        }),
        memory: None,
        file: Some(EntryFile { path, bytes: metadata.len() }),
        file_state: FileState::Current,
        used: used.map_or(0, |time| time.as_nanos() as u64),
    })
}

/// Whatever version 1 can express is written as version 1, which earlier releases read.
fn encode_header(EntryHeader { kind, bits, start, hashes, prefill }: &EntryHeader) -> Vec<u8> {
    let is_first_version = *bits == KvBits::F32 && !kind.is_progress();
    let version = if is_first_version { 1 } else { VERSION };
    let kind = 1 + KINDS.iter().position(|known| known == kind).expect("every kind is listed");
    let mut numbers = vec![version, kind, *start, hashes.len()];
    numbers.extend((!is_first_version).then_some(bits.bits() as usize));
    numbers.extend(prefill.iter().flat_map(|p| [p.len, p.paused_tokens, p.paused_layers]));
    let numbers = numbers.into_iter().flat_map(|number| (number as u32).to_le_bytes());
    let hashes = prefill.iter().map(|prefill| &prefill.hash).chain(hashes).flatten();
    MAGIC.into_iter().chain(numbers).chain(hashes.copied()).collect()
}

fn read_array<const N: usize>(source: &mut dyn Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    source.read_exact(&mut bytes).map(|()| bytes)
}

fn read_number(source: &mut dyn Read) -> io::Result<usize> {
    read_array(source).map(|bytes| u32::from_le_bytes(bytes) as usize)
}

fn read_header(source: &mut dyn Read) -> io::Result<EntryHeader> {
    let unknown = || invalid("not a checkpoint of a known version");
    let (MAGIC, version @ 1..=VERSION) = (read_array(source)?, read_number(source)?) else {
        return Err(unknown());
    };
    let kind = *KINDS.get(read_number(source)?.wrapping_sub(1)).ok_or_else(unknown)?;
    let (start, count) = (read_number(source)?, read_number(source)?);
    let bits = match version {
        1 => (!kind.is_progress()).then_some(KvBits::F32),
        _ => KvBits::from_bits(read_number(source)? as u32),
    };
    let most = if kind == EntryKind::Rows { MAX_ROWS } else { 1 };
    let bits = bits.filter(|_| count <= most).ok_or_else(unknown)?;
    let mut read_prefill = || {
        let len = read_number(source)?;
        let (paused_tokens, paused_layers) = (read_number(source)?, read_number(source)?);
        let prefill = Prefill { len, paused_tokens, paused_layers, hash: read_array(source)? };
        (paused_tokens <= start + count).then(|| prefill.into()).ok_or_else(unknown)
    };
    let prefill = kind.is_progress().then(&mut read_prefill).transpose()?;
    let mut hashes = vec![[0; 16]; count];
    source.read_exact(hashes.as_flattened_mut())?;
    Ok(EntryHeader { kind, bits, start, hashes, prefill })
}

impl EntryFile {
    pub fn size(header: &EntryHeader, content: usize) -> u64 {
        (encode_header(header).len() + content + 4) as u64
    }

    pub fn write(
        &self,
        header: &EntryHeader,
        content: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut file = AtomicFile::create_private(&self.path).map_err(io_cause)?;
        let mut out = Checked::new(&mut file);
        out.write_all(&encode_header(header))?;
        content(&mut out)?;
        out.seal()?;
        file.commit_without_folder_sync().map_err(io_cause)
    }

    /// Has `content` read the file. What it has read can be trusted only if this succeeds, since the
    /// checksum comes last.
    pub fn read(
        &self,
        header: &EntryHeader,
        content: impl FnOnce(&mut dyn Read) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut source = Checked::new(BufReader::new(File::open(&self.path)?));
        if read_header(&mut source)? != *header {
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
