//! A log of the routers' choices.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use crate::Route;

/// Appends a line per position and layer: those two, the experts, their weights, and the experts
/// predicted for the next layer, or -1. It is for passes over one session.
#[derive(Debug)]
pub struct RouteLog {
    file: BufWriter<File>,
    /// By position. A prediction is reported with the layer that it is for, so a line waits for it.
    waiting: BTreeMap<usize, Line>,
    outcome: io::Result<()>,
}

#[derive(Debug)]
struct Line {
    layer: usize,
    experts: usize,
    start: String,
}

impl RouteLog {
    /// Opens a file to append to, and creates it if need be.
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        let file = BufWriter::new(File::options().append(true).create(true).open(path)?);
        Ok(Self { file, waiting: BTreeMap::new(), outcome: Ok(()) })
    }

    /// Takes what an [`Observer`](crate::Observer) is told.
    pub fn add(&mut self, route: &Route) {
        let mut start = format!("{} {}", route.position, route.layer);
        start.extend(route.experts.iter().map(|expert| format!(" {expert}")));
        start.extend(route.weights.iter().map(|weight| format!(" {weight:.6}")));
        let line = Line { layer: route.layer, experts: route.experts.len(), start };
        if let Some(earlier) = self.waiting.insert(route.position, line) {
            let follows = earlier.layer + 1 == route.layer;
            self.write(&earlier, if follows { route.predicted } else { &[] });
        }
    }

    /// Ends a pass, whose last layer has no prediction to wait for.
    pub fn end_pass(&mut self) {
        for line in std::mem::take(&mut self.waiting).into_values() {
            self.write(&line, &[]);
        }
    }

    /// Ends a pass too, and reports any failure to write since the last call.
    pub fn flush(&mut self) -> io::Result<()> {
        self.end_pass();
        std::mem::replace(&mut self.outcome, Ok(())).and(self.file.flush())
    }

    fn write(&mut self, line: &Line, predicted: &[u32]) {
        let guess = |rank| format!(" {}", predicted.get(rank).map_or(-1, |&id| i64::from(id)));
        let guesses: String = (0..line.experts).map(guess).collect();
        if self.outcome.is_ok() {
            self.outcome = writeln!(self.file, "{}{guesses}", line.start);
        }
    }
}
