//! The errors that belong to the command itself rather than to a library.

use std::fmt::{self, Display};

use waste_model::{ContextAdvice, Model, format};

/// A prompt with this many tokens more than the context is far too long, and may not be counted to its end.
pub const MARGIN_TOKENS: usize = 1 << 14;
/// A context that is advised also has room for a reply of this many tokens.
const REPLY_TOKENS: usize = 1024;

/// A reason to end a command early, other than a failure of the engine.
#[derive(Debug)]
pub enum EarlyExit {
    /// The command line, a variable or the input is unusable.
    Usage(String),
    /// The program that was reading standard output has closed the pipe.
    ClosedPipe,
    /// Ctrl-C ended the work, and the command has said so.
    Interrupted,
    /// A batch is complete, and some of its lines have error rows.
    BadLines(String),
}

impl Display for EarlyExit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Usage(message) | Self::BadLines(message) => message,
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
            anyhow::anyhow!("{error:#}; {}", advice_for(model, context - room + needed))
        }
        _ => error,
    }
}

/// What would make room for a sequence of at least so many `positions`.
pub fn advice_for(model: &Model, positions: usize) -> String {
    let advice = model.context_advice(positions);
    if positions > model.plan().ctx + MARGIN_TOKENS {
        return advice.to_string();
    }
    with_context(advice, positions, |positions| Some(model.context_advice(positions)))
}

/// The text of `advice` for a sequence of just so many `positions`, with a value if it is to set `--ctx`.
pub fn with_context(
    advice: ContextAdvice,
    positions: usize,
    advise: impl FnOnce(usize) -> Option<ContextAdvice>,
) -> String {
    if advice != ContextAdvice::SetContext {
        return advice.to_string();
    }
    let context = match advise(positions + REPLY_TOKENS) {
        Some(ContextAdvice::TrainedLimit { positions, .. }) => positions,
        _ => positions + REPLY_TOKENS,
    };
    format!("{advice}, and {context} would hold it")
}

pub fn is_cancelled(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(waste_model::Error::Cancelled))
        || matches!(error.downcast_ref(), Some(waste_convert::Error::Cancelled))
        || matches!(error.downcast_ref(), Some(format::Error::Cancelled))
}
