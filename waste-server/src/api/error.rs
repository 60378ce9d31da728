//! Why a request is refused or fails.

use std::fmt::{self, Display};

use waste_model::ContextAdvice;

/// An error for a client. `http` gives it a status, and the client's protocol gives it a body.
#[derive(Clone, Debug)]
pub(crate) struct ApiError {
    pub kind: ErrorKind,
    pub message: String,
    /// The path of the field at fault, such as `messages[1].role`.
    pub param: Option<String>,
    /// The sizes of a prompt that does not fit the context.
    pub overflow: Option<Overflow>,
}

/// A prompt that leaves no room for a reply.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Overflow {
    /// The tokens that were counted. Counting stops early if the prompt is far too long.
    pub tokens: usize,
    /// Whether the whole prompt was counted.
    pub is_exact: bool,
    pub context: usize,
    pub remedy: Remedy,
}

/// What can be done about a prompt that is too long. It is displayed as a sentence.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Remedy {
    pub advice: ContextAdvice,
    /// Whether the advice is for the whole prompt, rather than for the part that was counted.
    pub is_exact: bool,
}

impl Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.advice {
            ContextAdvice::SetContext => write!(f, "Shorten it, or raise the server's --ctx."),
            advice @ ContextAdvice::Budget { .. } => {
                let part = if self.is_exact { "" } else { " for as much as was counted," };
                write!(f, "Shorten it, or restart the server:{part} {advice}.")
            }
            advice => write!(f, "Shorten it, since {advice}."),
        }
    }
}

/// The causes of errors that a client may want to tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ErrorKind {
    /// The body or one of its fields is wrong, in a way that no other kind names.
    InvalidRequest,
    /// The prompt leaves no room for a reply.
    ContextLengthExceeded,
    /// The model's chat format cannot express the request.
    UnsupportedChatFormat,
    /// A field would change the answer, and is not implemented.
    UnsupportedParameter,
    /// The request has an image, and the server takes none.
    VisionDisabled,
    /// The API key is missing or wrong.
    Unauthorized,
    /// The request comes from a web page whose origin, or whose name for the server, is not allowed.
    OriginNotAllowed,
    /// There is no such route or model.
    NotFound,
    /// The route exists, but not for the request's method.
    MethodNotAllowed,
    /// The body came too slowly.
    BodyTimeout,
    /// The body has no declared length, and does not come in chunks.
    LengthRequired,
    /// The body has too many bytes or JSON values.
    BodyTooLarge,
    /// The queue has no room for the request now.
    QueueFull,
    /// The server is shutting down, or is too busy to read the body.
    Unavailable,
    /// The engine has failed, through no fault of the request.
    Engine,
}

pub(crate) type Result<T, E = ApiError> = std::result::Result<T, E>;

/// An error in the field `param` of a request.
pub(crate) fn invalid(param: impl Into<String>, reason: impl Display) -> ApiError {
    let param = param.into();
    let error = ApiError::new(ErrorKind::InvalidRequest, format_args!("{param}: {reason}"));
    ApiError { param: Some(param), ..error }
}

/// An error for the field `param`, which would change the answer and is not implemented.
pub(crate) fn unsupported(param: impl Into<String>, reason: impl Display) -> ApiError {
    invalid(param, reason).with_kind(ErrorKind::UnsupportedParameter)
}

impl ApiError {
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string(), param: None, overflow: None }
    }

    pub fn engine(cause: impl Display) -> Self {
        Self::new(ErrorKind::Engine, cause)
    }

    pub fn stopping() -> Self {
        Self::new(ErrorKind::Unavailable, "the server is shutting down")
    }

    /// The same error, with a more exact kind.
    pub fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }
}
