//! The part of the trunk that is read on every pass.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use waste_format::TrunkEntry;
use waste_io::{DirectFile, Drives, FileStamp, Ring, Window};

use super::{check, split};
use crate::weights::integrity::{ReadChecks, check_unmodified};
use crate::{Options, Result};

/// The streamed matrices of one layer.
#[derive(Clone)]
pub(crate) struct StreamedLayer {
    pub entries: Vec<TrunkEntry>,
    pub window: Window,
}

impl StreamedLayer {
    pub fn new(entries: Vec<&TrunkEntry>) -> Self {
        Self { window: split::window(&entries), entries: entries.into_iter().cloned().collect() }
    }

    /// Checks the matrices in `bytes`, which hold the window, as resident ones are at loading.
    fn check(&self, file: &DirectFile, stamp: FileStamp, bytes: &[u8]) -> Result<()> {
        self.entries.iter().try_for_each(|entry| {
            if entry.crc.is_none() {
                check_unmodified(file, stamp)?;
            }
            let parts = [&entry.values, &entry.scales].map(|part| &bytes[self.window.place(part)]);
            check::matrix(file.path(), entry, parts)
        })
    }
}

/// Gives each layer its streamed matrices, while those of the next layer are being read.
pub(crate) struct TrunkStream {
    /// None if the whole trunk is resident.
    ring: Option<Ring>,
    /// The layer of each window of the ring.
    layers: Vec<usize>,
    /// What the reader threads found when they last read each window.
    verdicts: Arc<[Mutex<Result<()>>]>,
    /// The bytes of all windows that have arrived. Other threads may look at it during a pass.
    pub arrived_bytes: Arc<AtomicU64>,
}

impl TrunkStream {
    /// Starts the reader threads. `layers` has an item for each layer, even one that streams nothing.
    pub fn start(
        file: DirectFile,
        layers: &[StreamedLayer],
        drives: Arc<Drives>,
        options: &Options,
    ) -> Result<Self> {
        let all = layers.iter().cloned().enumerate().filter(|(_, layer)| layer.window.bytes() > 0);
        let (layers, streamed): (Vec<_>, Vec<_>) = all.unzip();
        let verdicts: Arc<[_]> = layers.iter().map(|_| Mutex::new(Ok(()))).collect();
        let windows = streamed.iter().map(|layer| layer.window.clone()).collect();
        let (checks, found) =
            (ReadChecks::new(options.check_policy(), layers.len()), verdicts.clone());
        let arrived_bytes = Arc::<AtomicU64>::default();
        let arrived = arrived_bytes.clone();
        let inspect = move |file: &DirectFile, window: usize, bytes: &[u8]| {
            arrived.fetch_add(bytes.len() as u64, Relaxed);
            let check = |stamp| streamed[window].check(file, stamp, bytes);
            *found[window].lock() = checks.after_read(file, window, check);
        };
        let ring = (!layers.is_empty())
            .then(|| Ring::inspected(file, windows, drives, options.timeout(), inspect));
        Ok(Self { ring: ring.transpose()?, layers, verdicts, arrived_bytes })
    }

    /// Waits for a layer's bytes, and fails if their check did.
    pub fn get(&mut self, layer: usize) -> Result<&[u8]> {
        let (Some(ring), Ok(window)) = (&mut self.ring, self.layers.binary_search(&layer)) else {
            return Ok(&[]);
        };
        ring.get(window)?;
        // The window was read ahead, so its file may have been restored since. This reads it anew.
        if self.verdicts[window].lock().is_err() {
            ring.get(window)?;
        }
        std::mem::replace(&mut *self.verdicts[window].lock(), Ok(()))?;
        Ok(ring.lent())
    }

    /// Frees the last layer's buffer for reading ahead.
    pub fn release(&mut self) {
        self.ring.iter_mut().for_each(Ring::release);
    }

    pub fn bytes_read(&self) -> u64 {
        self.ring.as_ref().map_or(0, |ring| ring.file().bytes_read())
    }
}
