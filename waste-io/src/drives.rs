//! Sharing reads between drives that hold the same bytes.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// The share of a drive's record that each of its reads leaves standing.
const MEMORY: f64 = 0.95;
/// A drive that has had nothing to do for this many reads gets one, in case it has become faster.
const NEGLECT: u32 = 512;
/// The failures after which drive 0 is dropped. One damaged record is no reason to lose its speed.
const OWN_FAILURES: u32 = 3;

/// Sends each read to the drive that will have done it first, going by the speeds seen so far.
///
/// Drive 0 holds everything. It is the last resort, even after it has failed.
#[derive(Debug)]
pub struct Drives {
    born: Instant,
    loads: Mutex<Loads>,
}

impl Drives {
    /// `count` drives, from 1, of which nothing is known yet.
    pub fn new(count: usize) -> Self {
        let loads = Loads(vec![Load::default(); count.max(1)]);
        Self { born: Instant::now(), loads: Mutex::new(loads) }
    }

    /// Calls `attempt` with the number of a drive that `holds` these `bytes`, and if that fails with
    /// another. A drive that fails is dropped, drive 0 at its third failure, which `on_loss` hears of once.
    ///
    /// # Errors
    ///
    /// That of drive 0, when no other is left.
    pub fn read<E>(
        &self,
        bytes: usize,
        holds: impl Fn(usize) -> bool,
        mut attempt: impl FnMut(usize) -> Result<(), E>,
        on_loss: impl Fn(usize, E),
    ) -> Result<(), E> {
        let mut has_own_failed = false;
        loop {
            let is_fit = |drive| holds(drive) && !(drive == 0 && has_own_failed);
            let drive = self.lock().start(bytes, &is_fit, self.born.elapsed());
            let result = attempt(drive);
            let mut loads = self.lock();
            loads.0[drive].finish(bytes, result.is_ok(), self.born.elapsed());
            let Err(error) = result else { return Ok(()) };
            if drive == 0 && loads.holders(&holds).all(|other| other == 0) {
                return Err(error);
            }
            has_own_failed |= drive == 0;
            let load = &mut loads.0[drive];
            load.failures = load.failures.saturating_add(1);
            let is_lost = drive > 0 || load.failures >= OWN_FAILURES;
            if is_lost && !std::mem::replace(&mut load.is_dropped, true) {
                drop(loads);
                on_loss(drive, error);
            }
        }
    }

    /// Drops and names a drive that has owed an answer for `patience`, unless it is the only one.
    pub fn drop_silent(&self, patience: Duration) -> Option<usize> {
        let (mut loads, now) = (self.lock(), self.born.elapsed());
        let is_silent =
            |load: &Load| load.pending > 0 && now.saturating_sub(load.since) >= patience;
        let drive = loads.holders(&|_| true).find(|&drive| is_silent(&loads.0[drive]))?;
        loads.holders(&|_| true).nth(1).or((drive > 0).then_some(0))?;
        loads.0[drive].is_dropped = true;
        Some(drive)
    }

    fn lock(&self) -> MutexGuard<'_, Loads> {
        self.loads.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Clone, Debug, Default)]
struct Load {
    /// The bytes of its reads in flight.
    pending: usize,
    /// What it has lately delivered, and the seconds that it was busy with that.
    delivered: f64,
    busy: f64,
    /// When it last answered or got busy.
    since: Duration,
    /// The reads that it could have had since its last.
    passed_over: u32,
    failures: u32,
    is_dropped: bool,
}

impl Load {
    /// The seconds until it would have delivered `bytes` more.
    fn delay(&self, bytes: usize) -> f64 {
        let is_unknown = self.delivered == 0.0 || self.passed_over > NEGLECT;
        match (is_unknown, self.pending) {
            (true, 0) => 0.0,
            // Until its first answer it counts as very slow, but less so with a shorter queue.
            (true, pending) => pending as f64,
            (false, pending) => (pending + bytes) as f64 * self.busy / self.delivered,
        }
    }

    fn finish(&mut self, bytes: usize, is_good: bool, now: Duration) {
        self.pending -= bytes;
        let busy = now.saturating_sub(std::mem::replace(&mut self.since, now));
        if is_good {
            self.delivered = self.delivered * MEMORY + bytes as f64;
            self.busy = self.busy * MEMORY + busy.as_secs_f64();
        }
    }
}

#[derive(Debug)]
struct Loads(Vec<Load>);

impl Loads {
    fn holders(&self, holds: &impl Fn(usize) -> bool) -> impl Iterator<Item = usize> {
        (0..self.0.len()).filter(move |&drive| !self.0[drive].is_dropped && holds(drive))
    }

    fn start(&mut self, bytes: usize, holds: &impl Fn(usize) -> bool, now: Duration) -> usize {
        let delay = |drive: &usize| self.0[*drive].delay(bytes);
        let best = self.holders(holds).min_by(|a, b| delay(a).total_cmp(&delay(b))).unwrap_or(0);
        for (drive, load) in self.0.iter_mut().enumerate() {
            load.passed_over = load.passed_over.saturating_add(holds(drive).into());
        }
        let load = &mut self.0[best];
        if load.pending == 0 {
            load.since = now;
        }
        if std::mem::take(&mut load.passed_over) > NEGLECT {
            (load.delivered, load.busy) = (0.0, 0.0);
        }
        load.pending += bytes;
        best
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    /// The reads a second that six readers get from drives that each do one at a time, in simulated
    /// time. After every 16 all are waited for, as at the end of a layer.
    fn simulate(loads: &mut Loads, rates: &[f64], clock: &mut f64) -> f64 {
        let (start, mut free_at, mut flights) = (*clock, vec![0.0f64; rates.len()], Vec::new());
        for _ in 0..200 {
            let mut left = 16;
            while left > 0 || !flights.is_empty() {
                if left > 0 && flights.len() < 6 {
                    let drive = loads.start(1 << 20, &|_| true, Duration::from_secs_f64(*clock));
                    free_at[drive] = free_at[drive].max(*clock) + rates[drive].recip();
                    flights.push((free_at[drive], drive));
                    flights.sort_by(|a, b| b.0.total_cmp(&a.0));
                    left -= 1;
                } else if let Some((end, drive)) = flights.pop() {
                    *clock = end;
                    loads.0[drive].finish(1 << 20, true, Duration::from_secs_f64(end));
                }
            }
        }
        200.0 * 16.0 / (*clock - start)
    }

    #[test]
    fn drives_add_up_and_are_followed_when_their_speeds_change() {
        let (mut loads, mut clock) = (Loads(vec![Load::default(); 2]), 0.0);
        for rates in [[100.0, 100.0], [300.0, 100.0], [100.0, 250.0], [500.0, 5.0], [90.0, 700.0]] {
            simulate(&mut loads, &rates, &mut clock);
            let share = simulate(&mut loads, &rates, &mut clock) / (rates[0] + rates[1]);
            assert!(share >= 0.85, "{rates:?}: {share}");
        }
    }

    #[test]
    fn a_failed_drive_is_reported_once_and_the_first_is_the_last_resort() {
        let (drives, lost) = (Drives::new(3), RefCell::new(Vec::new()));
        let read = |holders: usize, works: &dyn Fn(usize) -> bool| {
            let attempt = |drive| if works(drive) { Ok(()) } else { Err(drive) };
            drives.read(
                1,
                |drive| drive < holders,
                attempt,
                |drive, _| lost.borrow_mut().push(drive),
            )
        };
        assert_eq!((read(1, &|_| false), lost.take()), (Err(0), vec![]));
        for _ in 0..10 {
            assert_eq!(read(3, &|drive| drive == 2), Ok(()));
        }
        assert_eq!(lost.take(), [1, 0]);
        assert_eq!(read(2, &|drive| drive == 0), Ok(()));
        assert_eq!((read(3, &|_| false), lost.take()), (Err(0), vec![2]));
    }

    #[test]
    fn only_a_drive_that_owes_an_answer_is_dropped_as_silent() {
        let drives = Drives::new(2);
        assert_eq!(drives.drop_silent(Duration::ZERO), None);
        drives.lock().start(1, &|drive| drive == 1, Duration::ZERO);
        assert_eq!(drives.drop_silent(Duration::MAX), None);
        assert_eq!(drives.drop_silent(Duration::ZERO), Some(1));
        assert_eq!(drives.lock().start(1, &|_| true, Duration::ZERO), 0);
        assert_eq!(drives.drop_silent(Duration::ZERO), None);
    }
}
