//! Buffers, RAM and disk figures, and CPU lists.

use std::fs;

use waste_io::{ALIGN, AlignedBuf, CpuList, Ram, default_threads, free_bytes, same_volume};

const GIB: u64 = 1 << 30;

#[test]
fn pieces_are_aligned_zeroed_and_apart() {
    let mut pieces: Vec<_> = AlignedBuf::zeroed(4 * ALIGN + 5000).unwrap().split(5000).collect();
    assert_eq!(pieces.len(), 3);
    for (n, piece) in pieces.iter_mut().enumerate() {
        assert_eq!((piece.as_ptr().addr() % ALIGN, piece.len()), (0, 5000));
        assert!(piece.iter().all(|&byte| byte == 0));
        piece.fill(n as u8 + 1);
    }
    let middle = pieces.swap_remove(1);
    drop(pieces);
    middle.lock().unwrap();
    assert!(middle.iter().all(|&byte| byte == 2));
    assert_eq!(AlignedBuf::zeroed(0).unwrap().split(1).len(), 0);
}

#[test]
fn a_folder_to_be_has_the_room_and_volume_of_its_parent() {
    let dir = tempfile::tempdir().unwrap();
    let later = dir.path().join("not").join("yet");
    assert!(free_bytes(&later).unwrap() > 0 && free_bytes("not-yet").is_some());
    assert!(same_volume(&later, &dir));
    if cfg!(target_os = "linux") {
        assert!(free_bytes("/proc").is_none() && !same_volume("/proc", &dir));
    }
}

#[test]
fn an_impossible_buffer_is_an_error() {
    for len in [usize::MAX, isize::MAX as usize, 1 << 60] {
        assert!(AlignedBuf::zeroed(len).unwrap_err().to_string().contains(&len.to_string()));
    }
}

/// Usable and available GiB on a machine with 64, of which 40 are available.
fn ram_with(cgroup: &str, mountinfo: &str, files: &[(&str, String)]) -> (u64, u64) {
    let root = tempfile::tempdir().unwrap();
    let meminfo = "MemTotal:       67108864 kB\nMemFree: 1 kB\nMemAvailable:   41943040 kB";
    let proc = [("meminfo", meminfo), ("self/cgroup", cgroup), ("self/mountinfo", mountinfo)];
    let proc = proc.map(|(name, text)| (format!("proc/{name}"), text));
    let groups = files.iter().map(|(name, text)| (format!("sys/fs/cgroup/{name}"), &**text));
    for (name, text) in proc.into_iter().chain(groups) {
        let path = root.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }
    let ram = Ram::from_tree(root.path());
    assert_eq!(ram.physical, Some(64 * GIB));
    (ram.usable.unwrap() / GIB, ram.available.unwrap() / GIB)
}

fn gib(count: u64) -> String {
    (count * GIB).to_string()
}

#[test]
fn cgroup_2_limits_bind_from_any_ancestor() {
    let mount = "35 24 0:30 / /sys/fs/cgroup rw,nosuid shared:9 - cgroup2 cgroup2 rw,nsdelegate";
    let ram = |files: &[(&str, String)]| ram_with("0::/a/b", mount, files);
    assert_eq!(ram(&[("a/b/memory.max", "max".into()), ("other/memory.max", gib(1))]), (64, 40));
    assert_eq!(ram(&[("a/b/memory.max", gib(128))]), (64, 40));
    assert_eq!(ram(&[("a/b/memory.max", gib(32)), ("a/memory.max", gib(16))]), (16, 16));
    assert_eq!(ram(&[("a/b/memory.max", gib(32)), ("a/b/memory.high", gib(8))]), (8, 8));
    assert_eq!(ram(&[("memory.high", gib(4)), ("memory.current", gib(5))]), (4, 0));
    // A sibling holds most of the parent's allowance; its page cache can be reclaimed.
    let stat = format!("anon 1\ninactive_file {}\nactive_file {}", gib(2), gib(1));
    let crowded = [
        ("a/b/memory.max", gib(16)),
        ("a/memory.max", gib(32)),
        ("a/memory.current", gib(30)),
        ("a/memory.stat", stat),
    ];
    assert_eq!(ram(&crowded), (16, 5));
}

#[test]
fn cgroup_1_limits_bind_in_a_container() {
    let cgroup = "5:cpu,cpuacct:/x\n4:memory:/docker/my app\n0::/";
    let mount = r"40 36 0:36 /docker/my\040app /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory";
    let ram = |files: &[(&str, String)]| ram_with(cgroup, mount, files);
    let limit = "memory/memory.limit_in_bytes";
    assert_eq!(ram(&[(limit, "9223372036854771712".into())]), (64, 40));
    assert_eq!(ram(&[(limit, gib(8)), ("memory/memory.usage_in_bytes", gib(3))]), (8, 5));
    let inherited = format!("hierarchical_memory_limit {}", gib(2));
    assert_eq!(ram(&[(limit, gib(8)), ("memory/memory.stat", inherited)]), (2, 2));
}

#[test]
fn this_machine_has_ram_and_an_empty_tree_has_none() {
    let ram = Ram::detect();
    assert!(Some(0) < ram.available && ram.available <= ram.usable && ram.usable <= ram.physical);
    assert_eq!(Ram::from_tree(tempfile::tempdir().unwrap().path()), Ram::default());
}

#[test]
fn cpu_lists_parse_and_print() {
    let list: CpuList = " 6 - 8, 0-2,1 ,1023".parse().unwrap();
    assert_eq!(list.cpus(), [0, 1, 2, 6, 7, 8, 1023]);
    assert_eq!(list.to_string(), "0-2,6-8,1023");
    for bad in ["", "1,", "-1", "3-1", "1-2-3", "+1", "1 2", "1024", "0-99999999999999999999", "٣"]
    {
        let error = bad.parse::<CpuList>().unwrap_err();
        assert!(error.to_string().contains(&format!("{bad:?}")), "{error}");
    }
}

#[test]
fn a_binding_is_undone_by_its_guard_and_by_failure() {
    let Some(allowed) = CpuList::allowed() else {
        assert!("0".parse::<CpuList>().unwrap().bind().is_err());
        return;
    };
    assert!((1..=allowed.cpus().len()).contains(&default_threads()));
    let one: CpuList = allowed.cpus()[0].to_string().parse().unwrap();
    let guard = one.bind_scoped().unwrap();
    assert_eq!((CpuList::allowed(), default_threads()), (Some(one.clone()), 1));
    drop(guard);
    assert_eq!(CpuList::allowed().as_ref(), Some(&allowed));

    let error = format!("{one},1023").parse::<CpuList>().unwrap().bind().unwrap_err();
    assert!(error.to_string().contains("1023"));
    assert_eq!(CpuList::allowed(), Some(allowed));
    one.bind().unwrap();
    assert_eq!(CpuList::allowed(), Some(one));
}
