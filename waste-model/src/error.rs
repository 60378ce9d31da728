//! What can go wrong when opening or running a model.

use std::path::PathBuf;

use waste_io::{format_size_down, format_size_up};

/// A failure. Each message names the file, option or expert, and includes the cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The container is missing, damaged or of an unsupported model.
    #[error(transparent)]
    Format(#[from] waste_format::Error),
    /// The system refused a read, memory, a thread or a CPU.
    #[error(transparent)]
    Io(#[from] waste_io::Error),
    /// The tokenizer is missing or damaged, or refused a text.
    #[error(transparent)]
    Tokenizer(#[from] waste_tokenizer::Error),
    /// The hotlist could not be saved.
    #[error(transparent)]
    Hotlist(#[from] waste_cache::HotlistError),
    /// The model has a kind of layer or storage that the format describes and this engine lacks.
    #[error("this version cannot run the model's {part}, {kind}")]
    #[non_exhaustive]
    Unsupported {
        /// The part of the model.
        part: &'static str,
        /// The name of its kind.
        kind: String,
    },
    /// An option is out of range.
    #[error("{name}: {reason}")]
    #[non_exhaustive]
    Option {
        /// The option.
        name: &'static str,
        /// What is wrong with its value.
        reason: String,
    },
    /// The budget is below the model's floor.
    #[error(
        "a RAM budget of {} is below this model's floor of {} ({floor} bytes) at a context of {context}",
        format_size_down(*budget), format_size_up(*floor)
    )]
    #[non_exhaustive]
    Budget {
        /// The budget in bytes.
        budget: u64,
        /// The least budget that would do.
        floor: u64,
        /// The context that the floor is for.
        context: usize,
        /// Whether that is the floor with a [streamed trunk](crate::Options::stream_trunk) already.
        may_stream: bool,
    },
    /// No budget was given, and the machine has less RAM free than the model's floor.
    #[error(
        "this model needs {} of RAM at a context of {context}, and only {} is available",
        format_size_up(*floor), format_size_down(*available)
    )]
    #[non_exhaustive]
    NotEnoughRam {
        /// The free RAM in bytes.
        available: u64,
        /// The least that the model runs in.
        floor: u64,
        /// The context that the floor is for.
        context: usize,
    },
    /// The system refused memory that is within the budget, as under a limit on address space.
    #[error("the system refuses the memory for {what}")]
    #[non_exhaustive]
    OutOfMemory {
        /// What the memory is for.
        what: String,
    },
    /// Another process has the container open [exclusively](crate::Options::exclusive).
    #[error("{}: another process has this container open exclusively", path.display())]
    #[non_exhaustive]
    Busy {
        /// The container.
        path: PathBuf,
    },
    /// An expert could not be read, or is damaged.
    #[error("{}: expert {expert} of layer {layer}: {reason}", path.display())]
    #[non_exhaustive]
    Expert {
        /// Its bank.
        path: PathBuf,
        /// Its layer.
        layer: usize,
        /// Its number in the layer.
        expert: u32,
        /// What went wrong.
        reason: String,
    },
    /// A row of an n-gram table could not be read, or is damaged.
    #[error("{}: row {row}: {reason}", path.display())]
    #[non_exhaustive]
    TableRow {
        /// The table's file.
        path: PathBuf,
        /// The number of the row.
        row: u64,
        /// What went wrong.
        reason: String,
    },
    /// A trunk tensor holds a NaN or an infinity.
    #[error("{}: {tensor} holds a value that is not finite", path.display())]
    #[non_exhaustive]
    Tensor {
        /// The trunk.
        path: PathBuf,
        /// The tensor's name.
        tensor: String,
    },
    /// The arithmetic gave a NaN or an infinity, which sound weights never do.
    #[error("{}: layer {layer} gave a value that is not finite; its weights are damaged", path.display())]
    #[non_exhaustive]
    NotFinite {
        /// The container.
        path: PathBuf,
        /// The first layer that did. The output head counts as one past the last.
        layer: usize,
    },
    /// A file of weights was written to while the model was open, and cannot be shown to hold the
    /// same weights as before.
    #[error("{}: overwritten while the model was open; open the model again", path.display())]
    #[non_exhaustive]
    Overwritten {
        /// The file.
        path: PathBuf,
    },
    /// There are no tokens to run.
    #[error("the prompt is empty")]
    EmptyPrompt,
    /// A conversation cannot be changed as asked, and is as it was.
    #[error("{reason}")]
    #[non_exhaustive]
    Edit {
        /// What stands in the way.
        reason: &'static str,
    },
    /// A token id is outside the vocabulary.
    #[error("token id {id} is outside the vocabulary of {vocab}")]
    #[non_exhaustive]
    UnknownToken {
        /// The id.
        id: u32,
        /// The number of ids.
        vocab: usize,
    },
    /// The tokens do not fit in what is left of the context.
    #[error(
        "the prompt needs at least {needed} positions, and the context of {context} has {room} left"
    )]
    #[non_exhaustive]
    ContextFull {
        /// The positions asked for. A text that is far too long is not counted to its end.
        needed: usize,
        /// The positions left.
        room: usize,
        /// The size of the context.
        context: usize,
    },
    /// A session was given to another model than the one that made it.
    #[error("the session belongs to another model")]
    ForeignSession,
    /// An observer asked to stop.
    #[error("cancelled")]
    Cancelled,
    /// A setting of sampling is out of range.
    #[error(transparent)]
    Sampling(#[from] crate::SamplingError),
    /// A file or folder of saved state cannot be read or written.
    #[error("{}: {reason}", path.display())]
    #[non_exhaustive]
    State {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// A session file is damaged, of other weights or too long for the context.
    #[error("{}: cannot load this session: {reason}", path.display())]
    #[non_exhaustive]
    Session {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// The model takes no images.
    #[error("{reason}")]
    #[non_exhaustive]
    NoVision {
        /// Why not.
        reason: &'static str,
    },
    /// An image, or the settings for images, cannot be used.
    #[error("{}{reason}", path.as_ref().map_or(String::new(), |path| format!("{}: ", path.display())))]
    #[non_exhaustive]
    Image {
        /// The file, if there is one.
        path: Option<PathBuf>,
        /// What is wrong.
        reason: String,
    },
    /// A grammar is malformed, too complex, or has no way to go on.
    #[error("the grammar cannot be enforced: {reason}")]
    #[non_exhaustive]
    Grammar {
        /// What is wrong with it.
        reason: String,
    },
    /// A text to score does not fill one window.
    #[error("the text has {tokens} tokens, fewer than one window of {window}")]
    #[non_exhaustive]
    TextTooShort {
        /// The tokens of the text.
        tokens: usize,
        /// The tokens of a window.
        window: usize,
    },
    /// Two models cannot be compared, since their tokens differ.
    #[error("{} has another vocabulary than {}", base.display(), model.display())]
    #[non_exhaustive]
    OtherVocabulary {
        /// The container that is measured.
        model: PathBuf,
        /// The container that it is measured against.
        base: PathBuf,
    },
}

#[cfg(feature = "grammar")]
impl From<waste_sample::GrammarError> for Error {
    fn from(error: waste_sample::GrammarError) -> Self {
        Self::Grammar { reason: error.reason }
    }
}

impl Error {
    /// Refuses a `kind` of block or storage that a newer `waste-format` describes, by its name.
    pub(crate) fn unsupported(part: &'static str, kind: &dyn std::fmt::Debug) -> Self {
        let kind = format!("{kind:?}").chars().take_while(char::is_ascii_alphanumeric).collect();
        Self::Unsupported { part, kind }
    }
}

/// What the system said, for an error that is to name the file in its own way.
pub(crate) fn io_cause(error: waste_format::Error) -> std::io::Error {
    match error {
        waste_format::Error::Io { cause, .. } => cause,
        other => std::io::Error::other(other),
    }
}

/// The result of this crate's operations.
pub type Result<T, E = Error> = std::result::Result<T, E>;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_names_the_variant_without_its_fields() {
        let kind = waste_format::model::Activation::Situ { beta: 1.0, linear_beta: None };
        let message = Error::unsupported("activation", &kind).to_string();
        assert_eq!(message, "this version cannot run the model's activation, Situ");
    }
}
