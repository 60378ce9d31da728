//! Measures what the disk can deliver.

use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{panic, thread};

use crate::{ALIGN, Access, AlignedBuf, DirectFile, Error, HUGE_PAGE};

/// The result of [`measure_disk`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct DiskLimit {
    /// Bytes read.
    pub bytes: u64,
    /// The time they took.
    pub elapsed: Duration,
    /// False if a file refused direct reads, so that the figure may be the page cache's.
    pub direct: bool,
}

impl DiskLimit {
    /// Throughput in units of 10⁹ bytes a second.
    pub fn gb_per_s(&self) -> f64 {
        self.bytes as f64 / self.elapsed.as_nanos().max(1) as f64
    }
}

/// Reads whole records of `files` directly and in random order, on `readers` threads, for about
/// `duration`. Each thread holds one record of memory and reads at least once. No record is read
/// again before all have been.
///
/// # Panics
/// If there are no files, or `record_bytes` is 0.
pub fn measure_disk(
    files: &[impl AsRef<Path>],
    record_bytes: usize,
    readers: usize,
    duration: Duration,
) -> Result<DiskLimit, Error> {
    assert!(!files.is_empty() && record_bytes > 0, "nothing to measure");
    let files = files.iter().map(|path| DirectFile::open(path, Access::Direct));
    let files = files.collect::<Result<Vec<_>, _>>()?;
    let mut records = Vec::new();
    for file in &files {
        // A file without one whole record fails as a short read.
        let count = (file.size() / record_bytes as u64).max(1);
        records.extend((0..count).map(|record| (file, record * record_bytes as u64)));
    }
    let random = RandomState::new();
    records.sort_by_cached_key(|(file, offset)| random.hash_one((file.path(), offset)));

    // The buffers take whole huge pages, as a cache's slots do. A read into small pages is cut into
    // many segments, and measures up to a third slower.
    let readers = readers.max(1);
    let bytes = record_bytes.checked_next_multiple_of(ALIGN).and_then(|n| n.checked_mul(readers));
    let bytes = bytes.and_then(|n| n.checked_next_multiple_of(HUGE_PAGE)).unwrap_or(usize::MAX);
    let mut buffers: Vec<_> =
        AlignedBuf::zeroed(bytes)?.split(record_bytes).take(readers).collect();
    // Touch every page first, so that page faults are not counted as the disk's time.
    buffers.iter_mut().for_each(|buffer| buffer.fill(1));

    let (reads, start) = (AtomicU64::new(0), Instant::now());
    let read = |buffer: &mut AlignedBuf| loop {
        let turn = reads.fetch_add(1, Ordering::Relaxed) % records.len() as u64;
        let (file, offset) = records[turn as usize];
        file.read_exact_at(buffer, offset)?;
        if start.elapsed() >= duration {
            return Ok(());
        }
    };
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for buffer in &mut buffers {
            let thread = thread::Builder::new().spawn_scoped(scope, || read(buffer));
            threads.push(thread.map_err(|cause| Error::Spawn { cause })?);
        }
        threads.into_iter().try_for_each(|t| t.join().unwrap_or_else(|p| panic::resume_unwind(p)))
    })?;
    Ok(DiskLimit {
        elapsed: start.elapsed(),
        bytes: reads.into_inner() * record_bytes as u64,
        direct: files.iter().all(DirectFile::is_direct),
    })
}
