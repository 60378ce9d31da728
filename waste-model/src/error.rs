//! What can go wrong when opening or running a model.

use std::path::PathBuf;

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
    Option {
        /// The option.
        name: &'static str,
        /// What is wrong with its value.
        reason: String,
    },
    /// The budget is below the model's floor.
    #[error(
        "a RAM budget of {} is below this model's floor of {} ({floor} bytes) at a context of {context}",
        size(*budget), size(*floor)
    )]
    Budget {
        /// The budget in bytes.
        budget: u64,
        /// The least budget that would do.
        floor: u64,
        /// The context that the floor is for.
        context: usize,
    },
    /// No budget was given, and the machine has less RAM free than the model's floor.
    #[error(
        "this model needs {} of RAM at a context of {context}, and only {} is available",
        size(*floor), size(*available)
    )]
    NotEnoughRam {
        /// The free RAM in bytes.
        available: u64,
        /// The least that the model runs in.
        floor: u64,
        /// The context that the floor is for.
        context: usize,
    },
    /// An expert could not be read, or is damaged.
    #[error("{}: expert {expert} of layer {layer}: {reason}", path.display())]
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
    /// A trunk tensor holds a NaN or an infinity.
    #[error("{}: {tensor} holds a value that is not finite", path.display())]
    Tensor {
        /// The trunk.
        path: PathBuf,
        /// The tensor's name.
        tensor: String,
    },
    /// The arithmetic gave a NaN or an infinity, which sound weights never do.
    #[error("{}: layer {layer} gave a value that is not finite; its weights are damaged", path.display())]
    NotFinite {
        /// The container.
        path: PathBuf,
        /// The first layer that did. The output head counts as one past the last.
        layer: usize,
    },
    /// There are no tokens to run.
    #[error("the prompt is empty")]
    EmptyPrompt,
    /// A token id is outside the vocabulary.
    #[error("token id {id} is outside the vocabulary of {vocab}")]
    UnknownToken {
        /// The id.
        id: u32,
        /// The number of ids.
        vocab: usize,
    },
    /// The tokens do not fit in what is left of the context.
    #[error("the prompt needs {needed} positions, and the context of {context} has {room} left")]
    ContextFull {
        /// The positions asked for.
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
    /// A text to score does not fill one window.
    #[error("the text has {tokens} tokens, fewer than one window of {window}")]
    TextTooShort {
        /// The tokens of the text.
        tokens: usize,
        /// The tokens of a window.
        window: usize,
    },
    /// Two models cannot be compared, since their tokens differ.
    #[error("{} has another vocabulary than {}", base.display(), model.display())]
    OtherVocabulary {
        /// The container that is measured.
        model: PathBuf,
        /// The container that it is measured against.
        base: PathBuf,
    },
}

/// The result of this crate's operations.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A size for messages, in binary units.
pub(crate) fn size(bytes: u64) -> String {
    match bytes {
        ..0x10_0000 => format!("{bytes} bytes"),
        0x10_0000..0x4000_0000 => format!("{:.1} MB", bytes as f64 / f64::from(1 << 20)),
        _ => format!("{:.2} GB", bytes as f64 / f64::from(1 << 30)),
    }
}
