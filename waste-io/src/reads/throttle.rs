//! A limit on the rate of reads, which all reader threads share.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

/// Times reads as a drive of a fixed speed would serve them, one after another. Like such a drive, it
/// gains nothing from having been idle.
#[derive(Debug)]
pub(super) struct Throttle {
    bytes_per_second: f64,
    /// When the last read that has been booked is due.
    free_at: Mutex<Duration>,
}

impl Throttle {
    /// There is none for a rate of 0.
    pub fn new(bytes_per_second: u64) -> Option<Self> {
        let (rate, free_at) = (bytes_per_second as f64, Mutex::default());
        (bytes_per_second > 0).then_some(Self { bytes_per_second: rate, free_at })
    }

    /// Books a read of `bytes` that starts `now`, and gives the time before which it must not end.
    pub fn book(&self, bytes: usize, now: Duration) -> Duration {
        let mut free_at = self.free_at.lock().unwrap_or_else(PoisonError::into_inner);
        *free_at =
            now.max(*free_at) + Duration::from_secs_f64(bytes as f64 / self.bytes_per_second);
        *free_at
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_queue_up_and_idle_time_is_not_saved() {
        let throttle = Throttle::new(1000).unwrap();
        let due = |bytes, now| throttle.book(bytes, Duration::from_millis(now)).as_millis();
        assert_eq!([due(500, 0), due(500, 0), due(250, 700)], [500, 1000, 1250]);
        assert_eq!([due(250, 9000), due(2000, 9000)], [9250, 11_250]);
        assert!(Throttle::new(0).is_none());
    }
}
