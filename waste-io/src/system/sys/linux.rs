//! The system calls of Linux.

use std::fs::File;
use std::io;
use std::num::NonZeroU64;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rustix::fs::{Advice, OFlags, fadvise, fcntl_getfl, fcntl_setfl, major, minor, statfs};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::system::ram::{kibibytes, text};
use crate::system::topology;
use crate::{Access, Ram, Resident};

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

pub fn read_ahead(file: &File, offset: u64, len: u64) {
    if let Some(len) = NonZeroU64::new(len) {
        let _ = fadvise(file, offset, Some(len), Advice::WillNeed);
    }
}

pub fn is_external(path: &Path) -> bool {
    // NFS, SMB, CIFS and SMB2, as statfs(2) numbers them.
    const NETWORKS: [u32; 4] = [0x6969, 0x517b, 0xff53_4d42, 0xfe53_4d42];
    let is_remote = statfs(path).is_ok_and(|status| NETWORKS.contains(&(status.f_type as u32)));
    let device = |id| format!("/sys/dev/block/{}:{}", major(id), minor(id));
    is_remote || super::volume(path).is_some_and(|id| is_plugged_in(Path::new(&device(id))))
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

/// Whether the block device with this folder in sysfs, or one that it is built on, hangs on USB or
/// takes removable media.
fn is_plugged_in(device: &Path) -> bool {
    let Ok(device) = device.canonicalize() else { return false };
    let is_usb = |part: &std::ffi::OsStr| part.as_encoded_bytes().starts_with(b"usb");
    // A partition's folder lies in that of its disk.
    let mut disks = device.ancestors().take(2);
    let mut members = device.join("slaves").read_dir().into_iter().flatten().flatten();
    device.iter().any(is_usb)
        || disks.any(|disk| text(&disk.join("removable")).trim() == "1")
        || members.any(|member| is_plugged_in(&member.path()))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_device_is_plugged_in_by_its_bus_its_media_or_its_members() {
        let root = tempfile::tempdir().unwrap();
        let [nvme, usb, card, mapped] =
            ["pci0/nvme0n1/p1", "pci0/usb2/2-1/sda/sda1", "pci0/sdb/sdb1", "virtual/dm-0"]
                .map(|name| root.path().join(name));
        for device in [&nvme, &usb, &card, &mapped] {
            fs::create_dir_all(device.join("slaves")).unwrap();
        }
        fs::write(nvme.with_file_name("removable"), "0\n").unwrap();
        fs::write(card.with_file_name("removable"), "1\n").unwrap();
        std::os::unix::fs::symlink(&usb, mapped.join("slaves/sda1")).unwrap();
        assert_eq!([nvme, usb, card, mapped].map(|d| is_plugged_in(&d)), [false, true, true, true]);
    }
}
