//! Small reads in flight through Linux's `io_uring`, which needs no threads.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, mem, process, thread};

use io_uring::types::{Fd, SubmitArgs, Timespec};
use io_uring::{IoUring, opcode};
use rustix::io::Errno;

use super::{Driver, Job, SmallRead};
use crate::{DirectFile, Error};

/// The pause before the kernel is asked again, when it has no memory for a request.
const RETRY_PAUSE: Duration = Duration::from_millis(1);

pub(super) struct Uring {
    ring: IoUring,
    files: Arc<[DirectFile]>,
    /// The reads that the kernel has been given, by their slots. Nothing touches their buffers.
    in_flight: Vec<Option<Job>>,
    free_slots: Vec<usize>,
    /// The process that made the ring.
    owner: u32,
}

impl Uring {
    /// `None` if the kernel is older than 5.11, or the process may not use `io_uring`.
    pub fn new(files: Arc<[DirectFile]>, depth: usize) -> Option<Self> {
        let ring = IoUring::new(depth.try_into().ok()?).ok()?;
        (ring.params().is_feature_ext_arg() && ring.submit().is_ok()).then(|| Self {
            ring,
            files,
            in_flight: (0..depth).map(|_| None).collect(),
            free_slots: (0..depth).collect(),
            owner: process::id(),
        })
    }

    /// Whether this is a forked child. It shares the ring with its parent, which would take the end of
    /// the child's read for the end of its own. So a child leaves the ring alone, and does each read
    /// when it is awaited.
    fn is_inherited(&self) -> bool {
        process::id() != self.owner
    }

    fn take(&mut self, slot: usize) -> Job {
        self.free_slots.push(slot);
        self.in_flight[slot].take().expect("each read ends once")
    }

    /// Takes a read that has ended back from the kernel, and says whether it filled its buffer.
    fn reap(&mut self, wait: Duration) -> Option<(Job, bool)> {
        if self.is_inherited() {
            let slot = self.in_flight.iter().position(Option::is_some)?;
            return Some((self.take(slot), false));
        }
        let mut started = None;
        loop {
            let ended = self.ring.completion().next();
            if let Some(entry) = ended {
                let job = self.take(entry.user_data() as usize);
                let is_whole = usize::try_from(entry.result()) == Ok(job.read.len);
                return Some((job, is_whole));
            }
            let left = wait.checked_sub(started.get_or_insert_with(Instant::now).elapsed())?;
            let timeout = Timespec::from(left);
            let args = SubmitArgs::new().timespec(&timeout);
            if self.ring.submitter().submit_with_args(1, &args).is_err_and(is_refusal) {
                thread::sleep(RETRY_PAUSE);
            }
        }
    }
}

fn is_refusal(error: io::Error) -> bool {
    !matches!(Errno::from_io_error(&error), Some(Errno::TIME | Errno::INTR))
}

impl Driver for Uring {
    fn push(&mut self, job: Job) {
        let SmallRead { file, offset, len, .. } = job.read;
        let slot = self.free_slots.pop().expect("there is a slot for each buffer");
        let is_inherited = self.is_inherited();
        let buffer = &mut self.in_flight[slot].insert(job).buffer[..len];
        if is_inherited {
            return;
        }
        // An offset of all ones would mean the file's own position. Any read that the kernel
        // refuses or cuts short is done again in `finish`, which says what is wrong.
        let (offset, len) = (offset.min(i64::MAX as u64), len.try_into().unwrap_or(u32::MAX));
        let read = opcode::Read::new(Fd(self.files[file].descriptor()), buffer.as_mut_ptr(), len);
        let entry = read.offset(offset).build().user_data(slot as u64);
        // SAFETY: the buffer holds `len` bytes. It stays in `in_flight`, untouched, until the read
        // has ended, and `drop` leaks it if that never happens. `files` keeps the file open.
        let pushed = unsafe { self.ring.submission().push(&entry) };
        pushed.expect("the ring has an entry for each slot");
    }

    fn start(&mut self) {
        if !self.is_inherited() && !self.ring.submission().is_empty() {
            // Whatever the kernel does not take now is submitted again by `reap`.
            let _ = self.ring.submit();
        }
    }

    fn finish(&mut self, wait: Duration) -> Option<(Job, Result<(), Error>)> {
        let (mut job, is_whole) = self.reap(wait)?;
        if is_whole {
            self.files[job.read.file].note_read(job.read.offset, job.read.len);
            return Some((job, Ok(())));
        }
        // The ordinary path knows how to resume a read, and how to do without direct access.
        let result = job.run(&self.files);
        Some((job, result))
    }
}

impl Drop for Uring {
    fn drop(&mut self) {
        while self.in_flight.iter().any(Option::is_some) {
            if self.reap(super::CLOSING_TIME).is_none() {
                // The kernel may still write to these buffers.
                mem::forget(mem::take(&mut self.in_flight));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ALIGN, Access, AlignedBuf};

    #[test]
    fn a_forked_child_reads_without_the_ring_of_its_parent() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, [[1; ALIGN], [2; ALIGN]].as_flattened()).unwrap();
        let files = Arc::from([DirectFile::open(&file, Access::Direct).unwrap()]);
        let Some(mut driver) = Uring::new(files, 2) else { return };
        let job = |page: usize| Job {
            buffer: AlignedBuf::zeroed(ALIGN).unwrap(),
            read: SmallRead { file: 0, offset: (page * ALIGN) as u64, len: ALIGN, tag: page },
            round: 0,
        };
        // The parent has pushed a read, and has yet to start it.
        driver.push(job(0));
        driver.owner += 1;
        driver.push(job(1));
        driver.start();
        for _ in 0..2 {
            let (job, result) = driver.finish(Duration::from_secs(600)).unwrap();
            assert!(result.is_ok() && job.buffer[..] == [job.read.tag as u8 + 1; ALIGN]);
        }
        assert_eq!(driver.ring.submission().len(), 1);
        assert!(driver.ring.completion().is_empty());
    }
}
