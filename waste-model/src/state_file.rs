//! What files of saved state share: they are private, appear whole, end in a checksum and are tied
//! to the weights.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use sha2::{Digest, Sha256};

use crate::observer::{Progress, Stage};
use crate::{Error, Model, Observer, Result};

pub(crate) fn invalid(reason: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason)
}

impl Model {
    /// A hash of the config and the weights, which a copy of the container shares.
    pub(crate) fn fingerprint(&self, observer: &mut dyn Observer) -> Result<[u8; 32]> {
        if let Some(known) = self.fingerprint.get() {
            return Ok(*known);
        }
        let go_on = || observer.progress(Progress { stage: Stage::Identifying, done: 0, total: 1 });
        let checksums = match self.manifest().weight_checksums(self.dir(), go_on) {
            Err(waste_format::Error::Cancelled) => return Err(Error::Cancelled),
            other => other?,
        };
        let mut config = self.manifest().model().config().clone();
        config.sort_all_objects();
        let hasher = Sha256::new_with_prefix(config.to_string());
        let digest = hasher.chain_update(bytemuck::cast_slice(&checksums)).finalize();
        Ok(*self.fingerprint.get_or_init(|| digest.into()))
    }
}

/// A file that only its owner can read, under a temporary name until it is committed.
pub(crate) struct PrivateFile {
    file: File,
    temporary: Temporary,
    path: PathBuf,
}

/// No writer that is alive leaves its file alone for this long.
const ABANDONED: Duration = Duration::from_secs(600);

/// Whether `name` is one that [`PrivateFile::create`] gives to a file on its way to being `of`.
fn is_temporary(name: &str, of: &str) -> bool {
    let numbers =
        || name.strip_prefix(of)?.strip_prefix('.')?.strip_suffix(".tmp")?.split_once('-');
    numbers().is_some_and(|(process, count)| {
        process.parse::<u32>().is_ok() && count.parse::<u64>().is_ok()
    })
}

struct Temporary(PathBuf);

impl Drop for Temporary {
    fn drop(&mut self) {
        // After a commit there is nothing to remove.
        let _ = fs::remove_file(&self.0);
    }
}

impl PrivateFile {
    pub fn create(path: &Path) -> io::Result<Self> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let mut options = File::options();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        options.write(true).create_new(true);
        loop {
            let mut name = OsString::from(path);
            name.push(format!(".{}-{}.tmp", std::process::id(), COUNT.fetch_add(1, Relaxed)));
            match options.open(&name) {
                Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {}
                file => {
                    let (file, temporary) = (file?, Temporary(name.into()));
                    return Ok(Self { file, temporary, path: path.into() });
                }
            }
        }
    }

    pub fn handle(&self) -> &File {
        &self.file
    }

    /// Syncs the content, then gives the file its name.
    pub fn commit(self) -> io::Result<()> {
        let Self { file, temporary, path } = self;
        file.sync_all()?;
        drop(file);
        fs::rename(&temporary.0, path)
    }

    /// Also syncs the name, where the system can sync a folder, and deletes what a killed writer of
    /// this file has left.
    pub fn commit_durably(self) -> io::Result<()> {
        let folder = Path::new(".").join(&self.path).with_file_name("");
        let name = self.path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        self.commit()?;
        for item in fs::read_dir(&folder).into_iter().flatten().flatten() {
            let age = item
                .metadata()
                .and_then(|found| found.modified())
                .ok()
                .and_then(|time| time.elapsed().ok());
            if item.file_name().to_str().is_some_and(|other| is_temporary(other, &name))
                && age > Some(ABANDONED)
            {
                let _ = fs::remove_file(item.path());
            }
        }
        let _ = File::open(folder).and_then(|folder| folder.sync_all());
        Ok(())
    }
}

/// Keeps the CRC-32 of all that passes through.
pub(crate) struct Checked<T> {
    inner: T,
    crc: crc32fast::Hasher,
}

impl<T> Checked<T> {
    pub fn new(inner: T) -> Self {
        Self { inner, crc: crc32fast::Hasher::new() }
    }
}

impl<T: Write> Checked<T> {
    /// Ends the file with its checksum.
    pub fn seal(mut self) -> io::Result<()> {
        self.inner.write_all(&self.crc.finalize().to_le_bytes())?;
        self.inner.flush()
    }
}

impl<T: Read> Checked<T> {
    /// Fails unless all that is left is the checksum of what has been read.
    pub fn verify(self) -> io::Result<()> {
        let mut rest = Vec::new();
        self.inner.take(5).read_to_end(&mut rest)?;
        if rest.len() < 4 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let is_whole = rest == self.crc.finalize().to_le_bytes();
        is_whole.then_some(()).ok_or_else(|| invalid("its checksum is wrong, so it is damaged"))
    }
}

impl<T: Write> Write for Checked<T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.inner.write(bytes).inspect(|&count| self.crc.update(&bytes[..count]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

impl<T: Read> Read for Checked<T> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.inner.read(bytes).inspect(|&count| self.crc.update(&bytes[..count]))
    }
}
