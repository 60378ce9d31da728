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

mod error;
mod reads;
mod size;
mod system;

pub use error::Error;
pub use reads::benchmark::{DiskLimit, measure_disk};
pub use reads::drives::Drives;
pub use reads::file::DirectFile;
pub use reads::pool::{Jobs, ReaderPool, default_readers};
pub use reads::queue::{Arrival, ReadQueue, SmallRead};
pub use reads::ring::Ring;
pub use reads::stamp::FileStamp;
pub use reads::window::Window;
pub use size::{format_size, format_size_down, format_size_up, parse_disk_size, parse_size};
pub use system::Access;
pub use system::buffer::AlignedBuf;
pub use system::cpu::{AffinityGuard, CpuList};
pub use system::disk::{free_bytes, is_external, same_volume};
pub use system::process::{disable_power_throttling, raise_open_file_limit};
pub use system::ram::{Ram, Resident};
pub use system::stdin::stdin_has_data;
pub use system::topology::default_threads;

/// The address, offset and length of a direct read are multiples of this.
pub const ALIGN: usize = 4096;

/// The size of a transparent huge page where ordinary pages are 4 KiB.
const HUGE_PAGE: usize = 2 << 20;
