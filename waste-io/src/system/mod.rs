//! What the operating system provides and reports: memory, CPUs, disks and process settings.
//!
//! Only [`sys`] makes system calls of its own. The other modules are the same on every platform.

pub(crate) mod buffer;
pub(crate) mod cpu;
pub(crate) mod disk;
pub(crate) mod process;
pub(crate) mod ram;
pub(crate) mod stdin;
pub(crate) mod sys;
pub(crate) mod topology;

/// How a file is read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Access {
    /// Reads bypass the page cache, where the file system allows it.
    #[default]
    Direct,
    /// Reads go through the page cache.
    Buffered,
}
