//! Saves, loads and resets the state of a context: its tokens and their KV cache.

use std::ffi::c_char;

use crate::boundary::{self, guard, required};
use crate::{waste_ctx, waste_status};

/// Writes the state to a file, which only its owner can read. If the file holds the start of this very
/// state, only what is new is written. A save that fails or is cut short leaves the one before it.
/// It replaces only a state file or an empty one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waste_state_save(
    ctx: *mut waste_ctx,
    path: *const c_char,
) -> waste_status {
    // SAFETY: the crate's contract.
    let (context, path) = unsafe { (ctx.as_mut(), boundary::bytes(path)) };
    guard(|| {
        let (waste_ctx { model, session, pending, observer, .. }, path) =
            (required(context, "ctx")?, boundary::path(path, "path")?);
        Ok(model.save_session(session, pending, path, observer)?)
    })
}

/// Loads the state from a file, which the C engine may have written. A file that is damaged, was
/// saved with other weights or is too long for the context gives `WASTE_E_FORMAT`, and changes
/// nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waste_state_load(
    ctx: *mut waste_ctx,
    path: *const c_char,
) -> waste_status {
    // SAFETY: the crate's contract.
    let (context, path) = unsafe { (ctx.as_mut(), boundary::bytes(path)) };
    guard(|| {
        let (waste_ctx { model, session, pending, observer, .. }, path) =
            (required(context, "ctx")?, boundary::path(path, "path")?);
        let loaded = model.load_session(session, path, observer);
        if session.tokens().is_empty() {
            pending.clear();
        }
        *pending = loaded?;
        Ok(())
    })
}

/// Resets the state to position 0. The expert cache, the totals and the queued images are kept.
/// `ctx` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waste_state_reset(ctx: *mut waste_ctx) {
    // SAFETY: the crate's contract.
    if let Some(context) = unsafe { ctx.as_mut() } {
        context.session.reset();
        context.pending.clear();
    }
}
