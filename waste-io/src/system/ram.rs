//! How much RAM there is, and how much this process holds.

use std::fs;
use std::path::{Component, Path, PathBuf};

use super::sys;

/// The machine's RAM in bytes. A figure is `None` when the system does not give it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ram {
    /// All the RAM that is installed.
    pub physical: Option<u64>,
    /// `physical`, lowered to the tightest limit of this process's cgroup and its ancestors.
    pub usable: Option<u64>,
    /// What could be taken now without swapping or passing one of those limits. The page cache
    /// counts as available. On Windows, this is also no more than the process may still commit.
    pub available: Option<u64>,
}

/// This process's resident memory in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resident {
    /// The bytes that are resident now.
    pub current: u64,
    /// The most bytes that have been resident since the process started.
    pub peak: u64,
}

impl Resident {
    /// Asks the system.
    pub fn detect() -> Option<Self> {
        sys::resident()
    }
}

/// The figures that Windows gives, in bytes.
#[cfg(any(windows, test))]
pub(crate) struct WindowsMemory {
    pub physical: u64,
    /// The RAM that no process is using.
    pub free: u64,
    /// What this process may still allocate before it reaches the commit limit.
    pub committable: u64,
}

#[cfg(any(windows, test))]
impl WindowsMemory {
    /// Windows charges every allocation against its commit limit, whether or not the pages are ever
    /// touched. With a small page file, allocations therefore fail while much RAM is still free.
    pub fn ram(&self) -> Ram {
        let (physical, available) = (Some(self.physical), Some(self.free.min(self.committable)));
        Ram { physical, usable: physical, available }
    }
}

/// The names that one version of cgroups gives to its memory figures.
struct Hierarchy {
    file_system: &'static str,
    controller: Option<&'static str>,
    limits: &'static [&'static str],
    usage: &'static str,
    page_cache: [&'static str; 2],
}

const HIERARCHIES: [Hierarchy; 2] = [
    Hierarchy {
        file_system: "cgroup2",
        controller: None,
        limits: &["memory.max", "memory.high"],
        usage: "memory.current",
        page_cache: ["inactive_file", "active_file"],
    },
    Hierarchy {
        file_system: "cgroup",
        controller: Some("memory"),
        limits: &["memory.limit_in_bytes"],
        usage: "memory.usage_in_bytes",
        page_cache: ["total_inactive_file", "total_active_file"],
    },
];

impl Ram {
    /// Asks the system.
    pub fn detect() -> Self {
        sys::ram()
    }

    /// Reads the figures as on Linux, from `proc` and the cgroup mounts under `root`.
    pub fn from_tree(root: &Path) -> Self {
        let meminfo = text(&root.join("proc/meminfo"));
        let physical = kibibytes(&meminfo, "MemTotal:");
        let (mut usable, mut available) = (physical, kibibytes(&meminfo, "MemAvailable:"));
        for hierarchy in &HIERARCHIES {
            for group in hierarchy.groups(root) {
                if let Some((limit, headroom)) = hierarchy.limit_and_headroom(&group) {
                    usable = Some(usable.map_or(limit, |bytes| bytes.min(limit)));
                    available = Some(available.map_or(headroom, |bytes| bytes.min(headroom)));
                }
            }
        }
        Self { physical, usable, available }
    }
}

impl Hierarchy {
    /// The folders of this process's group and of every ancestor that is mounted.
    fn groups(&self, root: &Path) -> Vec<PathBuf> {
        let has_controller = |list: &str| list.split(',').any(|name| Some(name) == self.controller);
        let memberships = text(&root.join("proc/self/cgroup"));
        let Some(own) = memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            let unified = self.controller.is_none() && controllers.is_empty();
            (unified || has_controller(controllers)).then_some(Path::new(path))
        }) else {
            return Vec::new();
        };

        let mut groups = Vec::new();
        for line in text(&root.join("proc/self/mountinfo")).lines() {
            let Some((mount, source)) = line.split_once(" - ") else { continue };
            let (mount, source): (Vec<_>, Vec<_>) =
                (mount.split(' ').collect(), source.split(' ').collect());
            let ([_, _, _, top, point, ..], [kind, _, options, ..]) = (&*mount, &*source) else {
                continue;
            };
            if *kind != self.file_system || self.controller.is_some() && !has_controller(options) {
                continue;
            }
            // A container often mounts only its own part of the tree.
            let Ok(below) = own.strip_prefix(unescape(top)) else { continue };
            if below.components().all(|part| matches!(part, Component::Normal(_))) {
                let point = root.join(unescape(point).trim_start_matches('/'));
                groups.extend(below.ancestors().map(|group| point.join(group)));
            }
        }
        groups
    }

    fn limit_and_headroom(&self, group: &Path) -> Option<(u64, u64)> {
        let number = |name: &str| text(&group.join(name)).trim().parse::<u64>().ok();
        let stat = text(&group.join("memory.stat"));
        // Version 1 also reports the limit of ancestors that are not mounted. It spells "none" as
        // a number just under 2⁶³.
        let inherited = field(&stat, "hierarchical_memory_limit");
        let limits = self.limits.iter().filter_map(|name| number(name)).chain(inherited);
        let limit = limits.filter(|&bytes| bytes < 1 << 62).min()?;
        let page_cache = self.page_cache.iter().filter_map(|key| field(&stat, key));
        let held = page_cache.fold(number(self.usage).unwrap_or(0), u64::saturating_sub);
        Some((limit, limit.saturating_sub(held)))
    }
}

/// Undoes the octal escapes of `mountinfo`.
fn unescape(path: &str) -> String {
    path.replace("\\040", " ").replace("\\011", "\t").replace("\\012", "\n").replace("\\134", "\\")
}

/// A system file's text; empty if it cannot be read.
pub(crate) fn text(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        if words.next() == Some(key) { words.next()?.parse().ok() } else { None }
    })
}

/// The bytes in a line such as `MemTotal: 16 kB`.
pub(crate) fn kibibytes(text: &str, key: &str) -> Option<u64> {
    field(text, key)?.checked_mul(1024)
}

#[cfg(test)]
mod tests {
    use super::WindowsMemory;

    #[test]
    fn ram_that_windows_would_not_commit_is_not_available() {
        let ram = |committable| WindowsMemory { physical: 64, free: 50, committable }.ram();
        assert_eq!((ram(20).available, ram(20).usable), (Some(20), Some(64)));
        assert_eq!(ram(90).available, Some(50));
    }
}
