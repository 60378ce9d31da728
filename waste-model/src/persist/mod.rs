//! Saved state: session files and the prefix cache.
//!
//! Every file of either kind ends in a checksum, and is tied to the weights that it was computed from.

pub(crate) mod prefix_cache;
pub(crate) mod session_file;

use std::io::{self, Read, Write};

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

/// Earlier releases wrote a state file as `NAME.PID-COUNT.tmp`. Given such a name without its
/// `.tmp`, this returns `NAME`.
pub(crate) fn old_temporary_target(stem: &str) -> Option<&str> {
    let (name, numbers) = stem.rsplit_once('.')?;
    let (process, count) = numbers.split_once('-')?;
    let is_number = |text: &str| text.parse::<u64>().is_ok_and(|number| number.to_string() == text);
    (is_number(process) && is_number(count)).then_some(name)
}

/// A reader or writer that keeps the CRC-32 of all that passes through it.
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
