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
    /// Int16 multiply-adds a second, unless the kernels for a prompt's attention use floats instead.
    pub int16: Option<f64>,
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
    /// [`Limits::int16`].
    Int16,
}

impl Limit {
    /// Its name in reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Int8 => "int8",
            Self::Float => "f32",
            Self::Int16 => "int16",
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
        // A phase with two kinds of products is named after the kind that takes longer.
        let narrow = work.int16_multiply_adds as f64 / self.int16.unwrap_or(rate);
        let others = work.multiply_adds.saturating_sub(work.int16_multiply_adds) as f64 / rate;
        let multipliers =
            if self.int16.is_some() && narrow > others { Limit::Int16 } else { multipliers };
        let (reading, multiplying) = (work.bytes as f64 / self.memory, narrow + others);
        let (limit, least) = if reading > multiplying {
            (Limit::Memory, reading)
        } else {
            (multipliers, multiplying)
        };
        (work.multiply_adds > 0).then(|| (limit, least / work.time.as_secs_f64()))
    }
}

impl Model {
    /// Measures the limits, in a few seconds. Meanwhile it holds a few experts beyond the budget.
    pub fn measure_limits(&self) -> Result<Limits> {
        let (disk, cpu) = (self.measure_disk(DISK_TIME)?, self.measure_cores()?);
        Ok(Limits {
            disk,
            memory: cpu.memory,
            int8: cpu.int8,
            int16: cpu.int16,
            float: cpu.float,
            precision: self.runtime.lock().precision,
        })
    }

    /// Measures [`Limits::disk`] for about this long.
    pub(super) fn measure_disk(&self, time: Duration) -> Result<f64> {
        let _bound = self.bind()?;
        let mut runtime = self.runtime.lock();
        runtime.cache.settle();
        let record = self.plan().record_bytes as usize;
        let files: Vec<_> = runtime.cache.source().files().map(|file| file.path()).collect();
        let readers = waste_io::default_readers(record).max(4);
        Ok(waste_io::measure_disk(&files, record, readers, time)?.gb_per_s() * 1e9)
    }

    /// Measures the limits of the memory bus and of the multipliers.
    pub(super) fn measure_cores(&self) -> Result<waste_kernels::Limits> {
        let _bound = self.bind()?;
        Ok(self.runtime.lock().engine.measure_limits(self.network.trunk.bytes()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_product_is_held_against_its_own_limit() {
        let share = |int16, int16_multiply_adds| {
            let precision = Precision::Fast;
            let limits =
                Limits { disk: 1.0, memory: 1.0, int8: 40.0, int16, float: 10.0, precision };
            let time = Duration::from_secs(16);
            limits.share(
                Phase::Attention,
                Work { time, bytes: 1, multiply_adds: 80, int16_multiply_adds },
            )
        };
        assert_eq!(share(Some(20.0), 0), Some((Limit::Float, 0.5)));
        assert_eq!(share(Some(20.0), 40), Some((Limit::Float, 0.375)));
        assert_eq!(share(Some(20.0), 80), Some((Limit::Int16, 0.25)));
        assert_eq!(share(None, 80), Some((Limit::Float, 0.5)));
    }
}
