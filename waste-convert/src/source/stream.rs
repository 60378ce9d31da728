//! The weights that a conversion needs, read ahead of the encoder and delivered in order.

use std::sync::Arc;

use super::{Prefetch, SourceFiles, Span, Weights, total_bytes};
use crate::Result;
use crate::progress::Reporter;

/// How far reading runs ahead of encoding.
const READ_AHEAD_BYTES: u64 = 256 << 20;
/// Spans are fetched together in batches of at most this size.
const BATCH_BYTES: u64 = 24 << 20;
/// A small model gets smaller batches, so that it has this many and keeps all connections busy.
const MIN_BATCHES: u64 = 64;

/// Reads a list of spans in the background.
pub(crate) struct WeightStream {
    batches: Prefetch<Vec<Weights>>,
    current: std::vec::IntoIter<Weights>,
}

impl WeightStream {
    pub fn start(files: &Arc<SourceFiles>, reads: Vec<Span>) -> Result<Self> {
        let batches = batch(reads);
        let largest = batches.iter().map(|batch| total_bytes(batch)).max().unwrap_or(1);
        let ahead = (READ_AHEAD_BYTES / largest).min(1024) as usize;
        let batches =
            Prefetch::start(files, batches, ahead, |files, batch| Span::read_all(files, batch))?;
        Ok(Self { batches, current: Vec::new().into_iter() })
    }

    /// The weights of the next span in the list.
    pub fn next(&mut self, reporter: &mut Reporter) -> Result<Weights> {
        loop {
            match self.current.next() {
                Some(weights) => return Ok(weights),
                None => self.current = self.batches.next(reporter)?.into_iter(),
            }
        }
    }
}

/// Cuts a list of reads into runs that are fetched together.
fn batch(reads: Vec<Span>) -> Vec<Vec<Span>> {
    let limit = BATCH_BYTES.min(total_bytes(&reads) / MIN_BATCHES);
    let (mut batches, mut filled) = (Vec::<Vec<Span>>::new(), 0);
    for span in reads {
        filled += span.bytes();
        match batches.last_mut() {
            Some(batch) if filled <= limit || span.shares_previous_read() => batch.push(span),
            _ => {
                filled = span.bytes();
                batches.push(vec![span]);
            }
        }
    }
    batches
}
