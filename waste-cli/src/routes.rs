//! The file of `WASTE_DUMP_ROUTE`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use waste_model::Route;

/// Appends a line per position and layer: those two, the experts, their weights, and the experts
/// predicted for the next layer, or -1.
pub struct RouteDump {
    path: PathBuf,
    file: BufWriter<File>,
    /// By position. A prediction is reported with the layer that it is for, so a line waits for it.
    waiting: BTreeMap<usize, Line>,
    outcome: io::Result<()>,
}

struct Line {
    layer: usize,
    experts: usize,
    start: String,
}

impl RouteDump {
    pub fn open(path: PathBuf) -> Result<Self> {
        let file = File::options().append(true).create(true).open(&path);
        let file = file.with_context(|| format!("WASTE_DUMP_ROUTE: {}", path.display()))?;
        Ok(Self { path, file: BufWriter::new(file), waiting: BTreeMap::new(), outcome: Ok(()) })
    }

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

    /// Writes the lines of the last layer.
    pub fn end_pass(&mut self) {
        for line in std::mem::take(&mut self.waiting).into_values() {
            self.write(&line, &[]);
        }
    }

    pub fn flush(&mut self) -> Result<()> {
        self.end_pass();
        let outcome = std::mem::replace(&mut self.outcome, Ok(())).and(self.file.flush());
        outcome.with_context(|| format!("WASTE_DUMP_ROUTE: {}", self.path.display()))
    }

    fn write(&mut self, line: &Line, predicted: &[u32]) {
        let guess = |rank| format!(" {}", predicted.get(rank).map_or(-1, |&id| i64::from(id)));
        let guesses: String = (0..line.experts).map(guess).collect();
        if self.outcome.is_ok() {
            self.outcome = writeln!(self.file, "{}{guesses}", line.start);
        }
    }
}
