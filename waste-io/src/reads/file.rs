//! Positioned reads that bypass the page cache.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::system::sys;
use crate::{ALIGN, Access, AlignedBuf, Error, FileStamp};

/// The most bytes that one system call reads. macOS and Windows take 32-bit lengths.
const MAX_CALL: usize = 1 << 30;

/// A read-only file that any number of threads read at once.
#[derive(Debug)]
pub struct DirectFile {
    path: PathBuf,
    opened: FileStamp,
    access: Access,
    file: File,
    /// Why direct access was refused, and the handle used in its place.
    fallback: OnceLock<(io::Error, File)>,
    bytes_read: AtomicU64,
}

#[repr(align(4096))]
struct StackScratch([u8; 8 * ALIGN]);

impl DirectFile {
    /// The most temporary memory that one unaligned read holds.
    pub const SCRATCH_BYTES: usize = 4 << 20;

    /// Opens a regular file. If the file system refuses direct access, the file is read through the
    /// page cache: see [`Self::fallback`].
    pub fn open(path: impl AsRef<Path>, access: Access) -> Result<Self, Error> {
        let path = path.as_ref();
        Self::try_open(path, access).map_err(|cause| Error::Open { path: path.into(), cause })
    }

    fn try_open(path: &Path, access: Access) -> io::Result<Self> {
        // Checked first because opening a named pipe blocks.
        if !fs::metadata(path)?.is_file() {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "not a regular file"));
        }
        let (file, refusal) = match sys::open(path, access) {
            Err(error) if access == Access::Direct && sys::is_refusal(&error) => {
                (sys::open(path, Access::Buffered)?, Some(error))
            }
            opened => (opened?, None),
        };
        let this = Self {
            path: path.into(),
            opened: FileStamp::of(&file)?,
            access,
            file,
            fallback: OnceLock::new(),
            bytes_read: AtomicU64::new(0),
        };
        if let Some(reason) = refusal {
            this.fall_back(reason)?;
        }
        Ok(this)
    }

    /// The path it was opened by.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its length in bytes when it was opened.
    pub fn size(&self) -> u64 {
        self.opened.size
    }

    /// Its stamp when it was opened.
    pub fn opened_stamp(&self) -> FileStamp {
        self.opened
    }

    /// The current stamp of the open file, even if its path now names another.
    pub fn stamp(&self) -> Result<FileStamp, Error> {
        FileStamp::of(&self.file).map_err(|cause| Error::Open { path: self.path.clone(), cause })
    }

    /// Whether reads bypass the page cache. Some file systems refuse only at the first read.
    pub fn is_direct(&self) -> bool {
        self.access == Access::Direct && self.fallback.get().is_none()
    }

    /// The system's reason, if direct access was asked for and refused. Reads then go through the
    /// page cache, and on Linux drop their pages from it afterwards.
    pub fn fallback(&self) -> Option<&io::Error> {
        self.fallback.get().map(|(reason, _)| reason)
    }

    /// The bytes that the system has delivered, including the padding of unaligned ranges.
    pub fn bytes_read(&self) -> u64 {
        self.bytes_read.load(Ordering::Relaxed)
    }

    /// Fills `buf` from `offset`.
    ///
    /// When address, offset and length are multiples of [`ALIGN`], this is one read and no copy.
    /// Any other range is read directly too, and copied through scratch memory, which is on the
    /// stack for up to 28 KiB. If address and offset are equal modulo [`ALIGN`], only the two ends
    /// are copied.
    pub fn read_exact_at(&self, buf: &mut [u8], offset: u64) -> Result<(), Error> {
        let (len, path) = (buf.len(), || self.path.clone());
        let read = match offset.checked_add(len as u64) {
            Some(end) if end < i64::MAX as u64 - ALIGN as u64 => self.read_range(buf, offset),
            _ => Err(io::ErrorKind::UnexpectedEof.into()),
        };
        read.map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => Error::Short { path: path(), offset, len },
            _ => Error::Read { path: path(), offset, cause },
        })
    }

    /// Hints that `range` is about to be read through the page cache, so that the system can fetch it
    /// together with others. It does nothing for direct reads.
    pub fn read_ahead(&self, range: Range<u64>) {
        if self.access == Access::Buffered {
            sys::read_ahead(&self.file, range.start, range.end.saturating_sub(range.start));
        }
    }

    fn read_range(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        let len = buf.len();
        if !self.is_direct() {
            return self.fill(buf, offset, len);
        }
        let skew = (offset % ALIGN as u64) as usize;
        let head_len = (ALIGN - skew) % ALIGN;
        if buf.as_ptr().addr() % ALIGN != skew || len < head_len + ALIGN {
            return self.copy(buf, offset);
        }
        let body_len = (len - head_len) / ALIGN * ALIGN;
        let (head, rest) = buf.split_at_mut(head_len);
        let (body, tail) = rest.split_at_mut(body_len);
        self.copy(head, offset)?;
        self.fill(body, offset + head_len as u64, body_len)?;
        self.copy(tail, offset + (head_len + body_len) as u64)
    }

    /// Reads the aligned blocks around a range, and copies the range out of them.
    fn copy(&self, mut buf: &mut [u8], mut offset: u64) -> io::Result<()> {
        if buf.is_empty() {
            return Ok(());
        }
        let span = ((offset % ALIGN as u64) as usize + buf.len()).next_multiple_of(ALIGN);
        let (mut stack, mut heap);
        let scratch: &mut [u8] = if span <= size_of::<StackScratch>() {
            stack = StackScratch([0; _]);
            &mut stack.0
        } else {
            heap = AlignedBuf::zeroed(span.min(Self::SCRATCH_BYTES)).map_err(io::Error::other)?;
            &mut heap
        };
        while !buf.is_empty() {
            let skew = (offset % ALIGN as u64) as usize;
            let end = (skew + buf.len()).min(scratch.len());
            self.fill(&mut scratch[..end.next_multiple_of(ALIGN)], offset - skew as u64, end)?;
            let (piece, rest) = buf.split_at_mut(end - skew);
            piece.copy_from_slice(&scratch[skew..end]);
            offset += piece.len() as u64;
            buf = rest;
        }
        Ok(())
    }

    /// Reads until `buf` holds at least `needed` bytes.
    fn fill(&self, buf: &mut [u8], offset: u64, needed: usize) -> io::Result<()> {
        let mut filled = 0;
        while filled < needed {
            // After a partial read, a direct one has to resume on a block boundary.
            let from = if self.is_direct() { filled / ALIGN * ALIGN } else { filled };
            let to = buf.len().min(from + MAX_CALL);
            match self.read_once(&mut buf[from..to], offset + from as u64) {
                Ok(got) if from + got <= filled => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(got) => filled = from + got,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn read_once(&self, buf: &mut [u8], offset: u64) -> io::Result<usize> {
        let got = match self.fallback.get() {
            Some((_, file)) => {
                let got = sys::read_at(file, buf, offset)?;
                sys::drop_cached(file, offset, got);
                got
            }
            None => match sys::read_at(&self.file, buf, offset) {
                Err(error) if self.access == Access::Direct && sys::is_refusal(&error) => {
                    self.fall_back(error)?;
                    return self.read_once(buf, offset);
                }
                read => read?,
            },
        };
        self.bytes_read.fetch_add(got as u64, Ordering::Relaxed);
        Ok(got)
    }

    fn fall_back(&self, reason: io::Error) -> io::Result<()> {
        let buffered = sys::reopen_buffered(&self.file)?;
        self.fallback.get_or_init(|| (reason, buffered));
        Ok(())
    }
}

/// What a read that the kernel does in the background needs.
#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
impl DirectFile {
    pub(crate) fn descriptor(&self) -> std::os::fd::RawFd {
        std::os::fd::AsRawFd::as_raw_fd(&self.file)
    }

    /// Accounts for a read through the [descriptor](Self::descriptor).
    pub(crate) fn note_read(&self, offset: u64, len: usize) {
        if let Some((_, file)) = self.fallback.get() {
            sys::drop_cached(file, offset, len);
        }
        self.bytes_read.fetch_add(len as u64, Ordering::Relaxed);
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_refused_first_read_falls_back() {
        let temp = tempfile::NamedTempFile::new().unwrap();
        fs::write(&temp, b"0123456789").unwrap();
        let file = DirectFile::open(&temp, Access::Direct).unwrap();
        // A misaligned call draws the same EINVAL as a file system that accepts only the flag.
        let mut buf = [0; 3];
        let refused = sys::read_at(&file.file, &mut buf, 1).is_err();
        let was_direct = file.is_direct();

        assert_eq!(file.read_once(&mut buf, 1).unwrap(), 3);
        assert_eq!(&buf, b"123");
        assert_eq!(file.is_direct(), was_direct && !refused);
        assert_eq!(file.fallback().is_none(), file.is_direct());
        file.read_exact_at(&mut buf, 7).unwrap();
        assert_eq!(&buf, b"789");
    }
}
