//! The routed experts: the banks that hold their records, in a container and its mirrors.

mod file;
pub(crate) mod hotlist;
mod mirrors;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use waste_cache::{ExpertCache, Fault, Options, ReadError, SetupError, Shape, Source};
use waste_format::{Bank, Container, Manifest, RecordLayout};
use waste_io::{Access, DirectFile, Drives};

use self::file::{BankFile, RecordFault};
use self::mirrors::{Drive, warn_of_loss};
use crate::options::CheckPolicy;
use crate::{Error, Result};

/// The open banks, in the container and in its mirrors.
pub(crate) struct Banks {
    /// The container's own folder comes first, and each mirror follows.
    copies: Vec<Drive>,
    pub drives: Arc<Drives>,
    /// The layout of the records of each layer.
    layouts: Vec<RecordLayout>,
    has_found_damage: AtomicBool,
}

impl Banks {
    pub fn open(container: &Container, options: &crate::Options) -> Result<Self> {
        let (manifest, access) = (container.manifest(), options.access());
        let mut own = Drive::empty(container.dir(), container.model().layers.len());
        for bank in manifest.banks() {
            let records = manifest.record_checksums_of(bank.layer);
            let file =
                BankFile::open(container.dir(), bank, records, access, options.check_policy())?;
            own.files[bank.layer] = Some(file);
        }
        let mirror = |dir: &PathBuf| own.mirror(dir, manifest, access);
        let mut copies: Vec<_> = options.mirrors.iter().filter_map(mirror).collect();
        copies.insert(0, own);
        Ok(Self::new(copies, manifest, options.read_limit))
    }

    /// One bank in `dir` alone, or none.
    pub fn single(dir: &Path, bank: Option<&Bank>, manifest: &Manifest) -> Result<Self> {
        let mut own = Drive::empty(dir, bank.map_or(0, |bank| bank.layer + 1));
        if let Some(bank) = bank {
            let file = BankFile::open(dir, bank, None, Access::Direct, CheckPolicy::EveryRead)?;
            own.files[bank.layer] = Some(file);
        }
        Ok(Self::new(vec![own], manifest, 0))
    }

    fn new(copies: Vec<Drive>, manifest: &Manifest, read_limit: u64) -> Self {
        let layers = 0..manifest.model().layers.len();
        let layouts = layers.map(|layer| manifest.layout_of(layer).clone()).collect();
        let drives = Drives::new(copies.len()).limited(read_limit).into();
        Self { drives, copies, layouts, has_found_damage: false.into() }
    }

    /// Whether a record of the container's own banks has been read and found damaged.
    pub fn has_found_damage(&self) -> bool {
        self.has_found_damage.load(Ordering::Relaxed)
    }

    pub fn into_cache(self, shape: Shape, options: Options) -> Result<ExpertCache<Self>> {
        ExpertCache::new(self, shape, options).map_err(|error| match error {
            SetupError::System(error) => Error::Io(error),
            other => Error::Option { name: "expert cache", reason: other.to_string() },
        })
    }

    /// The open banks of the container itself.
    pub fn files(&self) -> impl Iterator<Item = &DirectFile> {
        self.copies[0].files.iter().flatten().map(|bank| &bank.file)
    }

    /// The open banks of the container and of all its mirrors.
    pub fn all_files(&self) -> impl Iterator<Item = &DirectFile> {
        self.copies.iter().flat_map(|copy| copy.files.iter().flatten()).map(|bank| &bank.file)
    }

    /// Stops using a drive that has not answered within `timeout`, and says whether there was one.
    pub fn drop_silent(&self, timeout: Duration) -> bool {
        let warn = |&drive: &usize| warn_of_loss(&self.copies[drive].dir, "it does not answer");
        self.drives.drop_silent(timeout).inspect(warn).is_some()
    }

    /// Turns a failed read of the cache into an error that names the bank's file.
    pub fn explain(&self, error: ReadError<String>) -> Error {
        let ReadError { layer, expert, .. } = error;
        let path =
            self.copies[0].file(layer).map(|bank| bank.file.path().to_owned()).unwrap_or_default();
        let reason = match error.fault {
            Fault::Source(reason) => reason,
            fault => fault.to_string(),
        };
        Error::Expert { path, layer, expert, reason }
    }

    fn read_from(
        &self,
        drive: usize,
        layer: usize,
        expert: u32,
        record: &mut [u8],
    ) -> Result<(), String> {
        let file = self.copies[drive].file(layer).ok_or("the layer has no experts")?;
        file.read(&self.layouts[layer], expert as usize, record).map_err(|fault| {
            if drive == 0 && matches!(fault, RecordFault::Damaged(_)) {
                self.has_found_damage.store(true, Ordering::Relaxed);
            }
            fault.to_string()
        })
    }
}

impl Source for Banks {
    type Error = String;

    fn read(&self, layer: usize, expert: u32, record: &mut [u8]) -> Result<(), String> {
        let holds = |drive: usize| self.copies[drive].file(layer).is_some();
        let on_loss = |drive: usize, reason: String| {
            let cause = format_args!("expert {expert} of layer {layer}: {reason}");
            warn_of_loss(&self.copies[drive].dir, cause);
        };
        self.drives.read(
            record.len(),
            holds,
            |drive| self.read_from(drive, layer, expert, record),
            on_loss,
        )
    }

    fn record_bytes(&self, layer: usize) -> Option<usize> {
        self.layouts.get(layer).map(RecordLayout::record_bytes)
    }
}
