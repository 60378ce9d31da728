//! Ctrl-C: a request to stop during work that can, and otherwise the end of the process.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

use crate::output::notice;

/// What a shell reports for a process that SIGINT has ended.
pub const EXIT_CODE: u8 = 130;

const IDLE: u8 = 0;
const WORKING: u8 = 1;
const STOPPING: u8 = 2;

static STATE: AtomicU8 = AtomicU8::new(IDLE);

pub fn install() {
    let on_signal = || {
        if STATE.compare_exchange(WORKING, STOPPING, SeqCst, SeqCst).is_err() {
            std::process::exit(EXIT_CODE.into());
        }
    };
    if let Err(error) = ctrlc::set_handler(on_signal) {
        notice(format_args!("warning: Ctrl-C will end the program at once: {error}"));
    }
}

/// Runs `work`, which polls [`check`]. A second Ctrl-C during it still ends the process.
pub fn allow<T>(work: impl FnOnce() -> T) -> T {
    STATE.store(WORKING, SeqCst);
    let result = work();
    STATE.store(IDLE, SeqCst);
    result
}

pub fn check() -> ControlFlow<()> {
    if STATE.load(SeqCst) == STOPPING { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
}
