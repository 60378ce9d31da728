//! Status codes, and how the library's errors map to them.

use std::ffi::{CString, c_char, c_int};
use std::fmt::Display;
use std::io::ErrorKind;

use waste_model::{Error, format, io, tokenizer};

/// `WASTE_OK` or one of the `WASTE_E_` values.
pub type waste_status = c_int;

/// Success.
pub const WASTE_OK: waste_status = 0;
/// A file cannot be read or written, or an expert or an image is damaged.
pub const WASTE_E_IO: waste_status = -1;
/// A container or a session file is malformed.
pub const WASTE_E_FORMAT: waste_status = -2;
/// The budget, or the RAM that is free, is below the model's floor.
pub const WASTE_E_RAM_BUDGET: waste_status = -3;
/// The system refuses memory.
pub const WASTE_E_OOM: waste_status = -4;
/// An argument is null, out of range or too small.
pub const WASTE_E_ARG: waste_status = -5;
/// The model or the platform lacks what is asked for.
pub const WASTE_E_UNSUPPORTED: waste_status = -6;
/// A callback asked to stop.
pub const WASTE_E_CANCELLED: waste_status = -7;
/// Another process has the container open exclusively.
pub const WASTE_E_BUSY: waste_status = -8;

/// Returns a static description of a status.
#[unsafe(no_mangle)]
pub extern "C" fn waste_strerror(status: waste_status) -> *const c_char {
    let text = match status {
        WASTE_OK => c"ok",
        WASTE_E_IO => c"I/O error",
        WASTE_E_FORMAT => c"malformed container",
        WASTE_E_RAM_BUDGET => c"RAM budget below the model's floor",
        WASTE_E_OOM => c"out of memory",
        WASTE_E_ARG => c"invalid argument",
        WASTE_E_UNSUPPORTED => c"unsupported",
        WASTE_E_CANCELLED => c"cancelled by callback",
        WASTE_E_BUSY => c"container is already open in another process",
        _ => c"unknown error",
    };
    text.as_ptr()
}

/// An error as C sees it: a status and a message.
pub(crate) struct Failure {
    pub status: waste_status,
    pub detail: CString,
}

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

pub(crate) fn c_string(text: impl Display) -> CString {
    CString::new(text.to_string().replace('\0', " ")).unwrap_or_default()
}

pub(crate) fn failure(status: waste_status, detail: impl Display) -> Failure {
    Failure { status, detail: c_string(detail) }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        failure(status(&error), error)
    }
}

impl From<tokenizer::Error> for Failure {
    fn from(error: tokenizer::Error) -> Self {
        Error::from(error).into()
    }
}

fn status(error: &Error) -> waste_status {
    use tokenizer::Error as Text;
    match error {
        Error::Format(format::Error::Io { .. }) | Error::Tokenizer(Text::Io { .. }) => WASTE_E_IO,
        Error::Format(_) | Error::Tokenizer(Text::Damaged { .. }) => WASTE_E_FORMAT,
        Error::Tensor { .. } | Error::NotFinite { .. } | Error::Session { .. } => WASTE_E_FORMAT,
        Error::Budget { .. } | Error::NotEnoughRam { .. } => WASTE_E_RAM_BUDGET,
        Error::OutOfMemory { .. } => WASTE_E_OOM,
        Error::Io(io::Error::Allocate { .. } | io::Error::Spawn { .. }) => WASTE_E_OOM,
        Error::Io(io::Error::Affinity { cause, .. }) if cause.kind() == ErrorKind::Unsupported => {
            WASTE_E_UNSUPPORTED
        }
        Error::Io(io::Error::Affinity { .. } | io::Error::CpuList { .. }) => WASTE_E_ARG,
        Error::Io(_) | Error::Hotlist(_) | Error::Expert { .. } | Error::TableRow { .. } => {
            WASTE_E_IO
        }
        Error::State { .. } | Error::Image { .. } | Error::Overwritten { .. } => WASTE_E_IO,
        Error::Tokenizer(
            Text::NoTokenizer { .. } | Text::NoChatFormat | Text::Unsupported { .. },
        )
        | Error::Tokenizer(Text::Request { is_unsupported: true, .. })
        | Error::Unsupported { .. }
        | Error::NoVision { .. } => WASTE_E_UNSUPPORTED,
        Error::Cancelled => WASTE_E_CANCELLED,
        Error::Busy { .. } => WASTE_E_BUSY,
        _ => WASTE_E_ARG,
    }
}
