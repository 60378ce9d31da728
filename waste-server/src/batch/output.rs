//! The output file: holding it against other processes, adding rows, and taking some out.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use same_file::Handle;
use waste_model::format::{AtomicFile, remove_abandoned, sync_file};

use super::Error;

/// An output that no other batch can write to.
pub(super) struct Output {
    /// Its name in messages.
    pub name: PathBuf,
    /// Its path with every link followed, since a rename would replace a link.
    pub path: PathBuf,
    /// Whether this run has created it, and has not yet made it ready for rows.
    pub is_new: bool,
    file: BufWriter<File>,
    is_synced: bool,
}

impl Output {
    /// Opens or creates the file. Its content is not touched.
    pub fn lock(name: &Path) -> Result<Self, Error> {
        let found = fs::metadata(name);
        if found.as_ref().is_ok_and(|found| !found.is_file()) {
            let reason = "the output has to be an ordinary file, since a later run reads it";
            return Err(Error::wrong_output(name, reason));
        }
        let file = BufWriter::new(open_locked(name)?);
        let path = name.canonicalize().map_err(Error::output(name))?;
        let output =
            Self { name: name.into(), path, is_new: found.is_err(), file, is_synced: true };
        if output.is_new {
            // Windows and some network file systems cannot open or sync a folder.
            let _ = File::open(output.folder()).and_then(|folder| sync_file(&folder));
        }
        Ok(output)
    }

    pub fn folder(&self) -> &Path {
        self.path.parent().expect("a file is in a folder")
    }

    /// Reads it from its start. No row may be added until it has been [tidied](Self::tidy).
    pub fn reader(&self) -> io::Result<BufReader<&File>> {
        let mut file = self.file.get_ref();
        file.rewind()?;
        Ok(BufReader::new(file))
    }

    /// Takes out the rows that start at these offsets, and makes the file ready for more.
    pub fn tidy(&mut self, mut offsets: Vec<u64>) -> Result<(), Error> {
        self.is_new = false;
        remove_abandoned(&self.path, |_| false);
        offsets.sort_unstable();
        // A last row needs no copy of the file, for which a full disk would have no room.
        while let Some(&last) = offsets.last()
            && self.cut_if_last(last).map_err(Error::output(&self.name))?
        {
            offsets.pop();
        }
        if !offsets.is_empty() {
            let mut copy = AtomicFile::create_unique(&self.path).map_err(Error::of_atomic_file)?;
            self.copy_without(&offsets, &mut copy).map_err(Error::output(&self.name))?;
            copy.commit().map_err(Error::of_atomic_file)?;
            self.file = BufWriter::new(open_locked(&self.path)?);
        }
        self.end_last_row().map_err(Error::output(&self.name))
    }

    /// Cuts off the row at `offset` if nothing follows it, and says whether it has.
    fn cut_if_last(&mut self, offset: u64) -> io::Result<bool> {
        let mut reader = self.reader()?;
        reader.seek(SeekFrom::Start(offset))?;
        reader.skip_until(b'\n')?;
        let is_last = reader.fill_buf()?.is_empty();
        if is_last {
            self.file.get_ref().set_len(offset)?;
        }
        Ok(is_last)
    }

    fn copy_without(&self, offsets: &[u64], copy: &mut impl Write) -> io::Result<()> {
        let (mut reader, mut position) = (self.reader()?, 0);
        for &offset in offsets {
            io::copy(&mut reader.by_ref().take(offset - position), copy)?;
            position = offset + reader.skip_until(b'\n')? as u64;
        }
        io::copy(&mut reader, copy).map(drop)
    }

    /// Goes to the end of the file, and adds a line feed if a whole row lacks only that.
    fn end_last_row(&mut self) -> io::Result<()> {
        let (file, mut last) = (self.file.get_mut(), *b"\n");
        if file.seek(SeekFrom::End(0))? > 0 {
            file.seek(SeekFrom::End(-1))?;
            file.read_exact(&mut last)?;
        }
        if last == *b"\n" { Ok(()) } else { file.write_all(b"\n") }
    }

    /// Adds the row that `write` writes. From then on it outlasts a kill. After an error no further
    /// row may be added, since only a last row may be torn.
    pub fn append(
        &mut self,
        write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
    ) -> Result<(), Error> {
        self.is_synced = false;
        write(&mut self.file).and_then(|()| self.file.flush()).map_err(Error::output(&self.name))
    }

    /// Puts the rows on the disk, where they outlast a power cut.
    pub fn sync(&mut self) -> Result<(), Error> {
        if !std::mem::replace(&mut self.is_synced, true) {
            sync_file(self.file.get_ref()).map_err(Error::output(&self.name))?;
        }
        Ok(())
    }
}

/// A batch that does not start leaves no empty file behind.
impl Drop for Output {
    fn drop(&mut self) {
        let is_empty = self.file.get_ref().metadata().is_ok_and(|file| file.len() == 0);
        if self.is_new && is_empty {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// Opens a file that no other batch has open.
fn open_locked(path: &Path) -> Result<File, Error> {
    let open = || {
        let Some(file) = open_alone(path)? else { return Ok(None) };
        // Another batch may have replaced the file between the opening and the locking.
        let is_current = Handle::from_file(file.try_clone()?)? == Handle::from_path(path)?;
        Ok(is_current.then_some(file))
    };
    open().map_err(Error::output(path))?.ok_or_else(|| Error::Busy { path: path.into() })
}

/// Gives `None` if another process holds the file. A file system without locks is used without one.
#[cfg(not(windows))]
fn open_alone(path: &Path) -> io::Result<Option<File>> {
    let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
    let is_taken = matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock));
    Ok((!is_taken).then_some(file))
}

/// Gives `None` if another process holds the file. A lock would keep readers out too, so other
/// writers are refused instead.
#[cfg(windows)]
fn open_alone(path: &Path) -> io::Result<Option<File>> {
    use std::os::windows::fs::OpenOptionsExt;

    const FILE_SHARE_READ: u32 = 1;
    const FILE_SHARE_DELETE: u32 = 4;
    const ERROR_SHARING_VIOLATION: i32 = 32;
    let mut options = File::options();
    options.read(true).write(true).create(true).truncate(false);
    match options.share_mode(FILE_SHARE_READ | FILE_SHARE_DELETE).open(path) {
        Err(error) if error.raw_os_error() == Some(ERROR_SHARING_VIOLATION) => Ok(None),
        opened => opened.map(Some),
    }
}
