//! Settings that belong to the whole process. The other crates never change them on their own, so
//! a program that wants them calls these functions when it starts.

use std::io;

use super::sys;

/// Raises the soft limit on open files to `wanted`, or as near to it as the system allows. A limit
/// that is already higher stays as it is.
///
/// macOS starts a process with a limit of 256, and a model holds a file open for each layer on each
/// drive. A program that calls `select` should ask for 1,024 at most, since that call cannot take a
/// higher descriptor. Windows has no such limit, so this does nothing there.
pub fn raise_open_file_limit(wanted: u64) -> io::Result<()> {
    sys::raise_open_file_limit(wanted)
}

/// Asks Windows to run this process at full speed even when it has no window in the foreground.
///
/// Windows may otherwise lower its clock rate and keep it on the efficiency cores. This does
/// nothing on other systems.
pub fn disable_power_throttling() -> io::Result<()> {
    sys::disable_power_throttling()
}
