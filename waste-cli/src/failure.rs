//! The errors that belong to the command itself rather than to a library.

use std::fmt::{self, Display};

use waste_model::format;

/// A reason to end a command early, other than a failure of the engine.
#[derive(Debug)]
pub enum EarlyExit {
    /// The command line, a variable or the input is unusable.
    Usage(String),
    /// The program that was reading standard output has closed the pipe.
    ClosedPipe,
    /// Ctrl-C ended the work, and the command has said so.
    Interrupted,
}

impl Display for EarlyExit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Usage(message) => message,
            Self::ClosedPipe => "standard output is closed",
            Self::Interrupted => "interrupted",
        })
    }
}

impl std::error::Error for EarlyExit {}

/// Makes the error for a mistake in the arguments or the input, which has exit code 2.
pub fn usage(message: impl Display) -> anyhow::Error {
    EarlyExit::Usage(message.to_string()).into()
}

pub fn is_cancelled(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(waste_model::Error::Cancelled))
        || matches!(error.downcast_ref(), Some(waste_convert::Error::Cancelled))
        || matches!(error.downcast_ref(), Some(format::Error::Cancelled))
}
