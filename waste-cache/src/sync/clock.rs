//! Simulated time, and the scheduler that keeps it.
//!
//! Shuttle has no time: its timed waits never time out, and its `sleep` only switches threads. Here
//! a sleeping thread sets an alarm, and time jumps to the first alarm once no thread can run.
//! Threads whose alarms ring together race like any others.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use shuttle::scheduler::{PctScheduler, RandomScheduler, Schedule, Scheduler, Task, TaskId};
use shuttle::{Config, MaxSteps, Runner};

const SEED: u64 = 1;
/// How many schedules each scheduler tries, unless `WASTE_SCHEDULES` says otherwise.
const SCHEDULES: usize = 200;
/// A PCT schedule runs threads by priority, and changes priorities one time fewer than this.
const PCT_DEPTH: usize = 8;

struct Alarm {
    task: TaskId,
    at: Duration,
}

// Shuttle runs all threads of a test on one system thread, so they share these.
thread_local! {
    static NOW: Cell<Duration> = const { Cell::new(Duration::ZERO) };
    static ALARMS: RefCell<Vec<Alarm>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone, Copy)]
pub(crate) struct Instant(Duration);

impl Instant {
    pub fn now() -> Self {
        Self(NOW.get())
    }

    pub fn elapsed(&self) -> Duration {
        NOW.get() - self.0
    }
}

/// Lets simulated time pass. Even a zero span lets other threads run.
pub(crate) fn sleep(span: Duration) {
    sleep_until_alarm(span);
}

/// Sleeps until [`wake`] is called or `span` has passed.
///
/// # Panics
/// If only the timeout can end the wait. The cache often recovers from a lost wake-up that way, so
/// shuttle would see no deadlock, but a user would have waited for half a minute.
pub(super) fn await_wake(span: Duration) {
    let in_vain = sleep_until_alarm(span) && ALARMS.with_borrow(Vec::is_empty);
    assert!(!in_vain || std::thread::panicking(), "lost wake-up: a timeout with no read running");
}

/// Makes a task's alarm ring now, if it has one.
pub(super) fn wake(task: TaskId) {
    ALARMS.with_borrow_mut(|alarms| {
        alarms.iter_mut().filter(|alarm| alarm.task == task).for_each(|alarm| alarm.at = NOW.get());
    });
}

/// Sleeps, and says whether time had to jump for this alarm because no thread could run.
fn sleep_until_alarm(span: Duration) -> bool {
    let task = shuttle::current::me();
    ALARMS.with_borrow_mut(|alarms| alarms.push(Alarm { task, at: NOW.get() + span }));
    shuttle::thread::sleep(span);
    ALARMS.with_borrow_mut(|alarms| {
        let mine = alarms.iter().position(|alarm| alarm.task == task).expect("it was set above");
        let at = alarms.swap_remove(mine).at;
        at > NOW.replace(at)
    })
}

/// Offers a scheduler only the threads that are due first.
struct Timed<S>(S);

impl<S: Scheduler> Scheduler for Timed<S> {
    fn new_execution(&mut self) -> Option<Schedule> {
        NOW.set(Duration::ZERO);
        ALARMS.take();
        self.0.new_execution()
    }

    fn next_task(&mut self, tasks: &[&Task], last: Option<TaskId>, yields: bool) -> Option<TaskId> {
        let due: Vec<_> = ALARMS.with_borrow(|alarms| {
            let time = |task: &Task| {
                let alarm = alarms.iter().find(|alarm| alarm.task == task.id());
                alarm.map_or(NOW.get(), |alarm| alarm.at)
            };
            let first = tasks.iter().map(|task| time(task)).min();
            tasks.iter().copied().filter(|task| Some(time(task)) == first).collect()
        });
        self.0.next_task(&due, last, yields)
    }

    fn next_u64(&mut self) -> u64 {
        self.0.next_u64()
    }
}

/// Runs `scenario` under uniformly random schedules, which switch often, and under PCT's, which
/// hold one thread back for long. `SHUTTLE_RANDOM_SEED` replaces the seed.
pub(crate) fn explore(scenario: fn()) {
    let count = std::env::var("WASTE_SCHEDULES")
        .map_or(SCHEDULES, |count| count.parse().expect("WASTE_SCHEDULES is a number"));
    let mut config = Config::new();
    // A wait that never ends keeps timing out, so it shows as too many steps.
    config.max_steps = MaxSteps::FailAfter(50_000);
    Runner::new(Timed(RandomScheduler::new_from_seed(SEED, count)), config.clone()).run(scenario);
    Runner::new(Timed(PctScheduler::new_from_seed(SEED, PCT_DEPTH, count)), config).run(scenario);
}
