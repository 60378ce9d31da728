//! The files in which the page's finished replies outlast a restart. `docs/format.md` gives their layout.

use std::error::Error;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use serde_json::Value;
use waste_model::format::{AtomicFile, remove_abandoned};

use super::ReplyId;
use super::transcript::{Channel, Transcript};
use crate::api::ReplyStage;

const HEADER: &str = r#"{"waste_page_reply":1}"#;
const EXTENSION: &str = "jsonl";
/// No line that is written is longer, even if each byte of its text needs an escape.
const MAX_LINE_BYTES: u64 = 64 << 10;

/// A folder with a file for each reply. A failure costs only that file, so it is logged and passed over.
pub(super) struct Folder(PathBuf);

impl Folder {
    /// The folder inside a server's `state_dir`. It is made when the first reply is written.
    pub fn new(state_dir: &Path) -> Self {
        Self(state_dir.join("page-replies"))
    }

    fn path(&self, id: ReplyId) -> PathBuf {
        self.0.join(format!("{id}.{EXTENSION}"))
    }

    /// The replies of up to `max_bytes` each, from the oldest. Each is read only when it is asked for.
    pub fn read(&self, max_bytes: usize) -> impl Iterator<Item = (ReplyId, Transcript)> {
        // This clears the folder that the path is in.
        remove_abandoned(&self.0.join("any"), |_| false);
        let listed = fs::read_dir(&self.0).into_iter().flatten().filter_map(|item| {
            let path = item.ok()?.path();
            let id: ReplyId = path.file_stem()?.to_str()?.parse().ok()?;
            let metadata = fs::metadata(&path).ok().filter(fs::Metadata::is_file)?;
            (path == self.path(id)).then_some((metadata.modified().ok(), id))
        });
        let mut listed: Vec<_> = listed.collect();
        listed.sort_by_key(|&(time, _)| time);
        listed.into_iter().filter_map(move |(_, id)| {
            let path = self.path(id);
            let file = File::open(&path).ok();
            let transcript = file.and_then(|file| decode(BufReader::new(file), max_bytes));
            if transcript.is_none() {
                tracing::warn!("{}: not a reply that this release can read", path.display());
            }
            Some((id, transcript?))
        })
    }

    /// Writes a reply whose last event has the JSON `ending`.
    pub fn write(&self, id: ReplyId, transcript: &Transcript, ending: &str) {
        let write = || -> Result<(), Box<dyn Error>> {
            fs::create_dir_all(&self.0)?;
            let (mut file, mut offset) = (AtomicFile::create_private(&self.path(id))?, 0);
            writeln!(file, "{HEADER}")?;
            while let Some(event) = transcript.next_event(&mut offset) {
                writeln!(file, "{event}")?;
            }
            writeln!(file, "{ending}")?;
            Ok(file.commit()?)
        };
        if let Err(cause) = write() {
            tracing::warn!("{}: a reply will not outlast a restart: {cause}", self.0.display());
        }
    }

    pub fn remove(&self, id: ReplyId) {
        let path = self.path(id);
        if let Err(cause) = fs::remove_file(&path)
            && cause.kind() != io::ErrorKind::NotFound
        {
            tracing::warn!("{}: {cause}", path.display());
        }
    }
}

/// Reads a reply, unless it is damaged, of another version or larger than `max_bytes`.
fn decode(mut source: impl BufRead, max_bytes: usize) -> Option<Transcript> {
    let mut next_line = || {
        let mut line = String::new();
        source.by_ref().take(MAX_LINE_BYTES).read_line(&mut line).ok().map(|_| line)
    };
    next_line().filter(|line| line.trim_end() == HEADER)?;
    let mut transcript = Transcript::new(ReplyStage::Generating);
    while transcript.bytes() <= max_bytes {
        let event: Value = serde_json::from_str(&next_line()?).ok()?;
        if event["type"] == "end" || event["type"] == "error" {
            transcript.end(event.to_string());
            return Some(transcript);
        }
        let channels = [Channel::Thinking, Channel::Text];
        let channel = channels.into_iter().find(|channel| event["type"] == channel.name())?;
        transcript.push(channel, event["text"].as_str()?);
    }
    None
}
