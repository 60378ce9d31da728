//! Measures how much of their combined speed two drives deliver. A throttle stands in for each.

use std::convert::Infallible;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use waste_io::{Drives, default_readers};

/// One expert of Kimi K3, and how many a layer reads before it waits for them all.
const RECORD: usize = 12_406_784;
const LAYER: usize = 16;
const LAYERS: usize = 40;

fn main() {
    for speeds in [[3.0, 3.0], [3.0, 1.0], [1.0, 2.5], [6.0, 0.9]] {
        let (drives, start) = (Drives::new(2), Instant::now());
        let free_at = speeds.map(|_| Mutex::new(start));
        let attempt = |drive: usize| {
            let mut free_at = free_at[drive].lock().unwrap();
            let time = Duration::from_secs_f64(RECORD as f64 / speeds[drive] / 1e9);
            let end = Instant::now().max(*free_at) + time;
            *free_at = end;
            drop(free_at);
            thread::sleep(end.saturating_duration_since(Instant::now()));
            Ok::<_, Infallible>(())
        };
        for _ in 0..LAYERS {
            let next = AtomicUsize::new(0);
            let reader = || {
                while next.fetch_add(1, Relaxed) < LAYER {
                    let Ok(()) = drives.read(RECORD, |_| true, attempt, |_, _| {});
                }
            };
            thread::scope(|scope| {
                (0..2 * default_readers(RECORD)).for_each(|_| drop(scope.spawn(reader)));
            });
        }
        let rate = (LAYERS * LAYER * RECORD) as f64 / 1e9 / start.elapsed().as_secs_f64();
        let share = 100.0 * rate / (speeds[0] + speeds[1]);
        println!("{speeds:?} GB/s: {rate:.2} GB/s, {share:.0}% of their sum");
    }
}
