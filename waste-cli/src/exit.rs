//! Turns the error that ends a command into a message and an exit code.

use std::process::ExitCode;

use crate::failure::{EarlyExit, is_cancelled};
use crate::interrupt;
use crate::output::notice;

/// The exit code of a conversion that did its share of a container which still lacks other parts.
const UNFINISHED: u8 = 3;
/// The exit code of a complete batch that has error rows.
const BAD_LINES: u8 = 4;

/// Prints `error`, and returns its exit code.
pub fn report(error: &anyhow::Error) -> ExitCode {
    let code = match error.downcast_ref() {
        Some(EarlyExit::ClosedPipe) => return ExitCode::SUCCESS,
        Some(EarlyExit::Interrupted) => return interrupt::EXIT_CODE.into(),
        Some(EarlyExit::Usage(_)) => 2,
        Some(EarlyExit::BadLines(_)) => BAD_LINES,
        None if is_cancelled(error) => interrupt::EXIT_CODE,
        None => match error.downcast_ref() {
            Some(waste_convert::Error::Usage(_)) => 2,
            Some(waste_convert::Error::Unfinished { .. }) => UNFINISHED,
            _ => 1,
        },
    };
    let hint = match error.downcast_ref() {
        Some(waste_model::Error::ContextFull { .. }) => "; --ctx sets the context",
        Some(waste_model::Error::Budget { may_stream: false, .. }) => {
            "; --stream-trunk allows the streaming floor of `waste plan`"
        }
        Some(waste_model::Error::OutOfMemory { .. }) => "; a lower --ctx or --budget needs less",
        _ if code == UNFINISHED => "; a later run adds the rest",
        _ if matches!(error.downcast_ref(), Some(waste_convert::Error::Occupied { .. })) => {
            "; --replace discards it"
        }
        _ => "",
    };
    notice(format_args!("waste: {error:#}{hint}"));
    code.into()
}
