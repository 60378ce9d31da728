//! Handles Ctrl-C. It cancels work that can be cancelled, and at any other time ends the process.

use std::io;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};

use signal_hook::{consts, flag};

use crate::output::notice;

/// What a shell reports for a process that SIGINT has ended.
pub const EXIT_CODE: u8 = 130;

const IDLE: u8 = 0;
const WORKING: u8 = 1;
const STOPPING: u8 = 2;

static STATE: AtomicU8 = AtomicU8::new(IDLE);
static IS_IDLE: LazyLock<Arc<AtomicBool>> = LazyLock::new(|| Arc::new(true.into()));
static IS_TERMINATED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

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

/// Makes a write past the limit on the size of files fail, where it would end the process without a word.
#[cfg(unix)]
pub fn survive_file_size_limit() -> io::Result<()> {
    flag::register(consts::SIGXFSZ, Arc::default()).map(drop)
}

/// Makes SIGTERM, and the closing of the terminal, stop work as Ctrl-C does, so that it can be saved.
pub fn stop_before_termination() -> io::Result<()> {
    let signals = std::iter::once(consts::SIGTERM);
    #[cfg(unix)]
    let signals = signals.chain((!may_ignore_hangups()).then_some(consts::SIGHUP));
    for signal in signals {
        flag::register_conditional_default(signal, IS_IDLE.clone())?;
        flag::register(signal, IS_TERMINATED.clone())?;
    }
    Ok(())
}

/// Whether SIGHUP may be ignored, as it has to stay under `nohup`. Only Linux tells that without unsafe
/// code. Elsewhere a terminal shows that it is not, since `nohup` takes both outputs away from one.
#[cfg(unix)]
fn may_ignore_hangups() -> bool {
    use std::io::IsTerminal;

    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    match mask.and_then(|mask| u128::from_str_radix(mask.trim(), 16).ok()) {
        Some(ignored) => ignored & (1 << (consts::SIGHUP - 1)) != 0,
        None => !io::stdout().is_terminal() && !io::stderr().is_terminal(),
    }
}

pub fn is_terminated() -> bool {
    IS_TERMINATED.load(SeqCst)
}

/// Runs `work`, which polls [`check`]. A second Ctrl-C during it still ends the process.
pub fn allow<T>(work: impl FnOnce() -> T) -> T {
    STATE.store(WORKING, SeqCst);
    IS_IDLE.store(false, SeqCst);
    let result = work();
    IS_IDLE.store(true, SeqCst);
    STATE.store(IDLE, SeqCst);
    result
}

/// Breaks if the user has asked to stop.
pub fn check() -> ControlFlow<()> {
    let is_stopping = STATE.load(SeqCst) == STOPPING || is_terminated();
    if is_stopping { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
}
