//! Saving the tokens of unfinished replies beside the output, so that the next run goes on from them.
//!
//! A large model needs hours for a wave of replies, which all end at about the same time. Without
//! this file, a stop would lose the whole wave.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};
use waste_model::format::AtomicFile;

use super::Error;
use super::digest::Digest;
use super::output::Output;
use super::stamp::Stamper;
use crate::prepare::{PreparedRequest, TokenLog};

const EXTENSION: &str = "partial";
/// The file's first line, with the version of its format.
const HEADER: &str = "{\"waste_partial_replies\":1}\n";

/// Each further line of the file.
#[derive(Serialize, Deserialize)]
struct Record {
    line: u64,
    /// These two say whose it is, since the output may have no row yet that does.
    model: Digest,
    shard: String,
    /// A digest of all that the replies depend on.
    request: Digest,
    /// The tokens of each reply.
    tokens: Vec<Vec<u32>>,
}

/// The digest of a request and the tokens of its replies, by the number of its line.
type Logs = BTreeMap<u64, (Digest, Arc<TokenLog>)>;

/// The replies that have begun, and whose rows are not on the disk.
pub(super) struct PartialReplies {
    path: PathBuf,
    /// What the file holds of lines that are not yet known to need a row.
    loaded: Logs,
    logs: Mutex<Logs>,
}

impl PartialReplies {
    /// Reads the file that belongs to `output`, if there is one. That of another model or shard is
    /// refused, since the next save would replace it.
    pub fn load(output: &Output, stamper: &Stamper) -> Result<Self, Error> {
        let path = output.path.with_added_extension(EXTENSION);
        let mut partial = Self { path, loaded: Logs::new(), logs: Mutex::default() };
        let Some(file) = open_records(&partial.path)? else { return Ok(partial) };
        // Whoever deletes the output wants to start afresh.
        if output.is_new {
            drop(file);
            partial.delete();
            return Ok(partial);
        }
        // Damage costs only time, since the replies after it start anew.
        let records = serde_json::Deserializer::from_reader(file).into_iter::<Record>();
        for Record { line, model, shard, request, tokens } in records.map_while(Result::ok) {
            if let Some(whose) = stamper.mismatch(model, &shard) {
                let reason = format!(
                    "it has unfinished replies of {whose}, delete the file, or name another output"
                );
                return Err(Error::wrong_output(&partial.path, reason));
            }
            partial.loaded.insert(line, (request, TokenLog::new(tokens).into()));
        }
        Ok(partial)
    }

    /// Keeps what was loaded for a line that needs a row. What is not kept is never saved again.
    ///
    /// It returns the digest of the request that those replies were for, if there are any.
    pub fn keep(&mut self, line: u64) -> Option<Digest> {
        let (request, log) = self.loaded.remove(&line)?;
        self.logs().insert(line, (request, log));
        Some(request)
    }

    /// The log for the replies to a `line`. It has the tokens of an earlier run, if those were for a
    /// request with the same `digest`.
    pub fn begin(
        &self,
        line: u64,
        digest: Digest,
        request: &PreparedRequest,
        vocab: usize,
    ) -> Arc<TokenLog> {
        let fresh = || Arc::new(TokenLog::new(vec![Vec::new(); request.replies()]));
        // The log probability of a token would need its logits again.
        if request.logprobs.is_some() {
            return fresh();
        }
        let fits = |(saved, log): &(Digest, Arc<TokenLog>)| {
            let replies = log.all();
            let are_known = replies.iter().flatten().all(|&token| (token as usize) < vocab);
            *saved == digest && replies.len() == request.replies() && are_known
        };
        let mut logs = self.logs();
        let log = logs.remove(&line).filter(fits).map_or_else(fresh, |(_, log)| log);
        logs.insert(line, (digest, log.clone()));
        log
    }

    pub fn forget(&self, line: u64) {
        self.logs().remove(&line);
    }

    /// Replaces the file, and returns the number of tokens in it.
    pub fn save(&self, stamper: &Stamper) -> Result<usize, Error> {
        let mut logs = self.logs().clone();
        logs.retain(|_, (_, log)| log.tokens() > 0);
        if logs.is_empty() {
            self.delete();
            return Ok(0);
        }
        let mut file = AtomicFile::create_private(&self.path).map_err(Error::of_atomic_file)?;
        let mut write = || {
            file.write_all(HEADER.as_bytes())?;
            for (&line, (request, log)) in &logs {
                let (model, shard) = (stamper.model, stamper.shard.to_string());
                let record = Record { line, model, shard, request: *request, tokens: log.all() };
                serde_json::to_writer(&mut file, &record)?;
                file.write_all(b"\n")?;
            }
            Ok(())
        };
        write().map_err(Error::output(&self.path))?;
        file.commit_without_folder_sync().map_err(Error::of_atomic_file)?;
        Ok(logs.values().map(|(_, log)| log.tokens()).sum())
    }

    /// Deletes the file. One that stays does no harm, since it serves only lines without a row.
    pub fn delete(&self) {
        let _ = fs::remove_file(&self.path);
    }

    fn logs(&self) -> MutexGuard<'_, Logs> {
        self.logs.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Opens the file at its first record, if it exists. Anyone else's file of that name is refused.
fn open_records(path: &Path) -> Result<Option<BufReader<File>>, Error> {
    let mut file = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        opened => BufReader::new(opened.map_err(Error::output(path))?),
    };
    let (mut header, len) = (Vec::new(), HEADER.len() as u64);
    file.by_ref().take(len).read_to_end(&mut header).map_err(Error::output(path))?;
    if header != HEADER.as_bytes() {
        let reason = "the batch needs this name for its unfinished replies; move the file away, or \
                      name another output";
        return Err(Error::wrong_output(path, reason));
    }
    Ok(Some(file))
}
