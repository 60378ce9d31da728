//! The `usage.waste` file, which lists the most used experts so that the next run can preload them.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

const MAGIC: [u8; 4] = *b"WUSG";
const VERSION: u32 = 1;
/// The size of the header, and of each entry.
const ROW: usize = 16;
const MAX_ENTRIES: usize = 1 << 20;
const MAX_BYTES: usize = ROW * (1 + MAX_ENTRIES);

/// One expert of a [`Hotlist`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HotEntry {
    /// Its layer.
    pub layer: u16,
    /// Its number in the layer.
    pub expert: u16,
    /// How often it was chosen.
    pub hits: u32,
    /// The list's clock when it was last chosen.
    pub last_seen: u32,
}

/// Up to 2²⁰ experts worth loading at start.
///
/// The file is little-endian rows of 16 bytes. The first holds `WUSG`, a `u32` version of 1 and a
/// `u64` count of look-ups. Each of the others holds the fields of a [`HotEntry`] and four zeros.
///
/// A hotlist affects speed only, so `Hotlist::load(path).unwrap_or_default()` is a sound way to
/// treat one that is missing or bad.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hotlist {
    clock: u64,
    entries: Vec<HotEntry>,
}

/// A hotlist that cannot be loaded or saved.
#[derive(Debug, thiserror::Error)]
#[error("hotlist {}: {cause}", path.display())]
#[non_exhaustive]
pub struct HotlistError {
    /// The file.
    pub path: PathBuf,
    /// What went wrong. Its kind is [`io::ErrorKind::InvalidData`] if the file is malformed.
    pub cause: io::Error,
}

impl HotlistError {
    /// The error for a hotlist that the caller reads or writes by its own means.
    pub fn new(path: impl Into<PathBuf>, cause: io::Error) -> Self {
        Self { path: path.into(), cause }
    }
}

fn invalid(reason: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason)
}

impl Hotlist {
    /// The name it has in a container.
    pub const FILE_NAME: &str = "usage.waste";

    pub(crate) fn new(clock: u64, mut entries: Vec<HotEntry>) -> Self {
        entries.sort_unstable_by_key(|entry| (entry.layer, entry.expert, Reverse(entry.hits)));
        entries.dedup_by_key(|entry| (entry.layer, entry.expert));
        entries.sort_unstable_by_key(|entry| (Reverse(entry.hits), entry.layer, entry.expert));
        entries.truncate(MAX_ENTRIES);
        Self { clock, entries }
    }

    /// The experts, each once, by falling hits and then by layer and number.
    pub fn entries(&self) -> &[HotEntry] {
        &self.entries
    }

    /// Parses the bytes of a file.
    pub fn parse(bytes: &[u8]) -> io::Result<Self> {
        if !bytes.starts_with(&MAGIC) {
            return Err(invalid("it does not start with WUSG"));
        }
        if bytes.len() > MAX_BYTES {
            return Err(invalid("it lists more than 1,048,576 experts"));
        }
        let ([header, rows @ ..], []) = bytes.as_chunks::<ROW>() else {
            return Err(invalid("it is cut short"));
        };
        let header = u128::from_le_bytes(*header);
        if (header >> 32) as u32 != VERSION {
            return Err(invalid("its version is not 1"));
        }
        let entries = rows.iter().map(|&row| u128::from_le_bytes(row)).map(|row| HotEntry {
            layer: row as u16,
            expert: (row >> 16) as u16,
            hits: (row >> 32) as u32,
            last_seen: (row >> 64) as u32,
        });
        Ok(Self::new((header >> 64) as u64, entries.collect()))
    }

    /// The bytes of its file.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(ROW * (1 + self.entries.len()));
        bytes.extend(MAGIC);
        bytes.extend(VERSION.to_le_bytes());
        bytes.extend(self.clock.to_le_bytes());
        for entry in &self.entries {
            bytes.extend([entry.layer, entry.expert].map(u16::to_le_bytes).as_flattened());
            bytes.extend([entry.hits, entry.last_seen, 0].map(u32::to_le_bytes).as_flattened());
        }
        bytes
    }

    /// Reads a file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, HotlistError> {
        let path = path.as_ref();
        let load = || {
            // Checked first because opening a named pipe blocks.
            if !fs::metadata(path)?.is_file() {
                return Err(invalid("it is not a regular file"));
            }
            let mut bytes = Vec::new();
            File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
            Self::parse(&bytes)
        };
        load().map_err(|cause| HotlistError { path: path.into(), cause })
    }

    /// Replaces a file in one step, so that a reader sees the old list or the new one.
    ///
    /// It does not wait for the disk, since a list that a power cut spoils only costs speed. For
    /// more than that, write [`to_bytes`](Self::to_bytes) by your own means, as `waste-model` does.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), HotlistError> {
        let path = path.as_ref();
        let save = || {
            let folder = Path::new(".").join(path).with_file_name("");
            // Unlike the default for temporary files, `File::create_new` lets other users read it.
            let mut file = tempfile::Builder::new().make_in(folder, |at| File::create_new(at))?;
            file.as_file_mut().write_all(&self.to_bytes())?;
            Ok(file.into_temp_path().persist(path)?)
        };
        save().map_err(|cause| HotlistError::new(path, cause))
    }
}
