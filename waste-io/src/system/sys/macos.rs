//! The system calls of macOS.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::fs::File;
use std::path::Path;
use std::{io, mem, ptr};

use rustix::fs::fcntl_nocache;

use crate::system::topology::{PerformanceLevel, count_apple_cores};
use crate::{Access, Ram, Resident};

pub fn open(path: &Path, access: Access) -> io::Result<File> {
    use std::os::fd::AsRawFd;

    let file = File::open(path)?;
    if access == Access::Direct {
        fcntl_nocache(&file, true)?;
        // SAFETY: the descriptor is open, and this command takes an integer. It turns off
        // read-ahead, which would fetch records that nobody asked for.
        unsafe { libc::fcntl(file.as_raw_fd(), libc::F_RDAHEAD, 0) };
    }
    Ok(file)
}

pub fn reopen_buffered(file: &File) -> io::Result<File> {
    // A file system that refused to set the flag may refuse to clear it as well.
    let _ = fcntl_nocache(file, false);
    file.try_clone()
}

/// macOS has no call for this.
pub fn drop_cached(_: &File, _: u64, _: usize) {}

/// Only Linux is given this hint.
pub fn read_ahead(_: &File, _: u64, _: u64) {}

/// Reads the value called `name` into the start of `N` zeroed bytes.
fn sysctl_bytes<const N: usize>(name: &CStr) -> Option<[u8; N]> {
    let (mut value, mut len) = ([0; N], N);
    // SAFETY: `name` ends in NUL, and at most `len` bytes are written to `value`.
    let status = unsafe {
        libc::sysctlbyname(name.as_ptr(), value.as_mut_ptr().cast(), &mut len, ptr::null_mut(), 0)
    };
    (status == 0).then_some(value)
}

/// Reads an integer of 32 or 64 bits. Every Mac is little-endian, so either width reads right.
fn sysctl(name: &CStr) -> Option<u64> {
    sysctl_bytes(name).map(u64::from_le_bytes)
}

fn sysctl_text(name: &CStr) -> Option<String> {
    let bytes = sysctl_bytes::<128>(name)?;
    Some(CStr::from_bytes_until_nul(&bytes).ok()?.to_string_lossy().into_owned())
}

/// The highest soft limit on open files that the kernel accepts, even with no hard limit.
pub fn max_open_files() -> u64 {
    // From <sys/syslimits.h>.
    const OPEN_MAX: u64 = 10_240;
    sysctl(c"kern.maxfilesperproc").unwrap_or(OPEN_MAX)
}

pub fn ram() -> Ram {
    let physical = sysctl(c"hw.memsize");
    let reclaimable =
        [c"vm.page_free_count", c"vm.page_pageable_external_count", c"vm.page_purgeable_count"];
    let pages: Option<u64> = reclaimable.into_iter().map(sysctl).sum();
    let available = pages.map(|pages| pages * rustix::param::page_size() as u64);
    Ram { physical, usable: physical, available }
}

pub fn resident() -> Option<Resident> {
    // SAFETY: both structures are plain integers, for which zero is valid.
    let (mut task, mut usage): (libc::proc_taskinfo, libc::rusage) = unsafe { mem::zeroed() };
    let size = size_of_val(&task) as i32;
    // SAFETY: each call writes at most the structure it is given.
    let known = unsafe {
        let flavor = libc::PROC_PIDTASKINFO;
        libc::proc_pidinfo(libc::getpid(), flavor, 0, (&raw mut task).cast(), size) == size
            && libc::getrusage(libc::RUSAGE_SELF, &mut usage) == 0
    };
    // Unlike Linux, macOS counts `ru_maxrss` in bytes.
    known.then_some(Resident { current: task.pti_resident_size, peak: usage.ru_maxrss as u64 })
}

fn no_affinity() -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, "macOS cannot bind threads to CPUs")
}

pub fn affinity() -> io::Result<Vec<usize>> {
    Err(no_affinity())
}

pub fn set_affinity(_: &[usize]) -> io::Result<()> {
    Err(no_affinity())
}

pub fn performance_cores() -> Option<usize> {
    let level = |index| {
        let key = |field| CString::new(format!("hw.perflevel{index}.{field}")).ok();
        let cores = sysctl(&key("physicalcpu")?)?.try_into().ok()?;
        Some(PerformanceLevel { name: sysctl_text(&key("name")?), cores })
    };
    let levels: Vec<_> = (0..sysctl(c"hw.nperflevels").unwrap_or(1)).map_while(level).collect();
    count_apple_cores(&levels).or_else(|| sysctl(c"hw.physicalcpu")?.try_into().ok())
}

pub fn is_external(path: &Path) -> bool {
    // From <sys/mount.h>; the libc crate lacks it.
    const MNT_REMOVABLE: u32 = 0x200;
    let is_local = |flags: u32| flags & libc::MNT_LOCAL.cast_unsigned() != 0;
    rustix::fs::statfs(path).is_ok_and(|s| s.f_flags & MNT_REMOVABLE != 0 || !is_local(s.f_flags))
}
