//! Reading files fast: direct reads, reader threads, read-ahead and mirrored drives.

pub(crate) mod benchmark;
pub(crate) mod drives;
pub(crate) mod file;
pub(crate) mod pool;
pub(crate) mod ring;
pub(crate) mod stamp;
pub(crate) mod window;
