//! Reads that run ahead of the encoder and arrive in order.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::thread;

use super::SourceFiles;
use crate::progress::{POLL_INTERVAL, Reporter};
use crate::{Error, Result};

/// Runs a list of reads on background threads, and delivers their results in order. Reader `r` of
/// `n` takes every `n`th job from the `r`th on.
///
/// The threads are not joined, because one may be stuck on a dead connection. They write nothing,
/// and end once this value is dropped.
pub(crate) struct Prefetch<T> {
    queues: Vec<Receiver<Result<T>>>,
    taken: usize,
}

impl<T: Send + 'static> Prefetch<T> {
    /// Starts reading, with about `ahead` results held at most, and at least one per reader.
    pub fn start<J: Send + Sync + 'static>(
        files: &Arc<SourceFiles>,
        jobs: Vec<J>,
        ahead: usize,
        read: fn(&SourceFiles, &J) -> Result<T>,
    ) -> Result<Self> {
        let (readers, jobs) = (files.readers().min(jobs.len()), Arc::new(jobs));
        let mut queues = Vec::new();
        for reader in 0..readers {
            let (sender, queue) = sync_channel((ahead / readers).saturating_sub(1));
            let (files, jobs) = (files.clone(), jobs.clone());
            let work = move || {
                for job in jobs[reader..].iter().step_by(readers) {
                    let result = read(&files, job);
                    let failed = result.is_err();
                    if sender.send(result).is_err() || failed {
                        break;
                    }
                }
            };
            let thread = thread::Builder::new().name("waste-source".into()).spawn(work);
            thread.map_err(|cause| Error::Thread(cause.to_string()))?;
            queues.push(queue);
        }
        Ok(Self { queues, taken: 0 })
    }

    /// Does one read in a way that can be cancelled.
    pub fn one(
        files: &Arc<SourceFiles>,
        read: impl Fn(&SourceFiles) -> Result<T> + Send + Sync + 'static,
        reporter: &mut Reporter,
    ) -> Result<T> {
        Self::start(files, vec![read], 1, |files, read| read(files))?.next(reporter)
    }

    /// The result of the next job.
    pub fn next(&mut self, reporter: &mut Reporter) -> Result<T> {
        let queue = &self.queues[self.taken % self.queues.len()];
        self.taken += 1;
        loop {
            match queue.recv_timeout(POLL_INTERVAL) {
                Ok(result) => return result,
                Err(RecvTimeoutError::Timeout) => reporter.report()?,
                Err(RecvTimeoutError::Disconnected) => panic!("a reader ended before its last job"),
            }
        }
    }
}
