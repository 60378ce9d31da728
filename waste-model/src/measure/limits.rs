//! What the machine allows, as a yardstick for each phase of a pass.

use std::time::Duration;

use crate::{Model, Phase, Precision, Result, Work};

const DISK_TIME: Duration = Duration::from_millis(1500);

/// Rates that this machine reaches with a model's threads and kernels, each when doing nothing else.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// Bytes a second of whole experts, read from the banks in random order.
    pub disk: f64,
    /// Bytes a second, reading the trunk. A trunk that fits the CPU's caches overstates it.
    pub memory: f64,
    /// Int8 multiply-adds a second.
    pub int8: f64,
    /// `f32` multiply-adds a second.
    pub float: f64,
    precision: Precision,
}

/// What holds a phase back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Limit {
    /// [`Limits::memory`].
    Memory,
    /// [`Limits::int8`].
    Int8,
    /// [`Limits::float`].
    Float,
}

impl Limit {
    /// Its name in reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Int8 => "int8",
            Self::Float => "f32",
        }
    }
}

impl Limits {
    /// The limit that holds a phase's work back most, and the share of it that was reached.
    /// `None` for a phase that multiplies nothing.
    pub fn share(&self, phase: Phase, work: Work) -> Option<(Limit, f64)> {
        let (multipliers, rate) = match (self.precision, phase) {
            (Precision::Exact, _) | (_, Phase::Attention | Phase::Indexer | Phase::Routing) => {
                (Limit::Float, self.float)
            }
            _ => (Limit::Int8, self.int8),
        };
        let (reading, multiplying) =
            (work.bytes as f64 / self.memory, work.multiply_adds as f64 / rate);
        let (limit, least) = if reading > multiplying {
            (Limit::Memory, reading)
        } else {
            (multipliers, multiplying)
        };
        (work.multiply_adds > 0).then(|| (limit, least / work.time.as_secs_f64()))
    }
}

impl Model {
    /// Measures the limits, in about two seconds. Meanwhile it holds a few experts beyond the budget.
    pub fn measure_limits(&self) -> Result<Limits> {
        let _bound = self.bind()?;
        let mut runtime = self.runtime.lock();
        runtime.cache.settle();
        let record = self.plan().record_bytes as usize;
        let files: Vec<_> = runtime.cache.source().files().map(|file| file.path()).collect();
        let readers = waste_io::default_readers(record).max(4);
        let disk = waste_io::measure_disk(&files, record, readers, DISK_TIME)?.gb_per_s() * 1e9;
        let cpu = runtime.engine.measure_limits(self.network.trunk.bytes());
        Ok(Limits {
            disk,
            memory: cpu.memory,
            int8: cpu.int8,
            float: cpu.float,
            precision: runtime.precision,
        })
    }
}
