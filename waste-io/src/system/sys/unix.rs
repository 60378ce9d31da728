//! The system calls that Linux and macOS share.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::ptr::{self, NonNull};

use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::HUGE_PAGE;

pub fn read_at(file: &File, buf: &mut [u8], offset: u64) -> io::Result<usize> {
    file.read_at(buf, offset)
}

/// Whether the error is a file system's way of declining direct access.
pub fn is_refusal(error: &io::Error) -> bool {
    let refusals = [Errno::INVAL, Errno::NOTSUP, Errno::OPNOTSUPP, Errno::NOTTY];
    Errno::from_io_error(error).is_some_and(|errno| refusals.contains(&errno))
}

/// Some network and FUSE file systems report no size at all.
pub fn free_bytes(path: &Path) -> Option<u64> {
    let status = rustix::fs::statvfs(path).ok().filter(|status| status.f_blocks > 0)?;
    Some(status.f_bavail.saturating_mul(status.f_frsize))
}

pub fn volume(path: &Path) -> Option<u64> {
    path.metadata().ok().map(|metadata| metadata.dev())
}

pub fn raise_open_file_limit(wanted: u64) -> io::Result<()> {
    // `None` stands for no limit.
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    #[cfg(target_os = "macos")]
    let wanted = wanted.min(super::max_open_files());
    let raised = wanted.min(maximum.unwrap_or(u64::MAX));
    if current.is_some_and(|current| current < raised) {
        setrlimit(Resource::Nofile, Rlimit { current: Some(raised), maximum })?;
    }
    Ok(())
}

/// Only Windows has this setting.
pub fn disable_power_throttling() -> io::Result<()> {
    Ok(())
}

/// Anonymous zeroed pages.
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping belongs to the process, and this type never touches its bytes.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// `len` is between 1 and `isize::MAX`.
    pub fn new(len: usize) -> io::Result<Self> {
        let len = len.next_multiple_of(rustix::param::page_size());
        let huge = cfg!(target_os = "linux") && len >= HUGE_PAGE;
        let slack = if huge { HUGE_PAGE } else { 0 };
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the system chooses the address, so nothing is replaced.
        let base =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), len + slack, access, MapFlags::PRIVATE) }?;
        let head = if huge { base.addr().next_multiple_of(HUGE_PAGE) - base.addr() } else { 0 };
        let start = base.wrapping_byte_add(head);
        // A huge page never crosses the edge of a mapping. With the slack gone, the last partial
        // 2 MiB therefore stays in small pages, and residency stays within `len`.
        for (at, extra) in [(base, head), (start.wrapping_byte_add(len), slack - head)] {
            if extra > 0 {
                // SAFETY: these are whole pages of the new mapping, outside the part that is kept.
                // A failure leaves only untouched address space behind.
                let _ = unsafe { mm::munmap(at, extra) };
            }
        }
        #[cfg(target_os = "linux")]
        if huge {
            // SAFETY: the advice changes no contents. A kernel without huge pages declines it.
            let _ = unsafe { mm::madvise(start, len, mm::Advice::LinuxHugepage) };
        }
        Ok(Self { start: NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?, len })
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub fn lock(&self, start: NonNull<u8>, len: usize) -> io::Result<()> {
        assert!(
            start >= self.start && start.addr().get() + len <= self.start.addr().get() + self.len
        );
        // SAFETY: the range lies in this mapping, which is whole readable pages.
        Ok(unsafe { mm::mlock(start.as_ptr().cast(), len) }?)
    }

    /// Frees the whole pages within a range.
    ///
    /// # Safety
    ///
    /// The range must lie in this mapping, and the caller must have the only access to it.
    pub unsafe fn discard(&self, start: NonNull<u8>, len: usize) {
        let page = rustix::param::page_size();
        let head = start.addr().get().next_multiple_of(page) - start.addr().get();
        let (start, len) = (start.as_ptr().wrapping_add(head).cast(), len.saturating_sub(head));
        let len = len / page * page;
        if len == 0 {
            return;
        }
        // SAFETY: these are whole pages of the caller's, which stay readable and writable.
        unsafe {
            // Linux frees no page that is locked.
            let _ = mm::munlock(start, len);
            #[cfg(target_os = "linux")]
            {
                // Otherwise a neighbour's first write, or `khugepaged`, would fill the hole again.
                let _ = mm::madvise(start, len, mm::Advice::LinuxNoHugepage);
                let _ = mm::madvise(start, len, mm::Advice::LinuxDontNeed);
            }
            // On macOS, no advice frees pages at once. Mapping fresh ones over them does.
            #[cfg(target_os = "macos")]
            {
                let access = ProtFlags::READ | ProtFlags::WRITE;
                let _ = mm::mmap_anonymous(start, len, access, MapFlags::PRIVATE | MapFlags::FIXED);
            }
        }
    }

    /// Undoes what [`discard`](Self::discard) advised for the pages that a range touches.
    #[cfg(target_os = "linux")]
    pub fn allow_huge_pages(&self, start: NonNull<u8>, len: usize) {
        let head = start.addr().get() % rustix::param::page_size();
        if self.len >= HUGE_PAGE {
            let start = start.as_ptr().wrapping_sub(head).cast();
            // SAFETY: the advice changes no contents.
            let _ = unsafe { mm::madvise(start, head + len, mm::Advice::LinuxHugepage) };
        }
    }

    /// Only Linux has transparent huge pages.
    #[cfg(target_os = "macos")]
    pub fn allow_huge_pages(&self, _start: NonNull<u8>, _len: usize) {}
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping, and every buffer in it has been dropped.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}

pub fn stdin_has_data() -> bool {
    let Ok(stdin) = io::stdin().as_fd().try_clone_to_owned().map(File::from) else { return false };
    crate::system::stdin::is_unfinished_file(&stdin)
        || rustix::io::ioctl_fionread(&stdin).is_ok_and(|bytes| bytes > 0)
}
