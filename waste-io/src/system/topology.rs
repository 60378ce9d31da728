//! Chooses a number of compute threads.

use std::thread;

use super::sys;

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
    use super::ram::text;
    use crate::CpuList;

    let list = |path: &str| text(&devices.join(path)).parse::<CpuList>().ok();
    let mut cpus = cpus.to_vec();
    // Intel's hybrid processors name their performance cores.
    if let Some(fast) = list("cpu_core/cpus")
        && cpus.iter().any(|cpu| fast.cpus().contains(cpu))
    {
        cpus.retain(|cpu| fast.cpus().contains(cpu));
    }
    // Other processors give each core a capacity. A core counts if it has two thirds of the best
    // one's, so that the middle cores count beside a lone prime core.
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

/// The cores of one kind, as macOS describes them under `hw.perflevelN`.
#[cfg(any(target_os = "macos", test))]
pub(crate) struct PerformanceLevel {
    pub name: Option<String>,
    pub cores: usize,
}

/// Counts the cores of the first level, which is the fastest, and of each later level that is known
/// to be fast too. An M5 Pro or Max has "Super" cores first, and most of its cores in a second level
/// called "Performance". On other chips the second level is "Efficiency".
#[cfg(any(target_os = "macos", test))]
pub(crate) fn count_apple_cores(levels: &[PerformanceLevel]) -> Option<usize> {
    let (fastest, others) = levels.split_first()?;
    let fast = others.iter().filter(|level| level.name.as_deref() == Some("Performance"));
    Some(fastest.cores + fast.map(|level| level.cores).sum::<usize>())
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use super::{PerformanceLevel, count_apple_cores, count_cores};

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
    fn apple_s_super_and_performance_cores_both_count() {
        let level = |name: &str, cores| PerformanceLevel { name: Some(name.into()), cores };
        let unnamed = |cores| PerformanceLevel { name: None, cores };
        for (chip, levels, expected) in [
            ("M4 Max", vec![level("Performance", 12), level("Efficiency", 4)], Some(12)),
            ("M5", vec![level("Super", 4), level("Efficiency", 6)], Some(4)),
            ("M5 Pro", vec![level("Super", 5), level("Performance", 10)], Some(15)),
            ("M5 Max", vec![level("Super", 6), level("Performance", 12)], Some(18)),
            ("levels without names", vec![unnamed(8), unnamed(2)], Some(8)),
            ("no levels", vec![], None),
        ] {
            assert_eq!(count_apple_cores(&levels), expected, "{chip}");
        }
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
