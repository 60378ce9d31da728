//! Bytes that are set aside for a while, in memory or, if the budget has no room for them, on disk.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use waste_io::AlignedBuf;

pub(crate) enum Stash {
    Memory(AlignedBuf),
    /// A file without a name, which goes when it is closed.
    Disk(Mutex<File>),
}

impl Stash {
    /// Keeps the `bytes` that `write` gives. They go to the folder of the file `beside`, if there is one.
    pub fn new(
        bytes: usize,
        beside: Option<&Path>,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<Self> {
        let Some(path) = beside else {
            let mut buffer = AlignedBuf::zeroed(bytes).map_err(io::Error::other)?;
            write(&mut &mut buffer[..])?;
            return Ok(Self::Memory(buffer));
        };
        let path = std::path::absolute(path)?;
        let mut out = BufWriter::new(tempfile::tempfile_in(path.parent().unwrap_or(&path))?);
        write(&mut out).and_then(|()| out.flush())?;
        Ok(Self::Disk(Mutex::new(out.into_parts().0)))
    }

    pub fn read(&self, read: impl FnOnce(&mut dyn Read) -> io::Result<()>) -> io::Result<()> {
        match self {
            Self::Memory(bytes) => read(&mut &bytes[..]),
            Self::Disk(file) => {
                let mut file = file.lock().unwrap_or_else(PoisonError::into_inner);
                file.rewind()?;
                read(&mut BufReader::new(&mut *file))
            }
        }
    }

    pub fn copy_to(&self, out: &mut dyn Write) -> io::Result<()> {
        match self {
            Self::Memory(bytes) => out.write_all(bytes),
            Self::Disk(_) => self.read(|source| io::copy(source, out).map(drop)),
        }
    }
}
