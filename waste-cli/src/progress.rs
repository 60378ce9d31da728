//! Draws the progress bar on standard error, if that is a terminal. There is one bar at a time.

use std::io::{self, IsTerminal};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};

pub static VISIBLE: LazyLock<bool> = LazyLock::new(|| io::stderr().is_terminal());
static BAR: Mutex<Option<ProgressBar>> = Mutex::new(None);

/// What the numbers of a bar count.
#[derive(Clone, Copy)]
pub enum Unit {
    Bytes,
    /// Bytes of a download or a conversion, which are shown in powers of 1,000.
    DiskBytes,
    Steps,
    /// Steps that differ in length, with the caller's own estimate of the time left.
    Estimated(Option<Duration>),
}

/// Draws or moves the bar. Its rate leaves out the first `done`, which is the work of earlier runs.
pub fn show(label: &str, unit: Unit, done: u64, total: u64) {
    if !*VISIBLE {
        return;
    }
    let mut current = bar();
    if let Some(stale) = current.take_if(|bar| bar.length() != Some(total)) {
        stale.finish_and_clear();
    }
    let bar = current.get_or_insert_with(|| {
        let template = match unit {
            Unit::Bytes => "{msg} [{wide_bar}] {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left",
            Unit::DiskBytes => {
                "{msg} [{wide_bar}] {decimal_bytes}/{decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left"
            }
            Unit::Steps => "{msg} [{wide_bar}] {percent}%, {eta} left",
            Unit::Estimated(_) => "{msg} [{wide_bar}] {percent}%{prefix}",
        };
        let style = ProgressStyle::with_template(template).expect("a valid template");
        let bar = ProgressBar::new(total).with_style(style.progress_chars("=> "));
        let bar = bar.with_message(label.to_owned()).with_position(done);
        bar.reset_eta();
        bar
    });
    bar.set_position(done);
    bar.set_message(label.to_owned());
    if let Unit::Estimated(left) = unit {
        bar.set_prefix(time_left(left));
    }
}

/// The end of a line of progress.
pub fn time_left(left: Option<Duration>) -> String {
    left.map_or_else(String::new, |left| format!(", {} left", HumanDuration(left)))
}

/// Removes the bar, so that other output can use its line.
pub fn clear() {
    if let Some(bar) = bar().take() {
        bar.finish_and_clear();
    }
}

fn bar() -> MutexGuard<'static, Option<ProgressBar>> {
    BAR.lock().unwrap_or_else(PoisonError::into_inner)
}
