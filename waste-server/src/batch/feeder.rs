//! The thread that prepares the lines in the spool, and keeps the scheduler's queue full of them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use serde_json::Value;
use tokio::sync::mpsc::Sender;

use super::Error;
use super::estimate::Work;
use super::partial::PartialReplies;
use super::routes::{Route, Routes};
use super::row::Fault;
use super::slips::Misspellings;
use super::spool::{Entry, Spool};
use super::stamp::Stamper;
use crate::api::{ApiError, ErrorKind};
use crate::http;
use crate::memory::Purpose;
use crate::prepare::{Grammar, GrammarSource, PreparedRequest};
use crate::protocols::{Conventions, WholeEncoder};
use crate::scheduler::{EventStream, RequestQueue};
use crate::shared::Shared;

/// What a reply holds besides its request: its entry, its channel, its task and its encoder.
const REPLY_OVERHEAD_BYTES: usize = 8 << 10;
/// Prepared requests wait this long for more, so that the first pass is not over a single prompt.
const GATHERING_TIME: Duration = Duration::from_millis(500);

/// What becomes of a line.
pub(super) enum Fed {
    Queued(Box<Queued>, EventStream),
    NotQueued(Entry, Setback),
}

/// Why a line gets no answer.
pub(super) enum Setback {
    /// The line is at fault, and gets an error row.
    Refused(Fault),
    /// The engine has failed, and the line gets no row.
    Failed(String),
    /// The batch is stopping.
    Stopped,
}

impl Setback {
    pub fn of(error: ApiError, conventions: Conventions) -> Self {
        match error.kind {
            ErrorKind::Engine | ErrorKind::QueueFull => Self::Failed(error.message),
            ErrorKind::Unavailable => Self::Stopped,
            _ => Self::Refused(Fault::of_request(&error, conventions)),
        }
    }
}

/// A line that the scheduler has.
pub(super) struct Queued {
    pub entry: Entry,
    pub encoder: WholeEncoder,
    pub conventions: Conventions,
    pub work: Work,
    /// It goes back to the feeder once the line is over.
    pub share: Share,
}

/// What requests take of the limits on reading ahead.
#[derive(Clone, Copy, Default)]
pub(super) struct Share {
    replies: usize,
    bytes: usize,
}

/// Takes lines from the spool to the scheduler, as far ahead as the queue has room.
pub(super) struct Feeder<'a> {
    pub shared: &'a Arc<Shared>,
    pub queue: Arc<RequestQueue>,
    pub partial: &'a PartialReplies,
    pub stamper: &'a Stamper,
    pub fed: Sender<Fed>,
    /// The shares of the lines that are over. It closes when the batch stops.
    pub returned: Receiver<Share>,
    pub taken: Share,
    /// The requests that are prepared, and not yet queued.
    pub gathered: Vec<(Box<Queued>, PreparedRequest)>,
}

impl Feeder<'_> {
    /// Feeds all lines, unless the batch stops first.
    pub fn run(mut self, mut spool: Spool) -> Result<(), Error> {
        let (routes, shared, mut flushed) = (Routes::new(), self.shared, Instant::now());
        let make_room = |len| shared.request_memory.cover(Purpose::Reading, len);
        let mut misspellings = Misspellings::default();
        while !self.fed.is_closed()
            && let Some((entry, text)) = spool.next(make_room)?
        {
            let prepare = || match entry.fault.clone() {
                Some(fault) => Err(Setback::Refused(fault)),
                None => self.prepare(&routes, text, |json| misspellings.warn_of(json, entry.line)),
            };
            let panicked = |_| Err(Setback::Failed("checking the request failed".into()));
            match catch_unwind(AssertUnwindSafe(prepare)).unwrap_or_else(panicked) {
                Ok((route, request, encoder)) => self.gather(entry, route, request, encoder),
                Err(setback) => drop(self.fed.blocking_send(Fed::NotQueued(entry, setback))),
            }
            if flushed.elapsed() >= GATHERING_TIME {
                self.flush();
                flushed = Instant::now();
            }
        }
        self.flush();
        Ok(())
    }

    fn prepare<'r>(
        &mut self,
        routes: &'r Routes,
        text: Vec<u8>,
        inspect: impl FnMut(&Value),
    ) -> Result<(&'r Route, PreparedRequest, WholeEncoder), Setback> {
        let (route, body) = routes.find(self.shared, text, inspect).map_err(Setback::Refused)?;
        let setback = |error| Setback::of(error, route.conventions);
        let (mut request, grammar, encoder) = route.prepare(self.shared, body).map_err(setback)?;
        if let Some(source) = grammar {
            request.grammar = self.compile(&source, request.replies()).map_err(setback)?;
        }
        Ok((route, request, encoder))
    }

    /// Compiles a grammar, once those in the queue have left it the memory.
    fn compile(
        &mut self,
        source: &GrammarSource,
        replies: usize,
    ) -> Result<Option<Grammar>, ApiError> {
        // A grammar gives back its memory only when its replies start.
        self.flush();
        let shared = self.shared;
        let values = source.texts().iter().map(|text| http::count_values(text.as_bytes())).sum();
        shared.request_memory.cover(Purpose::Compiling, shared.limits.compiling_bytes(values));
        while !shared.is_stopping.load(SeqCst) {
            match Grammar::compile(shared, source, replies) {
                Err(error) if error.kind == ErrorKind::QueueFull => {}
                compiled => return compiled,
            }
        }
        Err(ApiError::stopping())
    }

    /// Waits until the queue has room for a request, and adds it to those that are queued next.
    fn gather(
        &mut self,
        entry: Entry,
        route: &Route,
        mut request: PreparedRequest,
        encoder: WholeEncoder,
    ) {
        let replies = request.replies();
        let bytes = request.bytes() + request.response_bytes() + replies * REPLY_OVERHEAD_BYTES;
        let share = Share { replies, bytes };
        if !self.take(share) {
            return;
        }
        let digest = self.stamper.reply_digest(&entry);
        let log = self.partial.begin(entry.line, digest, &request, self.shared.vocab());
        let work = Work::of(&request, log.clone());
        request.token_log = Some(log);
        let queued = Queued { entry, encoder, conventions: route.conventions, work, share };
        self.gathered.push((queued.into(), request));
    }

    /// Takes a share of the limits, unless the batch stops first. A request that is alone always fits.
    fn take(&mut self, share: Share) -> bool {
        let (limits, memory) = (&self.shared.limits, &self.shared.request_memory);
        let for_responses = limits.bytes(Purpose::Responses);
        let fits = |taken: Share| {
            let has_slots = taken.replies + share.replies <= limits.queue_slots;
            let has_memory =
                taken.bytes + share.bytes <= limits.bytes(Purpose::Queue) + for_responses;
            taken.replies == 0 || (has_slots && has_memory)
        };
        while !self.returned.is_empty() || !fits(self.taken) {
            if self.returned.is_empty() {
                self.flush();
            }
            let Ok(returned) = self.returned.recv() else { return false };
            self.taken.replies -= returned.replies;
            self.taken.bytes -= returned.bytes;
        }
        self.taken.replies += share.replies;
        self.taken.bytes += share.bytes;
        // No response waits for a client here, so the two purposes share their memory.
        let bytes = self.taken.bytes;
        memory.cover(Purpose::Queue, bytes.saturating_sub(memory.covered(Purpose::Responses)));
        memory.cover(Purpose::Responses, bytes.saturating_sub(memory.covered(Purpose::Queue)));
        true
    }

    /// Queues the requests that have been gathered, all at once.
    fn flush(&mut self) {
        let submit =
            |(queued, request)| Some(Fed::Queued(queued, self.queue.submit(request).ok()?));
        let submitted: Vec<_> = self.gathered.drain(..).map_while(submit).collect();
        for fed in submitted {
            // If the batch has stopped, dropping the events cancels their work.
            let _ = self.fed.blocking_send(fed);
        }
    }
}
