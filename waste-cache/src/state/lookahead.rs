//! Learns which ranks of a prediction are worth a read.

use std::time::Duration;

use crate::options::MAX_LOOKAHEAD;

/// The precision that a guess needs on an idle disk, where a wrong one costs only a little memory
/// bandwidth and a cold slot.
const MIN_PRECISION_IDLE: f64 = 0.3;
/// The precision that a guess needs on a saturated disk. A guess that is half read when the router
/// chooses saves half a read if it is right, and delays the real reads by as much if it is wrong. A
/// precision of one half therefore only breaks even.
const MIN_PRECISION_BUSY: f64 = 0.6;
/// The load from which a disk counts as having no idle time to fill.
const SATURATED: f64 = 0.9;
/// The number of recent outcomes that a precision reflects.
const RECENT_OUTCOMES: f64 = 64.0;
/// The span over which the disk's load is averaged.
const LOAD_SPAN: Duration = Duration::from_millis(100);

/// How often the guesses of one rank have been right.
#[derive(Clone, Copy)]
struct Rank {
    precision: f64,
    outcomes: f64,
}

/// The precision of each rank of a prediction, and how busy the disk is.
pub(crate) struct Lookahead {
    ranks: [Rank; MAX_LOOKAHEAD],
    /// The share of recent time in which a read was running.
    load: f64,
    /// The cache's age and the disk's busy time at the last sample.
    sampled: (Duration, Duration),
}

impl Lookahead {
    pub fn new() -> Self {
        // The prior is high enough that every rank is tried, and weak enough that a few outcomes
        // overturn it.
        let prior = Rank { precision: 0.75, outcomes: 2.0 };
        Self { ranks: [prior; _], load: 0.0, sampled: Default::default() }
    }

    /// Records the outcome of a guess that was not resident, whether or not it was read. Resident
    /// experts are the popular ones, and would flatter the precision of those that cost a read.
    pub fn learn(&mut self, rank: usize, right: bool) {
        let rank = &mut self.ranks[rank];
        rank.outcomes = (rank.outcomes + 1.0).min(RECENT_OUTCOMES);
        rank.precision += (f64::from(u8::from(right)) - rank.precision) / rank.outcomes;
    }

    pub fn sample_load(&mut self, age: Duration, busy: Duration) {
        let span = age.saturating_sub(self.sampled.0);
        if span >= LOAD_SPAN {
            let load = busy.saturating_sub(self.sampled.1).div_duration_f64(span).min(1.0);
            self.load = self.load.midpoint(load);
            self.sampled = (age, busy);
        }
    }

    pub fn has_idle_time(&self) -> bool {
        self.load < SATURATED
    }

    pub fn precision(&self, rank: usize) -> f64 {
        self.ranks[rank].precision
    }

    pub fn is_worth_reading(&self, rank: usize) -> bool {
        self.precision(rank)
            >= MIN_PRECISION_IDLE + (MIN_PRECISION_BUSY - MIN_PRECISION_IDLE) * self.load
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_doubtful_rank_pays_only_while_the_disk_is_idle() {
        let mut lookahead = Lookahead::new();
        for turn in 0..500 {
            lookahead.learn(0, turn % 10 != 0);
            lookahead.learn(1, turn % 5 < 2);
            lookahead.learn(2, turn % 10 == 0);
        }
        assert_eq!([0, 1, 2].map(|rank| lookahead.is_worth_reading(rank)), [true, true, false]);
        assert!(lookahead.has_idle_time());
        for second in (1..5).map(Duration::from_secs) {
            lookahead.sample_load(second, second);
        }
        assert_eq!([0, 1, 2].map(|rank| lookahead.is_worth_reading(rank)), [true, false, false]);
        assert!(!lookahead.has_idle_time());
    }
}
