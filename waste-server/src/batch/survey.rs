//! Holding the input against the rows of earlier runs, to find the lines that still need one.

use serde_json::Value;
use waste_model::Observer;

use super::custom_id::{self, IdOwners};
use super::error::check_cancelled;
use super::lines::{Line, Lines};
use super::output::Output;
use super::partial::PartialReplies;
use super::row::Fault;
use super::scan::{Rows, StoredRow};
use super::spool::{Entry, Spool, SpoolWriter};
use super::stamp::Stamper;
use super::{Error, Files, Status};

/// What is done, and what is left to do.
pub(super) struct Survey {
    pub spool: Spool,
    pub status: Status,
    /// The offsets of the rows that are torn, and of the error rows that no longer stand.
    pub obsolete_rows: Vec<u64>,
}

impl Survey {
    /// Reads the whole input. It fails if a line that has an answer is no longer what it was.
    pub fn take(
        files: Files,
        output: &Output,
        rows: Rows,
        stamper: &Stamper,
        partial: &mut PartialReplies,
        observer: &mut dyn Observer,
    ) -> Result<Self, Error> {
        let Files { reader, input, shard, .. } = files;
        let Rows { whole, torn, mut ids } = rows;
        let mut rows = whole.into_iter().peekable();
        let mut stale = StaleRows { obsolete: torn, first_changed: None, changed: 0 };
        let mut lines = Lines::new(reader, stamper.line_bytes).map_err(Error::input(&input))?;
        let (mut spool, mut status) = (SpoolWriter::create(output.folder())?, Status::default());
        while let Some(line) = lines.next().map_err(Error::input(&input))? {
            check_cancelled(observer)?;
            // Every shard looks at every line, so that they agree on which ids are repeated.
            let entry = examine(&line, stamper.line_bytes, &mut ids);
            if !shard.has(line.number) {
                continue;
            }
            while let Some(gone) = rows.next_if(|row| row.line < line.number) {
                stale.add(gone);
            }
            status.lines += 1;
            let stands = |row: &StoredRow| match row.is_error {
                true => row.input == stamper.error_digest(&entry) && !stamper.reads_files,
                false => row.input == entry.digest,
            };
            match rows.next_if(|row| row.line == line.number) {
                Some(row) if stands(&row) && row.is_error => status.refused += 1,
                Some(row) if stands(&row) => status.answered += 1,
                row => {
                    row.into_iter().for_each(|row| stale.add(row));
                    let saved = partial.keep(entry.line);
                    if saved.is_some_and(|request| request == stamper.reply_digest(&entry)) {
                        status.resumed_lines += 1;
                    }
                    spool.push(&entry, line.text)?;
                }
            }
        }
        // A pipe also ends when Ctrl-C has ended its writer.
        check_cancelled(observer)?;
        rows.for_each(|gone| stale.add(gone));
        if let Some(line) = stale.first_changed {
            let (output, count) = (output.name.clone(), stale.changed);
            return Err(Error::InputChanged { input, output, line, count });
        }
        status.earlier = status.answered + status.refused;
        status.fraction = status.fraction_with(0.0);
        Ok(Self { spool: spool.finish()?, status, obsolete_rows: stale.obsolete })
    }
}

/// The rows that do not fit their lines.
struct StaleRows {
    /// The offsets of those that can go, since they hold no answer.
    obsolete: Vec<u64>,
    /// The first line whose answer does not fit it.
    first_changed: Option<u64>,
    changed: u64,
}

impl StaleRows {
    fn add(&mut self, row: StoredRow) {
        if row.is_error {
            self.obsolete.push(row.offset);
        } else {
            self.first_changed.get_or_insert(row.line);
            self.changed += 1;
        }
    }
}

/// Finds a line's id, and the faults that show without the model.
fn examine(line: &Line, limit: usize, ids: &mut IdOwners) -> Entry {
    let entry =
        |custom_id, fault| Entry { line: line.number, digest: line.digest, custom_id, fault };
    let is_object = line.text.starts_with(b"{");
    let (id, json) = if is_object { custom_id::find(line.text) } else { (Value::Null, Ok(())) };
    let fault = if line.is_too_long {
        // The limit depends on the budget, and another shard may have a larger one.
        ids.claim(&id, line.number);
        let message = format!("the line is over the limit of {limit} bytes");
        Fault::new("line_too_long", None, message)
    } else if let Err(error) = str::from_utf8(line.text) {
        let at = error.valid_up_to() + 1;
        let message = format!("the line has a broken character at byte {at}; save it as UTF-8");
        Fault::new("invalid_encoding", None, message)
    } else if !is_object {
        Fault::of_json("the line is not a JSON object; each request has to be one, on one line")
    } else if let Err(error) = json {
        match error.is_data() {
            true => Fault {
                code: "invalid_custom_id".into(),
                param: Some("custom_id".into()),
                ..Fault::of_json(&format!("custom_id: {error}"))
            },
            false => Fault::of_json(&format!("the line is not valid JSON: {error}")),
        }
    } else if let Some(owner) = ids.claim(&id, line.number) {
        let message = format!("custom_id: line {owner} has the same, and each line needs its own");
        Fault::new("duplicate_custom_id", Some("custom_id"), message)
    } else {
        return entry(id, None);
    };
    entry(id, Some(fault))
}
