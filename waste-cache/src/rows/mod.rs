//! Scattered rows of tables that stay on disk.
//!
//! The consumer names all the rows that a batch needs, and collects them when it gets to their
//! table. The reads have a queue of their own, so none waits for a thread that is reading an expert.

mod recent;
mod source;

use std::time::Duration;

use waste_io::{AlignedBuf, Arrival, DirectFile, ReadQueue, SmallRead};

use self::recent::RecentRows;
pub use self::source::{RowError, RowFault, RowId, RowSource};
use crate::Stats;

/// The most reads in flight. It holds the rows of several tokens, and keeps an SSD at its limit.
const DEPTH: usize = 256;

/// The dimensions of a [`RowReader`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowShape {
    /// The size of the largest row.
    pub row_bytes: usize,
    /// The size of the largest page.
    pub page_bytes: usize,
    /// The most rows of one request, with its duplicates.
    pub request_rows: usize,
    /// The memory for rows that later requests may name again. It may be 0.
    pub cache_bytes: usize,
}

impl RowShape {
    /// The most memory that a reader takes, with its buffers and the stacks of its threads.
    pub fn memory(&self) -> u64 {
        let requested = self.row_bytes + 2 * size_of::<Wanted>() + size_of::<usize>();
        ReadQueue::memory(DEPTH, self.page_bytes)
            + self.request_rows as u64 * requested as u64
            + self.cache_bytes as u64
    }

    /// The memory that a cache needs for this many rows.
    pub fn cache_bytes_for(&self, rows: u64) -> u64 {
        rows.saturating_mul(RecentRows::memory_per_row(self.row_bytes) as u64)
    }
}

/// A row's key, with its place in some list.
#[derive(Clone, Copy)]
struct Wanted {
    key: u64,
    index: usize,
}

/// Reads the rows of one request at a time. Once built, it allocates only to report a failure.
pub struct RowReader<S> {
    source: S,
    queue: ReadQueue,
    recent: RecentRows,
    shape: RowShape,
    timeout: Duration,
    /// The rows of the request in sorted order, each with its place in the request.
    sorted: Vec<Wanted>,
    /// For each row of the request, its place in `rows`.
    places: Vec<usize>,
    /// The bytes of each distinct row of the request.
    rows: AlignedBuf,
    /// The distinct rows that need a read, in sorted order, each with its place in `rows`.
    misses: Vec<Wanted>,
    /// How many of `misses` have been given to the queue.
    queued: usize,
    /// The first of `misses` that has not arrived.
    awaited: usize,
    stats: Stats,
}

/// Marks one of the misses as having arrived.
const ARRIVED: usize = usize::MAX;

impl<S: RowSource> RowReader<S> {
    /// A reader of the tables in `files`, which gives up on a disk that is silent for `timeout`.
    pub fn new(
        source: S,
        files: Vec<DirectFile>,
        shape: RowShape,
        timeout: Duration,
    ) -> Result<Self, waste_io::Error> {
        let RowShape { row_bytes, page_bytes, request_rows, cache_bytes } = shape;
        Ok(Self {
            source,
            queue: ReadQueue::new(files, DEPTH, page_bytes)?,
            recent: RecentRows::new(
                cache_bytes / RecentRows::memory_per_row(row_bytes),
                row_bytes,
            )?,
            shape,
            timeout,
            rows: AlignedBuf::zeroed(request_rows.saturating_mul(row_bytes))?,
            sorted: Vec::with_capacity(request_rows),
            places: Vec::with_capacity(request_rows),
            misses: Vec::with_capacity(request_rows),
            queued: 0,
            awaited: 0,
            stats: Stats::default(),
        })
    }

    /// The file of each table.
    pub fn files(&self) -> &[DirectFile] {
        self.queue.files()
    }

    /// Adds its totals to the figures for rows in `stats`, and to the bytes read.
    pub fn add_stats(&self, stats: &mut Stats) {
        stats.row_hits += self.stats.row_hits;
        stats.row_misses += self.stats.row_misses;
        stats.bytes_read += self.stats.bytes_read;
    }

    /// Starts reading `ids`, the lowest table first, and gives up what is left of the last request.
    /// A row that is named twice is read once, and so is a page.
    ///
    /// # Panics
    /// If there are more rows than the shape allows.
    pub fn request(&mut self, ids: impl IntoIterator<Item = RowId>) {
        self.queue.abandon();
        let Self { sorted, places, rows, misses, recent, shape, stats, .. } = self;
        (self.queued, self.awaited) = (0, 0);
        misses.clear();
        sorted.clear();
        for (index, id) in ids.into_iter().enumerate() {
            assert!(index < shape.request_rows, "the request fits the shape");
            sorted.push(Wanted { key: id.key(), index });
        }
        sorted.sort_unstable_by_key(|wanted| wanted.key);
        places.resize(sorted.len(), 0);

        let distinct = sorted.chunk_by(|a, b| a.key == b.key).zip(rows.chunks_mut(shape.row_bytes));
        for (index, (equal, row)) in distinct.enumerate() {
            equal.iter().for_each(|wanted| places[wanted.index] = index);
            if let Some(cached) = recent.get(equal[0].key) {
                row.copy_from_slice(cached);
                stats.row_hits += 1;
            } else {
                misses.push(Wanted { key: equal[0].key, index });
                stats.row_misses += 1;
            }
        }
        self.fill_queue();
    }

    /// Waits for the rows of the request that are in `table`, or in a lower one.
    ///
    /// After a failure, the rows have to be requested again.
    pub fn wait(&mut self, table: usize) -> Result<Rows<'_>, RowError<S::Error>> {
        while let Some(&Wanted { key, index }) = self.misses.get(self.awaited) {
            if index == ARRIVED {
                self.awaited += 1;
            } else if RowId::of(key).table <= table {
                // Starting many reads with one call is much cheaper than starting each alone.
                if self.queue.room() >= DEPTH / 4 || self.awaited == self.queued {
                    self.fill_queue();
                }
                self.receive()?;
            } else {
                break;
            }
        }
        self.fill_queue();
        Ok(Rows { places: &self.places, bytes: &self.rows, row_bytes: self.shape.row_bytes })
    }

    /// Starts as many reads as the queue has room for.
    fn fill_queue(&mut self) {
        while self.queued < self.misses.len() && self.queue.room() > 0 {
            let id = RowId::of(self.misses[self.queued].key);
            let page = self.source.page(id);
            let len = (page.end - page.start) as usize;
            self.queue.push(SmallRead {
                file: id.table,
                offset: page.start,
                len,
                tag: self.queued,
            });
            let is_in_page = |miss: &&Wanted| {
                let other = RowId::of(miss.key);
                other.table == id.table && self.source.page(other) == page
            };
            self.queued += self.misses[self.queued..].iter().take_while(is_in_page).count();
        }
        self.queue.start();
    }

    /// Waits for any page, checks it, and takes the rows that were wanted of it.
    fn receive(&mut self) -> Result<(), RowError<S::Error>> {
        let Self { source, misses, shape, .. } = self;
        let (read, page) = match self.queue.wait(self.timeout) {
            Arrival::Read(read, page) => (read, page),
            Arrival::Abandoned => return Ok(()),
            Arrival::Silence => {
                let id = RowId::of(misses[self.awaited].key);
                return Err(RowError { id, fault: RowFault::Stalled(self.timeout) });
            }
        };
        let id = RowId::of(misses[read.tag].key);
        let page = page.map_err(|error| RowError { id, fault: RowFault::Read(error) })?;
        self.stats.bytes_read += page.len() as u64;

        for miss in &mut misses[read.tag..] {
            let other = RowId::of(miss.key);
            if other.table != id.table || source.page(other).start != read.offset {
                break;
            }
            let damaged = |error| RowError { id: other, fault: RowFault::Damaged(error) };
            let checked = source.row(other, page).map_err(damaged)?;
            let row = &mut self.rows[miss.index * shape.row_bytes..][..shape.row_bytes];
            row[..checked.len()].copy_from_slice(checked);
            self.recent.insert(miss.key, row);
            miss.index = ARRIVED;
        }
        Ok(())
    }
}

/// The rows of a request, as far as they have been waited for.
#[derive(Clone, Copy, Debug)]
pub struct Rows<'a> {
    places: &'a [usize],
    bytes: &'a [u8],
    row_bytes: usize,
}

impl<'a> Rows<'a> {
    /// The row that the request named at `index`. A row that is smaller than the largest is
    /// followed by bytes that mean nothing.
    pub fn get(&self, index: usize) -> &'a [u8] {
        &self.bytes[self.places[index] * self.row_bytes..][..self.row_bytes]
    }
}
