//! Answering a file of requests, in the JSONL of OpenAI's Batch API, with no socket.
//!
//! The requests go through the server's own protocols and scheduler, and as many run together as the
//! budget allows. A batch that is stopped or killed goes on when it is run again, and each line gets
//! exactly one row.
//!
//! ```no_run
//! use std::ops::ControlFlow;
//!
//! use waste_model::Options;
//! use waste_server::Settings;
//! use waste_server::batch::{Batch, Files};
//!
//! let files = Files::new("requests.jsonl", "results.jsonl")?;
//! let settings = Settings::default().max_tokens(256);
//! let batch = Batch::open("granite.waste", &Options::default(), settings, files, &mut ())?;
//! let status = batch.run(|_| ControlFlow::Continue(()))?;
//! println!("{} of {} lines are answered", status.answered, status.lines);
//! # Ok::<(), waste_server::batch::Error>(())
//! ```

// Before the model is loaded, `scan` reads the rows of earlier runs, and `survey` holds the `lines` of
// the input against them. The lines that still need a row go to the `spool`. The `feeder` takes them
// from there to the scheduler, and the `collector` writes each `row` to the `output`.
mod collector;
mod custom_id;
mod digest;
mod error;
mod estimate;
mod feeder;
mod files;
mod lines;
mod output;
mod partial;
mod routes;
mod row;
mod run;
mod scan;
mod shard;
mod slips;
mod spool;
mod stamp;
mod status;
mod survey;
mod utf16;

use std::fmt;
use std::ops::ControlFlow;
use std::path::Path;

use waste_model::{Model, Observer, Options};

pub use self::error::Error;
pub use self::files::Files;
use self::output::Output;
use self::partial::PartialReplies;
pub use self::shard::Shard;
use self::spool::Spool;
use self::stamp::Stamper;
pub use self::status::Status;
use self::survey::Survey;
use crate::memory::Budget;
use crate::{Server, Settings};

/// A batch that is ready to run. No other can use its output file until it is dropped.
pub struct Batch {
    /// The model is loaded only if some line needs a row.
    server: Option<Server>,
    spool: Spool,
    output: Output,
    partial: PartialReplies,
    stamper: Stamper,
    status: Status,
}

impl Batch {
    /// Reads the whole input, and holds it against the rows that the output has already. If any line
    /// lacks a row, it then opens the container in `dir`.
    ///
    /// `settings` gives the defaults for requests, as in a server. The budget of `options` covers the
    /// batch too. The `observer` may cancel this call.
    pub fn open(
        dir: impl AsRef<Path>,
        options: &Options,
        settings: Settings,
        files: Files,
        observer: &mut dyn Observer,
    ) -> Result<Self, Error> {
        let (dir, settings) = (dir.as_ref(), settings.for_batch().log(false));
        let budget = Budget::for_container(dir, options, &settings)?;
        let mut output = Output::lock(&files.output)?;
        let stamper = Stamper::new(dir, &settings, &budget, files.shard, observer)?;
        let rows = scan::rows(&output, &stamper, observer)?;
        let mut partial = PartialReplies::load(&output, &stamper)?;
        let Survey { spool, status, obsolete_rows } =
            Survey::take(files, &output, rows, &stamper, &mut partial, observer)?;
        let server = match status.remaining() {
            0 => None,
            _ => Some(Server::open(dir, options, settings, observer)?),
        };
        output.tidy(obsolete_rows)?;
        Ok(Self { server, spool, output, partial, stamper, status })
    }

    /// The model, unless every line has its row already.
    pub fn model(&self) -> Option<&Model> {
        self.server.as_ref().map(Server::model)
    }

    /// What earlier runs have done.
    pub fn status(&self) -> &Status {
        &self.status
    }

    /// Answers the lines that have no row, and returns how far it came.
    ///
    /// `watch` is called ten times a second. If it breaks, work stops within a layer, and the tokens
    /// of the unfinished replies are saved. Lines [remain](Status::remaining) then, and also if the
    /// engine has [failed](Status::failed) on some.
    pub fn run(self, mut watch: impl FnMut(&Status) -> ControlFlow<()>) -> Result<Status, Error> {
        let Self { server, spool, mut output, partial, stamper, mut status } = self;
        if let Some(server) = server {
            status = run::run(server, spool, &mut output, &partial, &stamper, status, &mut watch)?;
        }
        // An input without lines is more likely a pipe that has failed than a batch that is complete.
        if status.remaining() == 0 && status.lines > 0 {
            partial.delete();
        }
        Ok(status)
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("status", &self.status).finish_non_exhaustive()
    }
}
