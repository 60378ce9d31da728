//! The file that keeps what has been typed in chats. `docs/format.md` describes it.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use waste_model::format::{AtomicFile, decode_text, remove_abandoned};

pub const MAX_ENTRIES: usize = 1000;
pub const MAX_ENTRY_BYTES: usize = 64 << 10;
/// The oldest entries go once all take more than this in the file.
const MAX_BYTES: usize = 1 << 20;
/// An editor may have saved the file in a wider encoding.
const MAX_FILE_BYTES: usize = 4 * MAX_BYTES;
const VERSION_KEY: &str = "waste_chat_history";
const VERSION: u64 = 1;

/// A history that other chats may add to at the same time.
pub struct HistoryFile(PathBuf);

impl HistoryFile {
    pub fn in_folder(folder: &Path) -> Self {
        Self(folder.join("chat-history.jsonl"))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The entries, from the oldest. A damaged line is passed over, and a file of another kind is refused.
    pub fn read(&self) -> Result<Vec<String>> {
        match self.0.metadata() {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            found => ensure!(found?.is_file(), "not a regular file"),
        }
        let mut bytes = Vec::new();
        File::open(&self.0)?.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() <= MAX_FILE_BYTES, "over the limit of {} MiB", MAX_FILE_BYTES >> 20);
        let text = decode_text(&bytes, &self.0)?;
        let text = String::from_utf8_lossy(&text);
        let mut lines = text.lines().filter(|line| !line.trim().is_empty());
        if let Some(header) = lines.next() {
            let header: Value = serde_json::from_str(header).unwrap_or_default();
            ensure!(header[VERSION_KEY] == VERSION, "not a history of version {VERSION}");
        }
        Ok(lines.filter_map(|line| serde_json::from_str(line).ok()).collect())
    }

    /// Adds `entry` to what the file holds now, unless it repeats the last one.
    pub fn add(&self, entry: &str) -> Result<()> {
        self.0.parent().map_or(Ok(()), fs::create_dir_all)?;
        // The history cannot carry the lock itself, since a rename replaces it.
        let mut options = File::options();
        options.write(true).create(true).truncate(false);
        let lock = options.open(self.0.with_extension("lock"))?;
        // Without locks the file still stays whole, though one of two entries at the same instant may be lost.
        while lock.lock().is_err_and(|cause| cause.kind() == ErrorKind::Interrupted) {}

        let mut entries = self.read()?;
        if entries.last().is_some_and(|last| last == entry) {
            return Ok(());
        }
        entries.push(entry.into());
        let mut bytes = 0;
        let newest = entries.into_iter().rev().take(MAX_ENTRIES);
        let lines = newest.map(|entry| format!("{}\n", Value::from(entry))).take_while(|line| {
            bytes += line.len();
            bytes <= MAX_BYTES
        });
        let lines: Vec<_> = lines.collect();

        let path = fs::canonicalize(&self.0).unwrap_or_else(|_| self.0.clone());
        remove_abandoned(&path, |_| false);
        let mut file = AtomicFile::create_private(&path)?;
        file.append(format!("{}\n", json!({VERSION_KEY: VERSION})).as_bytes())?;
        lines.iter().rev().try_for_each(|line| file.append(line.as_bytes()))?;
        Ok(file.commit_without_folder_sync()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = "{\"waste_chat_history\":1}\n\"Hi\"\n\"two\\nlines\"\n";

    #[test]
    fn version_1_is_read_as_editors_save_it_and_written_to_the_byte() {
        let dir = tempfile::tempdir().unwrap();
        let history = HistoryFile::in_folder(&dir.path().join("new"));
        ["Hi", "Hi", "two\nlines"].into_iter().for_each(|entry| history.add(entry).unwrap());
        assert_eq!(fs::read_to_string(history.path()).unwrap(), SAMPLE);

        let edited = format!("\u{feff}{}\"cut sh", SAMPLE.replace('\n', "\r\n\r\n"));
        let utf16 = edited.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [utf16, edited.into_bytes()] {
            fs::write(history.path(), bytes).unwrap();
            assert_eq!(history.read().unwrap(), ["Hi", "two\nlines"]);
        }
        for other in ["{\"waste_chat_history\":2}\n", "my notes\n", "[1]\n"] {
            fs::write(history.path(), other).unwrap();
            assert!(history.add("Hi").is_err());
            assert_eq!(fs::read_to_string(history.path()).unwrap(), other);
        }
    }

    #[test]
    fn the_oldest_entries_go_at_either_bound() {
        let dir = tempfile::tempdir().unwrap();
        let history = HistoryFile::in_folder(dir.path());
        let long = "x".repeat(MAX_ENTRY_BYTES);
        for (entry, count, kept) in [("x", MAX_ENTRIES, MAX_ENTRIES), (&long[..], 17, 16)] {
            let lines = format!("\"{entry}\"\n").repeat(count);
            fs::write(history.path(), format!("{SAMPLE}{lines}")).unwrap();
            history.add("last").unwrap();
            let entries = history.read().unwrap();
            assert_eq!((entries.len(), &*entries[0], &*entries[kept - 1]), (kept, entry, "last"));
        }
    }

    #[test]
    fn writers_at_the_same_time_lose_nothing() {
        let dir = tempfile::tempdir().unwrap();
        std::thread::scope(|scope| {
            for writer in 0..4 {
                let history = HistoryFile::in_folder(dir.path());
                let add = move |number| history.add(&format!("{writer} {number}")).unwrap();
                scope.spawn(move || (0..10).for_each(add));
            }
        });
        assert_eq!(HistoryFile::in_folder(dir.path()).read().unwrap().len(), 40);
    }
}
