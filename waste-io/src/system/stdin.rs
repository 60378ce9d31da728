//! Looking at standard input without reading it.

use std::fs::File;
use std::io::{self, IsTerminal, Seek};

use super::sys;

/// Whether standard input is a pipe or a file with bytes that have not been read.
///
/// It does not wait for a pipe that is open and empty, and it consumes nothing, so a script may
/// share its input between several commands. A terminal never counts.
pub fn stdin_has_data() -> bool {
    !io::stdin().is_terminal() && sys::stdin_has_data()
}

/// Whether `file` is a regular file whose position is before its end.
pub(crate) fn is_unfinished_file(mut file: &File) -> bool {
    file.metadata().is_ok_and(|found| {
        found.is_file() && file.stream_position().is_ok_and(|position| position < found.len())
    })
}
