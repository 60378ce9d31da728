//! Progress reports to the caller. Each report is also a chance to cancel.

use std::fmt;
use std::ops::ControlFlow;
use std::time::Duration;

use crate::{Error, Result};

/// How often a thread that waits calls the progress callback, so that it can be cancelled.
pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// What a conversion is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// Reading the checkpoint's headers and side files.
    Inspecting,
    /// Writing the trunk.
    Trunk,
    /// Fitting codebooks to a layer and encoding its experts.
    Experts {
        /// The layer's number, from 0.
        layer: usize,
        /// The number of layers in the model.
        layers: usize,
    },
    /// Fetching the files of a [`Download`](crate::Download).
    Downloading,
    /// The work is complete.
    Done,
    /// Writing the n-gram table of a layer.
    Table {
        /// The layer's number, from 0.
        layer: usize,
        /// The number of layers in the model.
        layers: usize,
    },
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Inspecting => f.write_str("reading headers"),
            Self::Trunk => f.write_str("trunk"),
            Self::Experts { layer, layers } => write!(f, "layer {} of {layers}", layer + 1),
            Self::Table { layer, layers } => {
                write!(f, "n-gram table of layer {} of {layers}", layer + 1)
            }
            Self::Downloading => f.write_str("downloading"),
            Self::Done => f.write_str("done"),
        }
    }
}

/// How far a conversion is, in bytes of the source's weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// What it is doing.
    pub stage: Stage,
    /// The bytes converted, including `resumed`.
    pub done: u64,
    /// The bytes that an earlier run converted, which a rate should leave out.
    pub resumed: u64,
    /// The total number of bytes. It is 0 while inspecting.
    pub total: u64,
}

impl Progress {
    /// The time that the rest will take at this run's pace, if the run has worked for `elapsed`. It is
    /// `None` until the run has finished any bytes.
    pub fn time_left(&self, elapsed: Duration) -> Option<Duration> {
        let (done, left) =
            (self.done.saturating_sub(self.resumed), self.total.saturating_sub(self.done));
        Duration::try_from_secs_f64(elapsed.as_secs_f64() * left as f64 / done as f64).ok()
    }
}

/// Holds the current progress, and passes it to the caller's callback.
pub(crate) struct Reporter<'a> {
    pub progress: Progress,
    callback: &'a mut dyn FnMut(&Progress) -> ControlFlow<()>,
}

impl<'a> Reporter<'a> {
    pub fn new(callback: &'a mut dyn FnMut(&Progress) -> ControlFlow<()>) -> Self {
        let progress = Progress { stage: Stage::Inspecting, done: 0, resumed: 0, total: 0 };
        Self { progress, callback }
    }

    /// Calls the callback, and fails with [`Error::Cancelled`] if that asks to stop.
    pub fn report(&mut self) -> Result<()> {
        (self.callback)(&self.progress).continue_value().ok_or(Error::Cancelled)
    }

    /// Runs a scan of the output, which may be cancelled whenever it calls back.
    pub fn during<T>(
        &mut self,
        scan: impl FnOnce(
            &mut dyn FnMut() -> ControlFlow<()>,
        ) -> std::result::Result<T, waste_format::Error>,
    ) -> Result<T> {
        scan(&mut || (self.callback)(&self.progress)).map_err(|error| match error {
            waste_format::Error::Cancelled => Error::Cancelled,
            other => other.into(),
        })
    }

    /// Counts more bytes as done, and reports.
    pub fn advance(&mut self, bytes: u64) -> Result<()> {
        self.progress.done += bytes;
        self.report()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_left_leaves_out_the_work_of_earlier_runs() {
        let left = |done| {
            let progress = Progress { stage: Stage::Trunk, done, resumed: 500, total: 1000 };
            progress.time_left(Duration::from_secs(10)).map(|time| time.as_secs())
        };
        assert_eq!([500, 600, 1000].map(left), [None, Some(40), Some(0)]);
    }
}
