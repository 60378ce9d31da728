//! The errors that belong to the command itself rather than to a library.

use std::fmt::{self, Display};

use waste_model::{Model, format};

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

/// Adds to the refusal of a prompt that is too long what would make it fit. Other errors stay as they are.
pub fn with_advice(error: anyhow::Error, model: &Model) -> anyhow::Error {
    match error.downcast_ref() {
        Some(waste_model::Error::ContextFull { needed, room, context, .. }) => {
            anyhow::anyhow!("{error:#}; {}", model.context_advice(context - room + needed))
        }
        _ => error,
    }
}

pub fn is_cancelled(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(waste_model::Error::Cancelled))
        || matches!(error.downcast_ref(), Some(waste_convert::Error::Cancelled))
        || matches!(error.downcast_ref(), Some(format::Error::Cancelled))
}
