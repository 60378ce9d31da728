//! The boundary with C. Pointers become references here, and failures and panics become a status.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, CString, c_char};
use std::panic::{self, AssertUnwindSafe};
use std::path::PathBuf;
use std::sync::Once;
use std::{ptr, slice};

use crate::status::{Result, failure};
use crate::{WASTE_E_ARG, WASTE_E_IO, WASTE_OK, waste_status};

thread_local! {
    static LAST_ERROR: RefCell<Option<CString>> = const { RefCell::new(None) };
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Runs the body of an API function.
pub(crate) fn guard(work: impl FnOnce() -> Result) -> waste_status {
    let result = catch(work);
    let status = result.as_ref().map_or_else(|failure| failure.status, |()| WASTE_OK);
    // A thread that is exiting has lost its thread-local storage, so the message is dropped.
    let _ = LAST_ERROR.try_with(|last| last.replace(result.err().map(|failure| failure.detail)));
    status
}

/// Turns a panic into a failure without printing it. A panic on one of the engine's own threads is
/// passed on to the calling thread, so it is caught here too.
pub(crate) fn catch(work: impl FnOnce() -> Result) -> Result {
    static SILENCE: Once = Once::new();
    SILENCE.call_once(|| {
        let previous = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            let is_ours = || std::thread::current().name().is_some_and(|n| n.starts_with("waste-"));
            if !IS_INSIDE.get() && !is_ours() {
                previous(info);
            }
        }));
    });
    let was_inside = IS_INSIDE.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
        Err(failure(WASTE_E_IO, format_args!("internal error: {text}")))
    });
    IS_INSIDE.set(was_inside);
    result
}

/// Returns the error message of this thread's last call that returned a status, or null if that call
/// succeeded. The message names the file or the field at fault, and is available even when there is
/// no context yet. It is valid until the next such call.
#[unsafe(no_mangle)]
pub extern "C" fn waste_last_error() -> *const c_char {
    let text = LAST_ERROR.try_with(|last| last.borrow().as_deref().map(CStr::as_ptr));
    text.ok().flatten().unwrap_or(ptr::null())
}

pub(crate) fn required<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| failure(WASTE_E_ARG, format_args!("{name} is null")))
}

/// # Safety
///
/// `pointer` is null or ends in NUL, and outlives the result.
pub(crate) unsafe fn bytes<'a>(pointer: *const c_char) -> Option<&'a [u8]> {
    // SAFETY: as the caller promises.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_bytes())
}

pub(crate) fn text<'a>(bytes: Option<&'a [u8]>, name: &str) -> Result<&'a str> {
    let text = str::from_utf8(required(bytes, name)?);
    text.map_err(|cause| failure(WASTE_E_ARG, format_args!("{name} is not UTF-8: {cause}")))
}

/// Reads a path and makes it absolute, in case the host program changes its working folder.
pub(crate) fn absolute_path(bytes: Option<&[u8]>, name: &str) -> Result<PathBuf> {
    path(bytes, name).map(|path| std::path::absolute(&path).unwrap_or(path))
}

/// A path is any bytes on Unix, and UTF-8 elsewhere.
pub(crate) fn path(bytes: Option<&[u8]>, name: &str) -> Result<PathBuf> {
    #[cfg(unix)]
    return Ok(<std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(required(
        bytes, name,
    )?)
    .into());
    #[cfg(not(unix))]
    text(bytes, name).map(PathBuf::from)
}

/// # Safety
///
/// `pointer` is null or has `len` items, and outlives the result.
pub(crate) unsafe fn items<'a, T>(pointer: *const T, len: usize, name: &str) -> Result<&'a [T]> {
    required((!pointer.is_null()).then_some(()), name)?;
    // SAFETY: as the caller promises.
    Ok(unsafe { slice::from_raw_parts(pointer, len) })
}

/// Reads token ids. A negative id becomes a large one that no vocabulary has.
///
/// # Safety
///
/// As for [`items`].
pub(crate) unsafe fn ids<'a>(pointer: *const i32, len: usize, name: &str) -> Result<&'a [u32]> {
    // SAFETY: as the caller promises, and the two types have one layout.
    unsafe { items(pointer.cast(), len, name) }
}

/// An output parameter. The caller need not have initialised what it points to.
pub(crate) struct Out<T>(*mut T);

impl<T> Out<T> {
    /// # Safety
    ///
    /// `pointer` is null, or can be written while the result lives.
    pub unsafe fn new(pointer: *mut T) -> Option<Self> {
        (!pointer.is_null()).then_some(Self(pointer))
    }

    pub fn set(&self, value: T) {
        // SAFETY: as the caller of `new` promised.
        unsafe { self.0.write(value) }
    }
}

/// Copies `all` to a buffer, or fails if it does not fit. `*n_out` gets its length either way.
///
/// # Safety
///
/// `out` is null or has room for `cap` items, and `n_out` is null or can be written.
pub(crate) unsafe fn fill<T: Copy>(
    all: &[T],
    out: *mut T,
    cap: usize,
    n_out: *mut usize,
) -> Result {
    // SAFETY: as the caller promises.
    required(unsafe { Out::new(n_out) }, "n_out")?.set(all.len());
    required((!out.is_null()).then_some(()), "the output")?;
    if all.len() > cap {
        return Err(failure(WASTE_E_ARG, format_args!("the output needs room for {}", all.len())));
    }
    // SAFETY: `out` has room for them, and `all` is the library's own memory.
    unsafe { ptr::copy_nonoverlapping(all.as_ptr(), out, all.len()) };
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_with_its_message() {
        assert_eq!(guard(|| panic!("broken")), WASTE_E_IO);
        // SAFETY: the text lasts until the next call.
        assert_eq!(unsafe { bytes(waste_last_error()) }, Some(&b"internal error: broken"[..]));
        assert!(guard(|| Ok(())) == WASTE_OK && waste_last_error().is_null());
    }
}
