//! The lines that still need a row, in a file without a name.
//!
//! With this copy the input is read only once. It may therefore be a pipe, it may be edited while the
//! batch runs, and nothing about the lines that wait is held in memory.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Error;
use super::digest::Digest;
use super::row::Fault;

/// What is known of a line apart from its request.
#[derive(Serialize, Deserialize)]
pub(super) struct Entry {
    pub line: u64,
    /// The digest of its text.
    pub digest: Digest,
    pub custom_id: Value,
    /// What is wrong with it, as far as that shows without the model.
    pub fault: Option<Fault>,
}

/// Writes a spool. Each record is a line of JSON with an entry and a length, and then that much text.
pub(super) struct SpoolWriter {
    file: BufWriter<File>,
    folder: PathBuf,
}

impl SpoolWriter {
    pub fn create(folder: &Path) -> Result<Self, Error> {
        let file = tempfile::tempfile_in(folder).map_err(failed(folder))?;
        Ok(Self { file: BufWriter::new(file), folder: folder.into() })
    }

    pub fn push(&mut self, entry: &Entry, text: &[u8]) -> Result<(), Error> {
        let text = if entry.fault.is_some() { &[] } else { text };
        let mut write = || {
            serde_json::to_writer(&mut self.file, &(entry, text.len()))?;
            self.file.write_all(b"\n")?;
            self.file.write_all(text)
        };
        write().map_err(failed(&self.folder))
    }

    pub fn finish(self) -> Result<Spool, Error> {
        let Self { file, folder } = self;
        let file = file.into_inner().map_err(io::IntoInnerError::into_error);
        let file = file.and_then(|mut file| file.rewind().map(|()| file));
        Ok(Spool { file: BufReader::new(file.map_err(failed(&folder))?), folder })
    }
}

/// Reads a spool.
pub(super) struct Spool {
    file: BufReader<File>,
    folder: PathBuf,
}

impl Spool {
    /// The next entry, and the text of its line. `make_room` is told the text's length first.
    pub fn next(&mut self, make_room: impl Fn(usize)) -> Result<Option<(Entry, Vec<u8>)>, Error> {
        let mut read = || {
            let mut header = String::new();
            if self.file.read_line(&mut header)? == 0 {
                return Ok(None);
            }
            let (entry, len): (Entry, usize) = serde_json::from_str(&header)?;
            make_room(len);
            let mut text = vec![0; len];
            self.file.read_exact(&mut text)?;
            Ok(Some((entry, text)))
        };
        read().map_err(failed(&self.folder))
    }
}

fn failed(folder: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| {
        let reason = format!("cannot keep a copy of the unanswered lines here: {cause}");
        Error::Output { path: folder.into(), cause: io::Error::new(cause.kind(), reason) }
    }
}
