//! The system calls of Windows.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::windows::ffi::OsStrExt;
use std::os::windows::fs::OpenOptionsExt;
use std::os::windows::io::{AsHandle, AsRawHandle, FromRawHandle, OwnedHandle};
use std::path::Path;
use std::ptr::{self, NonNull};

use windows_sys::Win32::Foundation::{
    ERROR_HANDLE_EOF, ERROR_INVALID_PARAMETER, ERROR_IO_PENDING, ERROR_NOT_SUPPORTED, GENERIC_READ,
    INVALID_HANDLE_VALUE,
};
use windows_sys::Win32::Storage::FileSystem::{
    FILE_FLAG_NO_BUFFERING, FILE_FLAG_OVERLAPPED, FILE_FLAG_RANDOM_ACCESS, FILE_SHARE_DELETE,
    FILE_SHARE_READ, FILE_SHARE_WRITE, GetDiskFreeSpaceExW, GetDriveTypeW, GetVolumePathNameW,
    ReOpenFile, ReadFile,
};
use windows_sys::Win32::System::IO::{GetOverlappedResult, OVERLAPPED};
use windows_sys::Win32::System::Memory::{
    MEM_COMMIT, MEM_RELEASE, MEM_RESERVE, MEM_RESET, PAGE_READWRITE, VirtualAlloc, VirtualFree,
    VirtualLock, VirtualUnlock,
};
use windows_sys::Win32::System::Pipes::PeekNamedPipe;
use windows_sys::Win32::System::ProcessStatus::{K32GetProcessMemoryInfo, PROCESS_MEMORY_COUNTERS};
use windows_sys::Win32::System::SystemInformation::{
    GROUP_AFFINITY, GetLogicalProcessorInformationEx, GlobalMemoryStatusEx, MEMORYSTATUSEX,
    PROCESSOR_RELATIONSHIP, RelationProcessorCore, SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX,
};
use windows_sys::Win32::System::Threading::{
    CreateEventW, GetCurrentProcess, GetCurrentThread, GetProcessWorkingSetSize,
    GetThreadGroupAffinity, PROCESS_POWER_THROTTLING_CURRENT_VERSION,
    PROCESS_POWER_THROTTLING_EXECUTION_SPEED, PROCESS_POWER_THROTTLING_STATE,
    ProcessPowerThrottling, SetProcessInformation, SetProcessWorkingSetSize,
    SetThreadGroupAffinity,
};
use windows_sys::Win32::System::WindowsProgramming::{DRIVE_REMOTE, DRIVE_REMOVABLE};

use crate::system::ram::WindowsMemory;
use crate::{ALIGN, Access, Ram, Resident};

const GROUP: usize = usize::BITS as usize;

fn check(success: i32) -> io::Result<()> {
    if success == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn is(error: &io::Error, code: u32) -> bool {
    error.raw_os_error() == Some(code.cast_signed())
}

/// The handle is overlapped, because Windows runs the reads of an ordinary handle one at a time.
pub fn open(path: &Path, access: Access) -> io::Result<File> {
    let flags = if access == Access::Direct { FILE_FLAG_NO_BUFFERING } else { 0 };
    File::options().read(true).custom_flags(flags | FILE_FLAG_OVERLAPPED).open(path)
}

pub fn reopen_buffered(file: &File) -> io::Result<File> {
    let share = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;
    let flags = FILE_FLAG_OVERLAPPED | FILE_FLAG_RANDOM_ACCESS;
    // SAFETY: the handle is an open file.
    let handle = unsafe { ReOpenFile(file.as_raw_handle(), GENERIC_READ, share, flags) };
    check((handle != INVALID_HANDLE_VALUE).into())?;
    // SAFETY: the handle is new and valid, and nothing else owns it.
    Ok(unsafe { File::from_raw_handle(handle) })
}

/// Windows has no call for this.
pub fn drop_cached(_: &File, _: u64, _: usize) {}

/// Only Linux is given this hint.
pub fn read_ahead(_: &File, _: u64, _: u64) {}

/// Whether the error is a file system's way of declining direct access.
pub fn is_refusal(error: &io::Error) -> bool {
    is(error, ERROR_INVALID_PARAMETER) || is(error, ERROR_NOT_SUPPORTED)
}

pub fn read_at(file: &File, buf: &mut [u8], offset: u64) -> io::Result<usize> {
    // SAFETY: null asks for default security and no name.
    let event = unsafe { CreateEventW(ptr::null(), 1, 0, ptr::null()) };
    check((!event.is_null()).into())?;
    // SAFETY: the handle is new and valid, and nothing else owns it.
    let event = unsafe { OwnedHandle::from_raw_handle(event) };

    let mut request = OVERLAPPED { hEvent: event.as_raw_handle(), ..Default::default() };
    request.Anonymous.Anonymous.Offset = offset as u32;
    request.Anonymous.Anonymous.OffsetHigh = (offset >> 32) as u32;
    let request = &raw mut request;
    let (handle, len) = (file.as_raw_handle(), buf.len().try_into().unwrap_or(u32::MAX));
    let mut got = 0;
    // SAFETY: a read that starts is waited for, on its own event, before `buf`, `request` and the
    // event go out of scope.
    let result = unsafe {
        match check(ReadFile(handle, buf.as_mut_ptr(), len, ptr::null_mut(), request)) {
            Err(error) if !is(&error, ERROR_IO_PENDING) => Err(error),
            _ => check(GetOverlappedResult(handle, request, &mut got, 1)),
        }
    };
    match result {
        Err(error) if is(&error, ERROR_HANDLE_EOF) => Ok(0),
        result => result.map(|()| got as usize),
    }
}

pub fn stdin_has_data() -> bool {
    let peek = || {
        let stdin = File::from(io::stdin().as_handle().try_clone_to_owned().ok()?);
        let (handle, none, mut bytes) = (stdin.as_raw_handle(), ptr::null_mut(), 0);
        // SAFETY: `stdin` keeps the handle open, `bytes` is writable, and the other pointers may be null.
        let is_pipe = unsafe { PeekNamedPipe(handle, ptr::null_mut(), 0, none, &mut bytes, none) };
        Some(if is_pipe != 0 {
            bytes > 0
        } else {
            crate::system::stdin::is_unfinished_file(&stdin)
        })
    };
    // Any call on a synchronous handle waits while another process is blocked in reading it.
    let (sender, receiver) = std::sync::mpsc::channel();
    let _ = std::thread::Builder::new().spawn(move || sender.send(peek()));
    receiver.recv_timeout(std::time::Duration::from_millis(250)) == Ok(Some(true))
}

pub fn free_bytes(path: &Path) -> Option<u64> {
    let (root, mut free) = (volume(path)?, 0);
    // SAFETY: `root` ends in a NUL, and the other two figures are optional.
    check(unsafe {
        GetDiskFreeSpaceExW(root.as_ptr(), &mut free, ptr::null_mut(), ptr::null_mut())
    })
    .ok()?;
    Some(free)
}

/// The mount point of a canonical path, with a NUL at its end.
pub fn volume(path: &Path) -> Option<Vec<u16>> {
    let path: Vec<u16> = path.as_os_str().encode_wide().chain([0]).collect();
    // The result is a prefix of the path, with perhaps one more backslash.
    let mut root = vec![0; path.len() + 1];
    let room = root.len().try_into().ok()?;
    // SAFETY: `path` ends in a NUL, and `root` holds `room` units.
    check(unsafe { GetVolumePathNameW(path.as_ptr(), root.as_mut_ptr(), room) }).ok()?;
    root.truncate(root.iter().position(|&unit| unit == 0)? + 1);
    Some(root)
}

pub fn is_external(path: &Path) -> bool {
    // SAFETY: the root ends in a NUL.
    let kind = volume(path).map(|root| unsafe { GetDriveTypeW(root.as_ptr()) });
    matches!(kind, Some(DRIVE_REMOVABLE | DRIVE_REMOTE))
}

/// Windows has no limit on a process's open files that a model could reach.
pub fn raise_open_file_limit(_: u64) -> io::Result<()> {
    Ok(())
}

pub fn disable_power_throttling() -> io::Result<()> {
    // A mechanism that is in the control mask and not in the state mask is turned off.
    let state = PROCESS_POWER_THROTTLING_STATE {
        Version: PROCESS_POWER_THROTTLING_CURRENT_VERSION,
        ControlMask: PROCESS_POWER_THROTTLING_EXECUTION_SPEED,
        StateMask: 0,
    };
    let (address, size) = ((&raw const state).cast(), size_of_val(&state) as u32);
    // SAFETY: the process's own handle is always valid, and `state` is the structure that this
    // class of information takes.
    check(unsafe {
        SetProcessInformation(GetCurrentProcess(), ProcessPowerThrottling, address, size)
    })
}

/// Zeroed pages, which join the working set when first touched. All of them count against the
/// system's commit limit from the start.
pub struct Mapping(NonNull<u8>);

// SAFETY: a mapping belongs to the process, and this type never touches its bytes.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(len: usize) -> io::Result<Self> {
        // SAFETY: the system chooses the address, so nothing is replaced.
        let start =
            unsafe { VirtualAlloc(ptr::null(), len, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE) };
        NonNull::new(start.cast()).map(Self).ok_or_else(io::Error::last_os_error)
    }

    pub fn start(&self) -> NonNull<u8> {
        self.0
    }

    /// A process may lock no more than its minimum working set, so that is raised if need be.
    pub fn lock(&self, start: NonNull<u8>, len: usize) -> io::Result<()> {
        // SAFETY: locking changes no contents, and fails on a range that is not committed.
        let lock = || check(unsafe { VirtualLock(start.as_ptr().cast(), len) });
        lock().or_else(|_| {
            let (mut min, mut max, more) = (0, 0, len + 64 * ALIGN);
            // SAFETY: the process's own handle is always valid, and so are both pointers.
            unsafe {
                check(GetProcessWorkingSetSize(GetCurrentProcess(), &mut min, &mut max))?;
                check(SetProcessWorkingSetSize(GetCurrentProcess(), min + more, max + more))?;
            }
            lock()
        })
    }

    /// Frees the pages of a range. They stay committed, so that using them again cannot fail.
    ///
    /// # Safety
    ///
    /// The range must be whole pages of this mapping, and the caller must have the only access to it.
    pub unsafe fn discard(&self, start: NonNull<u8>, len: usize) {
        let start = start.as_ptr().cast();
        // SAFETY: the caller has no more use for the contents, and the pages stay accessible.
        unsafe {
            VirtualUnlock(start, len);
            // The pages are then dropped instead of being written to the page file.
            VirtualAlloc(start, len, MEM_RESET, PAGE_READWRITE);
            // Unlocking pages that are not locked takes them out of the working set.
            VirtualUnlock(start, len);
        }
    }

    /// Only Linux has transparent huge pages.
    pub fn allow_huge_pages(&self, _start: NonNull<u8>, _len: usize) {}
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the address came from `VirtualAlloc`, and every buffer in it has been dropped.
        unsafe { VirtualFree(self.0.as_ptr().cast(), 0, MEM_RELEASE) };
    }
}

pub fn ram() -> Ram {
    let dw_length = size_of::<MEMORYSTATUSEX>() as u32;
    let mut status = MEMORYSTATUSEX { dwLength: dw_length, ..Default::default() };
    // SAFETY: the structure states its own size.
    if unsafe { GlobalMemoryStatusEx(&mut status) } == 0 {
        return Ram::default();
    }
    WindowsMemory {
        physical: status.ullTotalPhys,
        free: status.ullAvailPhys,
        committable: status.ullAvailPageFile,
    }
    .ram()
}

pub fn resident() -> Option<Resident> {
    let mut counters = PROCESS_MEMORY_COUNTERS::default();
    let size = size_of_val(&counters) as u32;
    // SAFETY: at most `size` bytes are written to `counters`.
    check(unsafe { K32GetProcessMemoryInfo(GetCurrentProcess(), &mut counters, size) }).ok()?;
    let (current, peak) = (counters.WorkingSetSize, counters.PeakWorkingSetSize);
    Some(Resident { current: current as u64, peak: peak as u64 })
}

fn group_affinity() -> io::Result<GROUP_AFFINITY> {
    let mut set = GROUP_AFFINITY::default();
    // SAFETY: the thread's own handle is always valid, and so is the pointer.
    check(unsafe { GetThreadGroupAffinity(GetCurrentThread(), &mut set) })?;
    Ok(set)
}

pub fn affinity() -> io::Result<Vec<usize>> {
    let set = group_affinity()?;
    let bits = (0..GROUP).filter(|bit| set.Mask >> bit & 1 == 1);
    Ok(bits.map(|bit| usize::from(set.Group) * GROUP + bit).collect())
}

pub fn set_affinity(cpus: &[usize]) -> io::Result<()> {
    let group = cpus.first().map_or(0, |cpu| cpu / GROUP);
    if cpus.iter().any(|cpu| cpu / GROUP != group) {
        return Err(io::Error::other("Windows binds a thread within one processor group"));
    }
    let mask = cpus.iter().fold(0, |mask, cpu| mask | 1 << (cpu % GROUP));
    let set = GROUP_AFFINITY { Mask: mask, Group: group as u16, ..Default::default() };
    // SAFETY: the thread's own handle is always valid, and the earlier mask is optional.
    check(unsafe { SetThreadGroupAffinity(GetCurrentThread(), &set, ptr::null_mut()) })
}

pub fn performance_cores() -> Option<usize> {
    type Entry = SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX;
    const CORE: usize = offset_of!(Entry, Anonymous);
    const SET: usize = CORE + offset_of!(PROCESSOR_RELATIONSHIP, GroupMask);
    fn field<const N: usize>(entry: &[u8], at: usize) -> Option<[u8; N]> {
        entry.get(at..)?.first_chunk().copied()
    }

    let mut len = 0;
    // SAFETY: with no buffer, the call only reports the length it needs.
    unsafe { GetLogicalProcessorInformationEx(RelationProcessorCore, ptr::null_mut(), &mut len) };
    let mut table = crate::AlignedBuf::zeroed(len as usize).ok()?;
    let start = table.as_mut_ptr().cast();
    // SAFETY: the buffer is aligned and holds `len` bytes.
    check(unsafe { GetLogicalProcessorInformationEx(RelationProcessorCore, start, &mut len) })
        .ok()?;

    let allowed = group_affinity().ok()?;
    let (mut rest, mut classes) = (table.get(..len as usize)?, Vec::new());
    while !rest.is_empty() {
        let size = u32::from_ne_bytes(field(rest, offset_of!(Entry, Size))?);
        let (entry, next) = rest.split_at_checked(size as usize)?;
        let [class] = field(entry, CORE + offset_of!(PROCESSOR_RELATIONSHIP, EfficiencyClass))?;
        let mask = usize::from_ne_bytes(field(entry, SET + offset_of!(GROUP_AFFINITY, Mask))?);
        let group = u16::from_ne_bytes(field(entry, SET + offset_of!(GROUP_AFFINITY, Group))?);
        if group == allowed.Group && mask & allowed.Mask != 0 {
            classes.push(class);
        }
        rest = next;
    }
    // A higher class is a faster core.
    let best = classes.iter().max()?;
    Some(classes.iter().filter(|&class| class == best).count())
}
