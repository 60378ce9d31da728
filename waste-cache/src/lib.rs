//! A bounded cache of equal-sized expert records, with reads in flight.
//!
//! One consumer, the forward pass, requests a layer's experts and takes them as they arrive, in
//! batches called waves. Reader threads fetch the misses from a [`Source`]. When they are idle they
//! prefetch guesses, which are the experts that the next layer is predicted to choose, and the
//! experts that have been announced as certain.
//!
//! ```
//! use waste_cache::{Demand, ExpertCache, Kind, Options, Shape, Source};
//!
//! struct Bank;
//!
//! impl Source for Bank {
//!     type Error = std::io::Error;
//!
//!     fn read(&self, _layer: usize, expert: u32, record: &mut [u8]) -> std::io::Result<()> {
//!         record.fill(expert as u8);
//!         Ok(())
//!     }
//! }
//!
//! let shape = Shape { layers: 2, experts: 64, record_bytes: 4096, slots: 8 };
//! let mut cache = ExpertCache::new(Bank, shape, Options::default())?;
//!
//! cache.advance(1);
//! let chosen = [Demand { expert: 7, tokens: 1 }, Demand { expert: 42, tokens: 1 }];
//! let mut reads = cache.request(0, &chosen, Kind::Decode);
//! reads.predict(1, &[3, 9]);
//! while let Some(wave) = reads.next_wave(4)? {
//!     for (index, record) in wave.iter() {
//!         assert_eq!(u32::from(record[0]), chosen[index].expert);
//!     }
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A [`Lender`] lets any thread borrow the memory of the coldest slots, and a [`Monitor`] lets it see
//! which experts are cached and in use.
//!
//! A [`RowReader`] reads and caches small scattered rows of tables that stay on disk.
//!
//! In the source, `cache/` has the handles and the threads, and `state/` has every decision as plain
//! data. `sync/` lets the tests in `interleavings/` run both under a model checker.

mod cache;
mod error;
mod hotlist;
#[cfg(test)]
mod interleavings;
mod options;
mod rows;
mod state;
mod stats;
mod sync;

pub use cache::{ExpertCache, ExpertMap, ExpertStatus, Lender, Loan, Monitor, Reads, Source, Wave};
pub use error::{Fault, ReadError, SetupError};
pub use hotlist::{HotEntry, Hotlist, HotlistError};
pub use options::{Options, Policy, Shape};
pub use rows::{RowError, RowFault, RowId, RowReader, RowShape, RowSource, Rows};
pub use state::{Demand, Kind};
pub use stats::Stats;
