//! A source whose reads fail and stall at random, and which remembers what it did.

use std::panic::resume_unwind;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use super::pick;
use crate::Source;
use crate::state::TIMEOUT_STEPS;
use crate::sync::sleep;

pub const RECORD_BYTES: usize = 4;
pub const TIMEOUT: Duration = Duration::from_secs(120);
/// One step of the timeout. Stalls last whole steps, so that their ends race with the consumer's
/// waits.
pub const STEP: Duration = TIMEOUT.checked_div(TIMEOUT_STEPS).unwrap();
pub const LONGEST_STALL: u32 = 10 * TIMEOUT_STEPS;

/// A layer and an expert.
pub type ExpertId = (usize, u32);

/// How a read ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Good,
    Error,
    Panic,
}

/// How the disk behaves. Each read draws one of the outcomes, and one of the delays, which are in
/// steps of the timeout.
#[derive(Clone, Copy)]
pub struct Health {
    outcomes: &'static [Outcome],
    delays: &'static [u32],
}

impl Health {
    pub const HEALTHY: Self = Self { outcomes: &[Outcome::Good], delays: &[0] };
    pub const SLOW: Self = Self { delays: &[0, 1], ..Self::HEALTHY };
    pub const FAILING: Self = Self {
        outcomes: &[Outcome::Good, Outcome::Good, Outcome::Good, Outcome::Error, Outcome::Panic],
        ..Self::HEALTHY
    };
    /// Reads that are slow, that end just as they are given up, soon after, and long after.
    pub const STALLING: Self = Self {
        delays: &[
            0,
            0,
            0,
            0,
            0,
            1,
            TIMEOUT_STEPS + 1,
            TIMEOUT_STEPS + 2,
            2 * TIMEOUT_STEPS + 1,
            LONGEST_STALL,
        ],
        ..Self::HEALTHY
    };
    pub const DYING: Self = Self { delays: Self::STALLING.delays, ..Self::FAILING };
}

pub struct Log {
    pub health: Health,
    /// Reads that failed, or will, and that no error has named yet.
    pub failed: Vec<(ExpertId, Outcome)>,
    /// Reads that took at least the timeout, or will.
    pub stalled: Vec<ExpertId>,
}

/// Shuttle does not see this lock, so keeping the log orders no threads.
#[derive(Clone)]
pub struct Disk(Arc<Mutex<Log>>);

impl Disk {
    pub fn new(health: Health) -> Self {
        Self(Arc::new(Mutex::new(Log { health, failed: vec![], stalled: vec![] })))
    }

    pub fn log(&self) -> MutexGuard<'_, Log> {
        self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    /// Whether a cache or one of its readers still has its copy.
    pub fn is_held(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

/// Each half names the expert, so a record that two reads have written matches neither.
pub fn bytes((layer, expert): ExpertId) -> [u8; RECORD_BYTES] {
    [!(layer as u8), !(expert as u8), layer as u8, expert as u8]
}

impl Source for Disk {
    type Error = ExpertId;

    fn read(&self, layer: usize, expert: u32, record: &mut [u8]) -> Result<(), ExpertId> {
        let (name, health) = ((layer, expert), self.log().health);
        let (outcome, delay) = (pick(health.outcomes), STEP * pick(health.delays));
        let mut log = self.log();
        log.failed.extend((outcome != Outcome::Good).then_some((name, outcome)));
        log.stalled.extend((delay >= TIMEOUT).then_some(name));
        drop(log);

        record.fill(0xAA);
        record[..2].copy_from_slice(&bytes(name)[..2]);
        sleep(delay);
        match outcome {
            Outcome::Good => record[2..].copy_from_slice(&bytes(name)[2..]),
            Outcome::Error => return Err(name),
            // Unlike `panic!`, this skips the hook with which shuttle reports a failed test.
            Outcome::Panic => resume_unwind(Box::new("broken source")),
        }
        Ok(())
    }
}
