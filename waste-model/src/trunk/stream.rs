//! The part of the trunk that is read on every pass.

use std::sync::Arc;

use waste_format::TrunkEntry;
use waste_io::{DirectFile, Drives, Ring, Window};

use super::{check, split};
use crate::{Options, Result};

/// The streamed matrices of one layer.
#[derive(Clone)]
pub(crate) struct Streamed {
    pub entries: Vec<TrunkEntry>,
    pub window: Window,
}

impl Streamed {
    pub fn new(entries: Vec<&TrunkEntry>) -> Self {
        Self { window: split::window(&entries), entries: entries.into_iter().cloned().collect() }
    }
}

/// Hands each layer the matrices that it lacks, and meanwhile reads those of the next.
pub(crate) struct Feed {
    path: std::path::PathBuf,
    /// None if the whole trunk is resident.
    ring: Option<Ring>,
    /// For each window of the ring: its layer, its matrices, and whether they have to be checked.
    windows: Vec<(usize, Streamed, bool)>,
    always_checks: bool,
}

impl Feed {
    /// `layers` has an item for each layer.
    pub fn start(
        file: DirectFile,
        layers: &[Streamed],
        drives: Arc<Drives>,
        options: &Options,
    ) -> Result<Self> {
        let layers =
            layers.iter().cloned().enumerate().filter(|(_, layer)| layer.window.bytes() > 0);
        let windows: Vec<_> = layers.map(|(number, layer)| (number, layer, true)).collect();
        let path = file.path().to_owned();
        let ring = (!windows.is_empty()).then(|| {
            let all = windows.iter().map(|(_, layer, _)| layer.window.clone()).collect();
            Ring::new(file, all, drives, options.timeout())
        });
        Ok(Self { path, ring: ring.transpose()?, windows, always_checks: options.verify })
    }

    /// Waits for a layer's bytes. The first time they are checked as resident ones are at loading.
    pub fn get(&mut self, layer: usize) -> Result<&[u8]> {
        let number = self.windows.binary_search_by_key(&layer, |(layer, ..)| *layer);
        let (Some(ring), Ok(number)) = (&mut self.ring, number) else { return Ok(&[]) };
        let (bytes, (_, streamed, needs_check)) = (ring.get(number)?, &mut self.windows[number]);
        if *needs_check {
            for entry in &streamed.entries {
                let parts = [&entry.values, &entry.scales].map(|part| streamed.window.place(part));
                check::matrix(&self.path, entry, parts.map(|place| &bytes[place]))?;
            }
            *needs_check = self.always_checks;
        }
        Ok(bytes)
    }

    /// Frees the last layer's buffer for reading ahead.
    pub fn release(&mut self) {
        self.ring.iter_mut().for_each(Ring::release);
    }

    pub fn bytes_read(&self) -> u64 {
        self.ring.as_ref().map_or(0, |ring| ring.file().bytes_read())
    }
}
