//! Errors to messages and exit codes.

use std::fmt::{self, Display};
use std::process::ExitCode;

use waste_model::format;

use crate::interrupt;
use crate::output::notice;

/// The exit code of a conversion that has done its share of a container that is not whole.
const UNFINISHED: u8 = 3;

/// The ways to end that are not a failure of the engine.
#[derive(Debug)]
pub enum Ending {
    /// The command line, a variable or the input is unusable.
    Usage(String),
    /// The reader of standard output has left.
    ClosedPipe,
    /// Ctrl-C ended the work, and the command has said so.
    Interrupted,
}

impl Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Usage(message) => message,
            Self::ClosedPipe => "standard output is closed",
            Self::Interrupted => "interrupted",
        })
    }
}

impl std::error::Error for Ending {}

pub fn usage(message: impl Display) -> anyhow::Error {
    Ending::Usage(message.to_string()).into()
}

pub fn is_cancelled(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(waste_model::Error::Cancelled))
        || matches!(error.downcast_ref(), Some(waste_convert::Error::Cancelled))
        || matches!(error.downcast_ref(), Some(format::Error::Cancelled))
}

/// Prints `error`, and gives its exit code.
pub fn report(error: &anyhow::Error) -> ExitCode {
    let code = match error.downcast_ref() {
        Some(Ending::ClosedPipe) => return ExitCode::SUCCESS,
        Some(Ending::Interrupted) => return interrupt::EXIT_CODE.into(),
        Some(Ending::Usage(_)) => 2,
        None if is_cancelled(error) => interrupt::EXIT_CODE,
        None => match error.downcast_ref() {
            Some(waste_convert::Error::Usage(_)) => 2,
            Some(waste_convert::Error::Unfinished { .. }) => UNFINISHED,
            _ => 1,
        },
    };
    let hint = match error.downcast_ref() {
        Some(waste_model::Error::ContextFull { .. }) => "; --ctx sets the context",
        Some(waste_model::Error::Budget { .. }) => {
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
