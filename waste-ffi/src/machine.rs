//! The functions that need no open model: the version, the machine's RAM and a memory plan.

use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::LazyLock;

use waste_model::io::Ram;
use waste_model::{Backend, Plan};

use crate::boundary::{self, Out, guard, required};
use crate::context::{options, variable};
use crate::status::c_string;
use crate::{waste_cfg, waste_memplan, waste_status};

/// The version of this API. It rises only if existing programs would have to change.
pub const WASTE_API_VERSION: c_int = 1;
/// The library's major version.
pub const WASTE_VERSION_MAJOR: c_int = 0;
/// The library's minor version.
pub const WASTE_VERSION_MINOR: c_int = 7;
/// The library's patch version.
pub const WASTE_VERSION_PATCH: c_int = 0;
/// The three parts of the version in one number.
pub const WASTE_VERSION_NUMBER: c_int =
    WASTE_VERSION_MAJOR * 10000 + WASTE_VERSION_MINOR * 100 + WASTE_VERSION_PATCH;

/// Returns the library's version, as a static string.
#[unsafe(no_mangle)]
pub extern "C" fn waste_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Returns the library's `WASTE_VERSION_NUMBER`.
#[unsafe(no_mangle)]
pub extern "C" fn waste_version_number() -> c_int {
    WASTE_VERSION_NUMBER
}

/// Returns the line that `waste version` prints, as a static string.
#[unsafe(no_mangle)]
pub extern "C" fn waste_build_info() -> *const c_char {
    static LINE: LazyLock<CString> = LazyLock::new(|| {
        let named = variable("WASTE_BACKEND").and_then(|name| Backend::named(name.trim()));
        c_string(waste_model::build_line(named.unwrap_or_else(Backend::best)))
    });
    CStr::as_ptr(&LINE)
}

/// Returns the machine's RAM in bytes, or 0 if it is unknown.
#[unsafe(no_mangle)]
pub extern "C" fn waste_physical_ram() -> u64 {
    Ram::detect().physical.unwrap_or(0)
}

/// Returns the bytes of RAM that this process's limits let it use, or 0 if that is unknown.
#[unsafe(no_mangle)]
pub extern "C" fn waste_usable_ram() -> u64 {
    Ram::detect().usable.unwrap_or(0)
}

/// Plans the memory that a container needs, without loading its weights. A `ctx_tokens` of 0
/// means a context that grows, of which the plan counts 4096 positions.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waste_plan_memory(
    model_path: *const c_char,
    ctx_tokens: u32,
    out: *mut waste_memplan,
) -> waste_status {
    // SAFETY: the crate's contract.
    let (dir, out) = unsafe { (boundary::bytes(model_path), Out::new(out)) };
    guard(|| {
        let (dir, out) = (boundary::path(dir, "model_path")?, required(out, "out")?);
        let options = options(&dir, &waste_cfg { ctx_tokens, ..waste_cfg::default() }, None, None)?;
        out.set((&Plan::for_container(&dir, &options)?).into());
        Ok(())
    })
}
