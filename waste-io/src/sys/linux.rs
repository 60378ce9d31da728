use std::fs::File;
use std::io;
use std::num::NonZeroU64;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rustix::fs::{Advice, OFlags, fadvise, fcntl_getfl, fcntl_setfl};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::ram::{kibibytes, text};
use crate::{Access, Ram, Resident, topology};

pub fn open(path: &Path, access: Access) -> io::Result<File> {
    let flags = if access == Access::Direct { OFlags::DIRECT } else { OFlags::empty() };
    File::options().read(true).custom_flags(flags.bits().cast_signed()).open(path)
}

pub fn reopen_buffered(file: &File) -> io::Result<File> {
    fcntl_setfl(file, fcntl_getfl(file)? - OFlags::DIRECT)?;
    // Read-ahead would fetch neighbouring records that nobody asked for.
    let _ = fadvise(file, 0, None, Advice::Random);
    file.try_clone()
}

pub fn drop_cached(file: &File, offset: u64, len: usize) {
    if let Some(len) = NonZeroU64::new(len as u64) {
        let _ = fadvise(file, offset, Some(len), Advice::DontNeed);
    }
}

pub fn ram() -> Ram {
    Ram::from_tree(Path::new("/"))
}

pub fn resident() -> Option<Resident> {
    let status = text(Path::new("/proc/self/status"));
    Some(Resident { current: kibibytes(&status, "VmRSS:")?, peak: kibibytes(&status, "VmHWM:")? })
}

pub fn affinity() -> io::Result<Vec<usize>> {
    let set = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect())
}

pub fn set_affinity(cpus: &[usize]) -> io::Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().filter(|&&cpu| cpu < CpuSet::MAX_CPU).for_each(|&cpu| set.set(cpu));
    Ok(sched_setaffinity(None, &set)?)
}

pub fn performance_cores() -> Option<usize> {
    Some(topology::count_cores(Path::new("/sys/devices"), &affinity().ok()?))
}
