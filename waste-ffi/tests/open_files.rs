//! The limit on open files belongs to the whole process, so this test has a process of its own.
#![cfg(unix)]
#![allow(unsafe_code)]

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::ptr;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use waste::{WASTE_OK, waste_close, waste_open};
use waste_model::format::synth::{self, Shape};

#[test]
fn opening_a_model_raises_a_low_limit_no_further_than_select_allows_and_lowers_none() {
    let dir = tempfile::tempdir().unwrap();
    synth::write(dir.path(), &Shape::Tiny.config(), &Shape::Tiny.settings(), 0).unwrap();
    let path = CString::new(dir.path().as_os_str().as_bytes()).unwrap();
    let maximum = getrlimit(Resource::Nofile).maximum;
    let allowed = |limit: u64| Some(limit.min(maximum.unwrap_or(u64::MAX)));

    for (before, after) in [(256, 1024), (2000, 2000)] {
        setrlimit(Resource::Nofile, Rlimit { current: allowed(before), maximum }).unwrap();
        let mut context = ptr::null_mut();
        // SAFETY: the path ends in NUL, a null configuration is allowed, and the context is closed
        // once.
        unsafe {
            assert_eq!(waste_open(path.as_ptr(), ptr::null(), &mut context), WASTE_OK);
            waste_close(context);
        }
        assert_eq!(getrlimit(Resource::Nofile), Rlimit { current: allowed(after), maximum });
    }
}
