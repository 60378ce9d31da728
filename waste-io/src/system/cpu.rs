//! CPU lists and thread affinity.

use std::collections::BTreeSet;
use std::marker::PhantomData;
use std::str::FromStr;
use std::{fmt, io};

use super::sys;
use crate::Error;

/// CPU numbers are below this.
pub(crate) const MAX_CPUS: usize = 1024;

/// A non-empty set of CPUs below 1024, written like `3`, `0-5` or `0-2, 6-8`.
///
/// On Windows, CPU `n` is number `n % 64` of processor group `n / 64`, and a thread can be bound
/// within one group only.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CpuList(Vec<usize>);

impl CpuList {
    /// The CPUs that the calling thread may run on; `None` on macOS.
    pub fn allowed() -> Option<Self> {
        sys::affinity().ok().filter(|cpus| !cpus.is_empty()).map(Self)
    }

    /// The CPU numbers, ascending and distinct.
    pub fn cpus(&self) -> &[usize] {
        &self.0
    }

    /// Binds the calling thread to these CPUs. If it may not run on every one of them, that is an
    /// error and nothing changes.
    pub fn bind(&self) -> Result<(), Error> {
        self.bind_scoped().map(|mut guard| guard.previous = None)
    }

    /// Like [`Self::bind`], until the guard is dropped.
    pub fn bind_scoped(&self) -> Result<AffinityGuard, Error> {
        self.try_bind().map_err(|cause| Error::Affinity { list: self.to_string(), cause })
    }

    fn try_bind(&self) -> io::Result<AffinityGuard> {
        let guard = AffinityGuard { previous: Some(sys::affinity()?), thread: PhantomData };
        // Linux drops the CPUs it cannot grant, and fails only if none is left.
        let granted = match sys::set_affinity(&self.0) {
            Ok(()) => sys::affinity()?,
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
                return Err(io::Error::other("they are absent, offline or not allowed"));
            }
            Err(error) => return Err(error),
        };
        match self.0.iter().find(|cpu| !granted.contains(cpu)) {
            Some(cpu) => {
                Err(io::Error::other(format!("CPU {cpu} is absent, offline or not allowed")))
            }
            None => Ok(guard),
        }
    }
}

impl FromStr for CpuList {
    type Err = Error;

    fn from_str(list: &str) -> Result<Self, Error> {
        let bad = |reason| Error::CpuList { list: list.into(), reason };
        let number = |digits: &str| {
            let digits = digits.trim();
            if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
                return Err(bad("expected numbers and ranges, such as 0-2,6"));
            }
            let cpu = digits.parse().ok().filter(|&cpu: &usize| cpu < MAX_CPUS);
            cpu.ok_or_else(|| bad("CPU numbers are below 1024"))
        };
        let mut cpus = BTreeSet::new();
        for item in list.split(',') {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            let range = number(first)?..=number(last)?;
            if range.is_empty() {
                return Err(bad("a range ends before it starts"));
            }
            cpus.extend(range);
        }
        Ok(Self(cpus.into_iter().collect()))
    }
}

impl fmt::Display for CpuList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut comma = "";
        for run in self.0.chunk_by(|a, b| a + 1 == *b) {
            write!(f, "{comma}{}", run[0])?;
            if let [_, .., last] = run {
                write!(f, "-{last}")?;
            }
            comma = ",";
        }
        Ok(())
    }
}

/// Gives a thread its earlier affinity back when dropped.
#[derive(Debug)]
#[must_use = "dropping the guard undoes the binding"]
pub struct AffinityGuard {
    previous: Option<Vec<usize>>,
    /// Affinity belongs to a thread, so the guard must not leave it.
    thread: PhantomData<*const ()>,
}

impl Drop for AffinityGuard {
    fn drop(&mut self) {
        if let Some(previous) = &self.previous {
            // Fails only if all those CPUs have gone since; the thread then stays where it is.
            let _ = sys::set_affinity(previous);
        }
    }
}
