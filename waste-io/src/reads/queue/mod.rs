//! Many small reads in flight at once.
//!
//! Handing a small read to a thread costs several times the processor time of the read itself. So
//! on Linux the caller gives its reads to the kernel directly, all in one system call. Threads
//! serve other systems, buffered files, and sandboxes that forbid `io_uring`.

mod threads;
#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
mod uring;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use self::threads::Threads;
use super::TIMEOUT_STEPS;
use crate::{ALIGN, AlignedBuf, DirectFile, Error};

/// How long a queue that is dropped waits for its reads in flight.
const CLOSING_TIME: Duration = Duration::from_secs(1);

/// One read of a [`ReadQueue`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SmallRead {
    /// Which of the queue's files it reads.
    pub file: usize,
    /// Where it starts, a multiple of [`ALIGN`].
    pub offset: u64,
    /// Its length, a multiple of [`ALIGN`].
    pub len: usize,
    /// Any number by which the caller knows it.
    pub tag: usize,
}

/// A read with the buffer that it fills.
struct Job {
    buffer: AlignedBuf,
    read: SmallRead,
    /// The queue's round when the read was pushed.
    round: u64,
}

impl Job {
    /// Does the read on the calling thread.
    fn run(&mut self, files: &[DirectFile]) -> Result<(), Error> {
        let SmallRead { file, offset, len, .. } = self.read;
        files[file].read_exact_at(&mut self.buffer[..len], offset)
    }
}

/// A way to keep reads in flight.
trait Driver: Send {
    /// Takes a read, which need not start before the next call of another method.
    fn push(&mut self, job: Job);

    /// Starts the reads that have been pushed.
    fn start(&mut self);

    /// Returns a read that has ended, unless none does within `wait`.
    fn finish(&mut self, wait: Duration) -> Option<(Job, Result<(), Error>)>;
}

/// A queue of small reads, apart from all other reads of the process. It owns their buffers, so a
/// caller can walk away from reads in flight. Once built, it allocates only to report a failure.
pub struct ReadQueue {
    files: Arc<[DirectFile]>,
    driver: Box<dyn Driver>,
    idle: Vec<Job>,
    round: u64,
}

/// What waiting on a [`ReadQueue`] gave.
#[derive(Debug)]
pub enum Arrival<'a> {
    /// A read, and its bytes or the reason that it failed.
    Read(SmallRead, Result<&'a [u8], Error>),
    /// A read that had been [abandoned](ReadQueue::abandon) has ended, which makes room.
    Abandoned,
    /// No read ended in time.
    Silence,
}

impl ReadQueue {
    /// The most memory that a queue of these dimensions takes, with the stacks of its threads.
    pub fn memory(depth: usize, most_bytes: usize) -> u64 {
        const BOOKKEEPING: usize = 512;
        (depth * (most_bytes.next_multiple_of(ALIGN) + BOOKKEEPING) + Threads::STACK_BYTES) as u64
    }

    /// A queue for `depth` reads at once, of up to `most_bytes` each.
    ///
    /// # Panics
    /// If either is 0.
    pub fn new(files: Vec<DirectFile>, depth: usize, most_bytes: usize) -> Result<Self, Error> {
        assert!(depth > 0, "a queue holds at least one read");
        let (files, stride): (Arc<[_]>, _) = (files.into(), most_bytes.next_multiple_of(ALIGN));
        let buffers = AlignedBuf::zeroed(depth * stride)?.split(stride);
        let job = |buffer| Job { buffer, read: SmallRead::default(), round: 0 };
        let idle = buffers.map(job).collect();
        Ok(Self { driver: driver(&files, depth)?, files, idle, round: 0 })
    }

    /// The files that it reads.
    pub fn files(&self) -> &[DirectFile] {
        &self.files
    }

    /// How many more reads can be pushed now.
    pub fn room(&self) -> usize {
        self.idle.len()
    }

    /// Adds a read, which starts with the next [`start`](Self::start) at the latest.
    ///
    /// # Panics
    /// If there is no [room](Self::room), the file is unknown or the read is too long.
    pub fn push(&mut self, read: SmallRead) {
        let job = self.idle.pop().expect("the queue has room");
        assert!(read.file < self.files.len() && read.len <= job.buffer.len());
        self.driver.push(Job { read, round: self.round, ..job });
    }

    /// Starts the reads that have been pushed, without waiting for any.
    pub fn start(&mut self) {
        self.driver.start();
    }

    /// Gives up the reads that have been pushed so far. Their bytes are never delivered.
    pub fn abandon(&mut self) {
        self.round += 1;
    }

    /// Waits up to `timeout` for any read to end. Its room is free again.
    pub fn wait(&mut self, timeout: Duration) -> Arrival<'_> {
        let ended = (0..TIMEOUT_STEPS).find_map(|_| self.driver.finish(timeout / TIMEOUT_STEPS));
        let Some((job, result)) = ended else { return Arrival::Silence };
        let job = self.idle.push_mut(job);
        match job.round == self.round {
            true => Arrival::Read(job.read, result.map(|()| &job.buffer[..job.read.len])),
            false => Arrival::Abandoned,
        }
    }
}

fn driver(files: &Arc<[DirectFile]>, depth: usize) -> Result<Box<dyn Driver>, Error> {
    #[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
    if files.iter().all(DirectFile::is_direct)
        && let Some(ring) = uring::Uring::new(files.clone(), depth)
    {
        return Ok(Box::new(ring));
    }
    Ok(Box::new(Threads::new(files.clone(), depth)?))
}

impl fmt::Debug for ReadQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReadQueue").field("files", &self.files).finish_non_exhaustive()
    }
}
