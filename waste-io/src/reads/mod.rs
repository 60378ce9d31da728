//! Reading files fast: direct reads, reader threads, read-ahead and mirrored drives.

pub(crate) mod benchmark;
pub(crate) mod drives;
pub(crate) mod file;
pub(crate) mod pool;
pub(crate) mod queue;
pub(crate) mod ring;
pub(crate) mod stamp;
pub(crate) mod throttle;
pub(crate) mod window;

/// A timeout is waited out in this many steps. Counting steps instead of reading a clock means
/// that a process which was suspended does not wake to find its reads overdue.
const TIMEOUT_STEPS: u32 = 4;
