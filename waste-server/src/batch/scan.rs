//! Reading the rows that earlier runs have written, and telling them from anyone else's text.

use std::io::{self, BufRead, BufReader, Read};

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use waste_model::Observer;

use super::Error;
use super::custom_id::IdOwners;
use super::digest::Digest;
use super::error::check_cancelled;
use super::lines::BOM;
use super::output::Output;
use super::row::ROW_START;
use super::stamp::{Stamp, Stamper, VERSION};

/// What an output holds.
#[derive(Default)]
pub(super) struct Rows {
    /// The whole rows, in the order of the lines that they answer.
    pub whole: Vec<StoredRow>,
    /// The offsets of the rows that a kill, a full disk or a power cut has torn.
    pub torn: Vec<u64>,
    /// The ids of the lines that have an answer.
    pub ids: IdOwners,
}

/// As much of a row as shows whether it still stands.
#[derive(Clone, Copy)]
pub(super) struct StoredRow {
    pub line: u64,
    pub input: Digest,
    pub is_error: bool,
    /// Where it starts in the output.
    pub offset: u64,
}

/// The members of a row that are read. The others are only checked to be JSON.
#[derive(Deserialize)]
struct Members {
    custom_id: Value,
    line: u64,
    error: Option<IgnoredAny>,
    waste: Stamp,
}

/// What a line of the output turns out to be.
enum Found {
    Row(Members),
    Blank,
    Torn,
    Foreign,
}

/// Reads the whole output. It is refused unless all of it is the work of this model and shard.
pub(super) fn rows(
    output: &Output,
    stamper: &Stamper,
    observer: &mut dyn Observer,
) -> Result<Rows, Error> {
    let (name, mut rows) = (&output.name, Rows::default());
    let mut reader = output.reader().map_err(Error::output(name))?;
    let has_mark = reader.fill_buf().map_err(Error::output(name))?.starts_with(BOM);
    let mut offset = if has_mark { BOM.len() as u64 } else { 0 };
    reader.consume(offset as usize);
    let mut has_other_defaults = false;
    for number in 1_u64.. {
        check_cancelled(observer)?;
        if reader.fill_buf().map_err(Error::output(name))?.is_empty() {
            break;
        }
        let mut line = LineReader::new(&mut reader);
        match line.classify(!rows.whole.is_empty()).map_err(Error::output(name))? {
            Found::Row(Members { custom_id, line, error, waste }) => {
                if let Some(reason) = mismatch(&waste, stamper) {
                    return Err(Error::wrong_output(name, reason));
                }
                let is_error = error.is_some();
                if !is_error {
                    rows.ids.claim(&custom_id, line);
                    has_other_defaults |= waste.defaults != stamper.defaults;
                }
                rows.whole.push(StoredRow { line, input: waste.input, is_error, offset });
            }
            Found::Blank => {}
            Found::Torn => rows.torn.push(offset),
            Found::Foreign => {
                let or_mend = if rows.whole.is_empty() { "" } else { "delete that line, or " };
                let reason = format!(
                    "its line {number} is no row of a WASTE batch, so the file is left as it is; \
                     {or_mend}name another output"
                );
                return Err(Error::wrong_output(name, reason));
            }
        }
        offset += line.len;
    }
    rows.whole.sort_unstable_by_key(|row| row.line);
    if let Some(pair) = rows.whole.windows(2).find(|pair| pair[0].line == pair[1].line) {
        let reason = format!("it has two rows with \"line\":{}; delete one", pair[0].line);
        return Err(Error::wrong_output(name, reason));
    }
    if has_other_defaults {
        let name = name.display();
        tracing::warn!("{name} has answers that were made with other defaults, and they are kept");
    }
    Ok(rows)
}

/// Why a row with this `stamp` is not of this batch, and what to do about that.
fn mismatch(stamp: &Stamp, stamper: &Stamper) -> Option<String> {
    let whose = match stamp.version {
        VERSION => stamper.mismatch(stamp.model, &stamp.shard)?,
        _ => "a later release of WASTE; go on with that release".into(),
    };
    Some(format!("it has rows of {whose}, or name another output"))
}

/// Reads one line as a stream, since a row with log probabilities can have many megabytes.
struct LineReader<R> {
    reader: R,
    len: u64,
    /// As many of its first bytes as [`ROW_START`] has.
    start: Vec<u8>,
    has_line_feed: bool,
    has_nul: bool,
    is_blank: bool,
}

impl<R: BufRead> LineReader<R> {
    fn new(reader: R) -> Self {
        let start = Vec::new();
        Self { reader, len: 0, start, has_line_feed: false, has_nul: false, is_blank: true }
    }

    /// Reads the line, and says what it is. `follows_row` says that the file is known to be a batch's.
    fn classify(&mut self, follows_row: bool) -> io::Result<Found> {
        let error = match serde_json::from_reader(BufReader::with_capacity(1024, &mut *self)) {
            Ok(members) => return Ok(Found::Row(members)),
            Err(error) if error.is_io() => return Err(error.into()),
            Err(error) => error,
        };
        if error.is_data() || !(follows_row || self.is_blank || self.starts_like_row()) {
            return Ok(Found::Foreign);
        }
        io::copy(self, &mut io::sink())?;
        let is_cut_short = self.starts_like_row() && !self.has_line_feed;
        // After a power cut, blocks that were never written read as zeros.
        let has_hole = self.has_nul && (follows_row || self.start == ROW_START.as_bytes());
        Ok(match self.is_blank {
            true => Found::Blank,
            false if is_cut_short || has_hole => Found::Torn,
            false => Found::Foreign,
        })
    }

    fn starts_like_row(&self) -> bool {
        ROW_START.as_bytes().starts_with(&self.start)
    }
}

impl<R: BufRead> Read for LineReader<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.has_line_feed {
            return Ok(0);
        }
        let buffered = self.reader.fill_buf()?;
        let buffered = &buffered[..buffered.len().min(out.len())];
        let line_feed = buffered.iter().position(|&byte| byte == b'\n');
        let bytes = &buffered[..line_feed.map_or(buffered.len(), |at| at + 1)];
        let len = bytes.len();
        out[..len].copy_from_slice(bytes);
        self.start.extend(bytes.iter().take(ROW_START.len() - self.start.len()));
        self.has_line_feed = line_feed.is_some();
        self.has_nul |= bytes.contains(&0);
        self.is_blank &= bytes.trim_ascii().is_empty();
        self.len += len as u64;
        self.reader.consume(len);
        Ok(len)
    }
}
