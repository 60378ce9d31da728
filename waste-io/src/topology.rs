//! Chooses a number of compute threads.

use std::thread;

use crate::sys;

/// One thread per physical performance core that the calling thread may use, within the CPU quota,
/// and at least 1. SMT siblings and efficiency cores are left out because the slowest thread sets
/// the pace at every barrier.
pub fn default_threads() -> usize {
    // On Linux this obeys the affinity mask and the quota of both versions of cgroups.
    let logical = thread::available_parallelism().map_or(1, usize::from);
    sys::performance_cores().unwrap_or(logical).clamp(1, logical)
}

/// Counts the fastest physical cores among `cpus`, from a Linux `/sys/devices`.
#[cfg(any(target_os = "linux", test))]
pub(crate) fn count_cores(devices: &std::path::Path, cpus: &[usize]) -> usize {
    use crate::{CpuList, ram::text};

    let list = |path: &str| text(&devices.join(path)).parse::<CpuList>().ok();
    let mut cpus = cpus.to_vec();
    // Intel's hybrid processors name their performance cores.
    if let Some(fast) = list("cpu_core/cpus")
        && cpus.iter().any(|cpu| fast.cpus().contains(cpu))
    {
        cpus.retain(|cpu| fast.cpus().contains(cpu));
    }
    // Others rate each core. Middle cores are near enough to a lone prime core to count.
    let capacity = |cpu: &usize| {
        let rating = text(&devices.join(format!("system/cpu/cpu{cpu}/cpu_capacity")));
        rating.trim().parse::<u32>().map_or(1024, u64::from)
    };
    let best = cpus.iter().map(capacity).max().unwrap_or(0);
    cpus.retain(|cpu| 3 * capacity(cpu) >= 2 * best);

    let core = |&cpu: &usize| {
        let siblings = list(&format!("system/cpu/cpu{cpu}/topology/thread_siblings_list"));
        siblings.map_or(cpu, |siblings| siblings.cpus()[0])
    };
    cpus.iter().map(core).collect::<std::collections::BTreeSet<_>>().len()
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use super::count_cores;

    fn write(root: &Path, path: &str, text: &str) {
        fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
        fs::write(root.join(path), format!("{text}\n")).unwrap();
    }

    #[test]
    fn siblings_and_efficiency_cores_do_not_count() {
        let dir = tempfile::tempdir().unwrap();
        for (cpu, siblings) in ["0-1", "0-1", "2-3", "2-3", "4", "5", "6"].iter().enumerate() {
            write(
                dir.path(),
                &format!("system/cpu/cpu{cpu}/topology/thread_siblings_list"),
                siblings,
            );
        }
        assert_eq!(count_cores(dir.path(), &[0, 1, 2, 3, 4, 5, 6]), 5);
        write(dir.path(), "cpu_core/cpus", "0-3");
        assert_eq!(count_cores(dir.path(), &[0, 1, 2, 3, 4, 5, 6]), 2);
        assert_eq!(count_cores(dir.path(), &[1, 4]), 1);
        assert_eq!(count_cores(dir.path(), &[4, 5, 6]), 3);
    }

    #[test]
    fn middle_cores_count_and_little_ones_do_not() {
        let dir = tempfile::tempdir().unwrap();
        for (cpu, capacity) in ["380", "380", "860", "860", "1024"].iter().enumerate() {
            write(dir.path(), &format!("system/cpu/cpu{cpu}/cpu_capacity"), capacity);
        }
        assert_eq!(count_cores(dir.path(), &[0, 1, 2, 3, 4]), 3);
        assert_eq!(count_cores(dir.path(), &[0, 1]), 2);
    }
}
