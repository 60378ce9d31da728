//! Direct reads, aligned buffers, a reader pool, and RAM and CPU detection, on Linux, macOS and
//! Windows. Nothing here knows what the bytes mean.
//!
//! ```
//! use waste_io::{Access, AlignedBuf, DirectFile};
//!
//! # let dir = tempfile::tempdir()?;
//! # let path = dir.path().join("bank.bin");
//! # std::fs::write(&path, [7; 3 * 4096])?;
//! let file = DirectFile::open(&path, Access::Direct)?;
//! let mut record = AlignedBuf::zeroed(4096)?;
//! file.read_exact_at(&mut record, 2 * 4096)?;
//! assert_eq!(record[0], 7);
//! if let Some(reason) = file.fallback() {
//!     eprintln!("reading through the page cache: {reason}");
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod buffer;
mod cpu;
mod disk;
mod drives;
mod error;
mod file;
mod limit;
mod pool;
mod process;
mod ram;
mod ring;
mod size;
mod stamp;
mod stdin;
mod sys;
mod topology;
mod window;

pub use buffer::AlignedBuf;
pub use cpu::{AffinityGuard, CpuList};
pub use disk::{free_bytes, is_external, same_volume};
pub use drives::Drives;
pub use error::Error;
pub use file::{Access, DirectFile};
pub use limit::{DiskLimit, measure_disk};
pub use pool::{Jobs, ReaderPool, default_readers};
pub use process::{disable_power_throttling, raise_open_file_limit};
pub use ram::{Ram, Resident};
pub use ring::Ring;
pub use size::{format_size, format_size_down, format_size_up};
pub use stamp::FileStamp;
pub use stdin::stdin_has_data;
pub use topology::default_threads;
pub use window::Window;

/// The multiple that a direct read's address, offset and length are kept to.
pub const ALIGN: usize = 4096;

/// The size of a transparent huge page where ordinary pages are 4 KiB.
const HUGE_PAGE: usize = 2 << 20;
