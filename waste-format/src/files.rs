//! Reading JSON as people save it, and writing files that appear whole or not at all.

use std::borrow::Cow;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::Error;

/// The largest JSON file that is read whole. Kimi K3's manifest is under 1 MiB.
const MAX_JSON_BYTES: u64 = 32 << 20;

/// The size of a regular file. Anything else is refused, since opening a pipe would block.
pub(crate) fn file_size(path: &Path) -> Result<u64, Error> {
    let metadata = fs::metadata(path).map_err(Error::io(path))?;
    if metadata.is_file() { Ok(metadata.len()) } else { Err(Error::invalid(path, "not a file")) }
}

/// Reads a JSON file of at most 32 MiB, as [`parse_json`] does.
pub fn read_json(path: &Path) -> Result<Value, Error> {
    if file_size(path)? > MAX_JSON_BYTES {
        return Err(Error::invalid(path, "larger than the 32 MiB allowed for a JSON file"));
    }
    parse_json(&fs::read(path).map_err(Error::io(path))?, path)
}

/// Parses JSON in UTF-8 or UTF-16, with or without a byte order mark. `origin` names it in errors.
pub fn parse_json(bytes: &[u8], origin: &Path) -> Result<Value, Error> {
    let parsed = serde_json::from_slice(&decode_text(bytes, origin)?);
    parsed.map_err(|error| Error::invalid(origin, format!("not valid JSON: {error}")))
}

/// Drops a byte order mark, and turns UTF-16 into UTF-8. Other bytes pass unchecked and uncopied.
/// `origin` names them in errors.
pub fn decode_text<'a>(bytes: &'a [u8], origin: &Path) -> Result<Cow<'a, [u8]>, Error> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, rest) = bytes.as_chunks();
        let text: Result<String, _> = char::decode_utf16(pairs.iter().copied().map(unit)).collect();
        match text {
            Ok(text) if rest.is_empty() => Ok(text.into_bytes().into()),
            _ => Err(Error::invalid(origin, "not valid UTF-16")),
        }
    };
    match bytes {
        [0xEF, 0xBB, 0xBF, rest @ ..] => Ok(rest.into()),
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [1..=255, 0, ..] => utf16(bytes, u16::from_le_bytes),
        [0, 1..=255, ..] => utf16(bytes, u16::from_be_bytes),
        _ => Ok(bytes.into()),
    }
}

/// A file written under a temporary name, which takes its real name on [`commit`](Self::commit).
/// Dropping it before that removes what was written.
#[derive(Debug)]
pub struct AtomicFile {
    // Declared before `temporary` so that it closes first.
    file: BufWriter<File>,
    temporary: RemoveOnDrop,
    path: PathBuf,
    written: u64,
}

#[derive(Debug)]
struct RemoveOnDrop(PathBuf);

impl Drop for RemoveOnDrop {
    fn drop(&mut self) {
        // After a commit there is nothing to remove, and a leftover is overwritten next time.
        let _ = fs::remove_file(&self.0);
    }
}

impl AtomicFile {
    /// Starts the file that is to become `path`.
    pub fn create(path: &Path) -> Result<Self, Error> {
        let mut temporary = path.as_os_str().to_owned();
        temporary.push(".tmp");
        let file = BufWriter::new(File::create(&temporary).map_err(Error::io(path))?);
        let temporary = RemoveOnDrop(temporary.into());
        Ok(Self { file, temporary, path: path.to_owned(), written: 0 })
    }

    /// Appends `bytes`.
    pub fn append(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.written += bytes.len() as u64;
        self.file.write_all(bytes).map_err(Error::io(&self.path))
    }

    /// Appends zeros up to `offset`, which is not before the end.
    pub(crate) fn pad_to(&mut self, offset: u64) -> Result<(), Error> {
        self.append(&vec![0; (offset - self.written) as usize])
    }

    /// Syncs the content, then gives the file its name.
    pub fn commit(self) -> Result<(), Error> {
        let Self { file, temporary, path, .. } = self;
        let finish = || {
            file.into_inner()?.sync_all()?;
            fs::rename(&temporary.0, &path)
        };
        finish().map_err(Error::io(&path))?;
        // Makes the rename durable. Windows and some network file systems cannot sync a folder.
        let folder = path.parent().filter(|p| !p.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let _ = File::open(folder).and_then(|folder| folder.sync_all());
        Ok(())
    }
}

/// Writes a whole file through an [`AtomicFile`].
pub fn write_atomic(path: &Path, bytes: &[u8]) -> Result<(), Error> {
    let mut file = AtomicFile::create(path)?;
    file.append(bytes)?;
    file.commit()
}
