//! Files that appear whole or not at all: they are written under a temporary name, and renamed.

mod abandoned;
mod sync;

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use tempfile::{Builder, NamedTempFile, TempPath};

pub use self::abandoned::remove_abandoned;
use self::abandoned::{MARK, RANDOM_CHARS, SUFFIX, mark_as_live, remove_unless_live};
pub use self::sync::sync_file;
use crate::Error;

/// How much of a file's name starts its unique temporary name, which has to fit in 255 bytes.
const NAME_BYTES: usize = 128;

/// A file written under a temporary name, which takes its real name on [`commit`](Self::commit).
/// Dropping it before that removes what was written. If the process is killed instead,
/// [`remove_abandoned`] or [`remove_leftover`](Self::remove_leftover) does.
///
/// Unless it is [private](Self::create_private), it gets the permissions of the file that it
/// replaces, or else those of any new file.
#[derive(Debug)]
pub struct AtomicFile {
    // Declared before `temporary` so that it closes first.
    file: BufWriter<File>,
    temporary: TempPath,
    path: PathBuf,
    written: u64,
    is_synced: bool,
}

impl AtomicFile {
    /// Starts the file that is to become `path`, in a folder that has one writer, such as a
    /// container. Its temporary name is `path` with `.tmp` added, and a file of that name is
    /// overwritten unless another writer is at work on it.
    pub fn create(path: &Path) -> Result<Self, Error> {
        let start = || {
            let temporary = std::path::absolute(path.with_added_extension("tmp"))?;
            let file = open_options().create(true).truncate(false).open(&temporary)?;
            if file.metadata()?.is_file() {
                mark_as_live(&file, &temporary)?;
                file.set_len(0)?;
                copy_permissions(path, &file);
            }
            Ok(NamedTempFile::from_parts(file, TempPath::try_from_path(temporary)?))
        };
        Self::new(path, start())
    }

    /// Deletes the temporary file that a killed [`create`](Self::create) of `path` has left, if
    /// there is one and it can be deleted.
    pub fn remove_leftover(path: &Path) {
        let temporary = path.with_added_extension("tmp");
        if temporary.symlink_metadata().is_ok_and(|found| found.is_file()) {
            remove_unless_live(&temporary);
        }
    }

    /// Starts the file that is to become `path`, under a temporary name that nothing else has. This
    /// suits a folder of the user's, and a file that several processes may write.
    pub fn create_unique(path: &Path) -> Result<Self, Error> {
        let temporary = unique(path, open_options());
        Self::new(path, temporary.inspect(|file| copy_permissions(path, file.as_file())))
    }

    /// Like [`create_unique`](Self::create_unique), for a file that only its owner may read.
    /// On Windows its folder decides that.
    pub fn create_private(path: &Path) -> Result<Self, Error> {
        #[cfg_attr(not(unix), allow(unused_mut))]
        let mut options = open_options();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        Self::new(path, unique(path, options))
    }

    fn new(path: &Path, temporary: io::Result<NamedTempFile>) -> Result<Self, Error> {
        let (file, temporary) = temporary.map_err(Error::io(path))?.into_parts();
        let file = BufWriter::new(file);
        Ok(Self { file, temporary, path: path.to_owned(), written: 0, is_synced: false })
    }

    /// Appends `bytes`.
    pub fn append(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.write_all(bytes).map_err(Error::io(&self.path))
    }

    /// Appends zeros up to `offset`, which is not before the end.
    pub(crate) fn pad_to(&mut self, offset: u64) -> Result<(), Error> {
        self.append(&vec![0; (offset - self.written) as usize])
    }

    /// Puts the content on the disk now, so that the commit is quick.
    pub fn sync(&mut self) -> Result<(), Error> {
        if !self.is_synced {
            let synced = self.file.flush().and_then(|()| sync_file(self.file.get_ref()));
            synced.map_err(Error::io(&self.path))?;
            self.is_synced = true;
        }
        Ok(())
    }

    /// Syncs the content, gives the file its name, and syncs its folder.
    pub fn commit(self) -> Result<(), Error> {
        let folder = folder_of(&self.path).to_owned();
        self.commit_without_folder_sync()?;
        // Windows and some network file systems cannot open or sync a folder.
        let _ = File::open(folder).and_then(|folder| sync_file(&folder));
        Ok(())
    }

    /// A faster [`commit`](Self::commit), for a file that can be made again. After a power cut the
    /// file is still whole, but it may be the earlier one or absent.
    pub fn commit_without_folder_sync(mut self) -> Result<(), Error> {
        self.sync()?;
        // The file stays open, and so marked as live, until it has its name. On Windows,
        // `TempPath::persist` could neither take a long path nor replace a file that is being read.
        fs::rename(&self.temporary, &self.path).map_err(Error::io(&self.path))?;
        self.temporary.disable_cleanup(true);
        Ok(())
    }
}

impl Write for AtomicFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.is_synced = false;
        self.file.write(bytes).inspect(|&count| self.written += count as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Seek for AtomicFile {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.file.seek(position).inspect(|&offset| self.written = offset)
    }
}

/// Writes a whole file through [`AtomicFile::create`].
pub fn write_atomic(path: &Path, bytes: &[u8]) -> Result<(), Error> {
    let mut file = AtomicFile::create(path)?;
    file.append(bytes)?;
    file.commit()
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn open_options() -> OpenOptions {
    let mut options = File::options();
    options.write(true);
    #[cfg(windows)]
    {
        // Refusing other writers is what marks a file as live on Windows.
        const FILE_SHARE_READ: u32 = 1;
        const FILE_SHARE_DELETE: u32 = 4;
        let sharing = FILE_SHARE_READ | FILE_SHARE_DELETE;
        std::os::windows::fs::OpenOptionsExt::share_mode(&mut options, sharing);
    }
    options
}

/// Creates `NAME.waste-XXXXXXXXXXXX.tmp` beside `path`.
fn unique(path: &Path, mut options: OpenOptions) -> io::Result<NamedTempFile> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let prefix = format!("{}{MARK}", &name[..name.floor_char_boundary(NAME_BYTES)]);
    options.create_new(true);
    let mut builder = Builder::new();
    builder.prefix(&prefix).rand_bytes(RANDOM_CHARS).suffix(SUFFIX);
    builder.make_in(folder_of(path), |temporary| {
        let file = options.open(temporary)?;
        mark_as_live(&file, temporary).map(|()| file)
    })
}

/// Gives `file` the permissions of `replaced`, if that exists. The owner can always write, since
/// the test for a live writer needs that. Some file systems keep no permissions, and refuse.
#[cfg(unix)]
fn copy_permissions(replaced: &Path, file: &File) {
    use std::os::unix::fs::PermissionsExt;

    if let Some(replaced) = fs::metadata(replaced).ok().filter(fs::Metadata::is_file) {
        let mode = replaced.permissions().mode() & 0o777 | 0o200;
        let _ = file.set_permissions(fs::Permissions::from_mode(mode));
    }
}

/// On Windows a new file inherits its permissions from its folder.
#[cfg(not(unix))]
fn copy_permissions(_replaced: &Path, _file: &File) {}
