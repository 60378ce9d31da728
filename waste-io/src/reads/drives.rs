//! Sharing reads between drives that hold the same bytes.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::throttle::Throttle;

/// A drive's speed is a moving average. Each new read multiplies the weight of the earlier ones by
/// this.
const SPEED_DECAY: f64 = 0.95;
/// A drive that has been skipped for this many reads is given one, in case it has become faster.
const REMEASURE_AFTER: u32 = 512;
/// Drive 0 is dropped after this many failures. One damaged record is no reason to lose its speed.
const MAX_PRIMARY_FAILURES: u32 = 3;

/// Balances reads between mirrored drives. Each read goes to the drive that should finish it first,
/// going by the speeds seen so far.
///
/// Drive 0 holds everything. It is the last resort, even after it has failed.
#[derive(Debug)]
pub struct Drives {
    created: Instant,
    states: Mutex<DriveStates>,
    throttle: Option<Throttle>,
}

impl Drives {
    /// Balances `count` drives, or one if `count` is 0. Nothing is known of their speeds yet.
    pub fn new(count: usize) -> Self {
        let states = DriveStates(vec![DriveState::default(); count.max(1)]);
        Self { created: Instant::now(), states: Mutex::new(states), throttle: None }
    }

    /// Has all reads together deliver at most this many bytes a second. 0 is no limit.
    #[must_use]
    pub fn limited(self, bytes_per_second: u64) -> Self {
        Self { throttle: Throttle::new(bytes_per_second), ..self }
    }

    /// Reads `bytes` bytes by calling `attempt` with the number of a drive for which `holds` is
    /// true. If that fails, it tries another drive.
    ///
    /// A mirror is dropped at its first failure, and drive 0 at its third. `on_loss` is called once
    /// for each drive that is dropped.
    ///
    /// # Errors
    ///
    /// Returns the error of drive 0 when no other drive is left.
    pub fn read<E>(
        &self,
        bytes: usize,
        holds: impl Fn(usize) -> bool,
        attempt: impl FnMut(usize) -> Result<(), E>,
        on_loss: impl Fn(usize, E),
    ) -> Result<(), E> {
        let book = |throttle: &Throttle| throttle.book(bytes, self.created.elapsed());
        let due = self.throttle.as_ref().map(book);
        self.read_at_once(bytes, holds, attempt, on_loss)?;
        // The wait comes last, so that the drives' speeds are measured without it.
        if let Some(due) = due {
            std::thread::sleep(due.saturating_sub(self.created.elapsed()));
        }
        Ok(())
    }

    fn read_at_once<E>(
        &self,
        bytes: usize,
        holds: impl Fn(usize) -> bool,
        mut attempt: impl FnMut(usize) -> Result<(), E>,
        on_loss: impl Fn(usize, E),
    ) -> Result<(), E> {
        let mut has_primary_failed = false;
        loop {
            let is_usable = |drive| holds(drive) && !(drive == 0 && has_primary_failed);
            let drive = self.lock().start(bytes, &is_usable, self.created.elapsed());
            let result = attempt(drive);
            let mut states = self.lock();
            states.0[drive].finish(bytes, result.is_ok(), self.created.elapsed());
            let Err(error) = result else { return Ok(()) };
            if drive == 0 && states.holders(&holds).all(|other| other == 0) {
                return Err(error);
            }
            has_primary_failed |= drive == 0;
            let state = &mut states.0[drive];
            state.failures = state.failures.saturating_add(1);
            let is_lost = drive > 0 || state.failures >= MAX_PRIMARY_FAILURES;
            if is_lost && !std::mem::replace(&mut state.is_dropped, true) {
                drop(states);
                on_loss(drive, error);
            }
        }
    }

    /// Drops a drive that has had reads in flight for `timeout` without finishing any, and returns
    /// its number. Drive 0 is kept if it is the only one left.
    pub fn drop_silent(&self, timeout: Duration) -> Option<usize> {
        let (mut states, now) = (self.lock(), self.created.elapsed());
        let is_silent =
            |state: &DriveState| state.pending > 0 && now.saturating_sub(state.since) >= timeout;
        let drive = states.holders(&|_| true).find(|&drive| is_silent(&states.0[drive]))?;
        states.holders(&|_| true).nth(1).or((drive > 0).then_some(0))?;
        states.0[drive].is_dropped = true;
        Some(drive)
    }

    fn lock(&self) -> MutexGuard<'_, DriveStates> {
        self.states.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The queue and the measured speed of one drive.
#[derive(Clone, Debug, Default)]
struct DriveState {
    /// The bytes of its reads in flight.
    pending: usize,
    /// The bytes that it has delivered lately. `busy` has the seconds that it took for them.
    delivered: f64,
    busy: f64,
    /// When it last finished a read, or got one while it was idle.
    since: Duration,
    /// How many reads that it could have served have gone to other drives since its last one.
    skipped: u32,
    failures: u32,
    is_dropped: bool,
}

impl DriveState {
    /// The seconds until it would have delivered `bytes` more.
    fn delay(&self, bytes: usize) -> f64 {
        let is_unknown = self.delivered == 0.0 || self.skipped > REMEASURE_AFTER;
        match (is_unknown, self.pending) {
            (true, 0) => 0.0,
            // Until its first read ends it counts as very slow. Of two such drives, the one with
            // the shorter queue wins.
            (true, pending) => pending as f64,
            (false, pending) => (pending + bytes) as f64 * self.busy / self.delivered,
        }
    }

    fn finish(&mut self, bytes: usize, is_good: bool, now: Duration) {
        self.pending -= bytes;
        let busy = now.saturating_sub(std::mem::replace(&mut self.since, now));
        if is_good {
            self.delivered = self.delivered * SPEED_DECAY + bytes as f64;
            self.busy = self.busy * SPEED_DECAY + busy.as_secs_f64();
        }
    }
}

#[derive(Debug)]
struct DriveStates(Vec<DriveState>);

impl DriveStates {
    fn holders(&self, holds: &impl Fn(usize) -> bool) -> impl Iterator<Item = usize> {
        (0..self.0.len()).filter(move |&drive| !self.0[drive].is_dropped && holds(drive))
    }

    /// Chooses the drive for a read, and adds the read to its queue.
    fn start(&mut self, bytes: usize, holds: &impl Fn(usize) -> bool, now: Duration) -> usize {
        let delay = |drive: &usize| self.0[*drive].delay(bytes);
        let best = self.holders(holds).min_by(|a, b| delay(a).total_cmp(&delay(b))).unwrap_or(0);
        for (drive, state) in self.0.iter_mut().enumerate() {
            state.skipped = state.skipped.saturating_add(holds(drive).into());
        }
        let state = &mut self.0[best];
        if state.pending == 0 {
            state.since = now;
        }
        if std::mem::take(&mut state.skipped) > REMEASURE_AFTER {
            (state.delivered, state.busy) = (0.0, 0.0);
        }
        state.pending += bytes;
        best
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    /// Simulates six readers on drives that each do one read at a time, and returns the reads per
    /// second. After every 16 reads all of them are waited for, as at the end of a layer.
    fn simulate(states: &mut DriveStates, rates: &[f64], clock: &mut f64) -> f64 {
        let (start, mut free_at, mut in_flight) = (*clock, vec![0.0f64; rates.len()], Vec::new());
        for _ in 0..200 {
            let mut left = 16;
            while left > 0 || !in_flight.is_empty() {
                if left > 0 && in_flight.len() < 6 {
                    let drive = states.start(1 << 20, &|_| true, Duration::from_secs_f64(*clock));
                    free_at[drive] = free_at[drive].max(*clock) + rates[drive].recip();
                    in_flight.push((free_at[drive], drive));
                    in_flight.sort_by(|a, b| b.0.total_cmp(&a.0));
                    left -= 1;
                } else if let Some((end, drive)) = in_flight.pop() {
                    *clock = end;
                    states.0[drive].finish(1 << 20, true, Duration::from_secs_f64(end));
                }
            }
        }
        200.0 * 16.0 / (*clock - start)
    }

    #[test]
    fn drives_add_up_and_are_followed_when_their_speeds_change() {
        let (mut states, mut clock) = (DriveStates(vec![DriveState::default(); 2]), 0.0);
        for rates in [[100.0, 100.0], [300.0, 100.0], [100.0, 250.0], [500.0, 5.0], [90.0, 700.0]] {
            simulate(&mut states, &rates, &mut clock);
            let share = simulate(&mut states, &rates, &mut clock) / (rates[0] + rates[1]);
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
