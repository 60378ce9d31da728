//! The routed experts: where their records come from, and how a record becomes matrices.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use waste_cache::{ExpertCache, Fault, Options, ReadError, SetupError, Shape, Source};
use waste_format::{Bank, Container, ExpertFormat, Part, RecordLayout, VECTOR};
use waste_io::{Access, DirectFile, Drives};
use waste_kernels::{Codebooks, Matrix};

use crate::bank_file::{BankFile, RecordFault};
use crate::integrity::CheckPolicy;
use crate::mirrors::{Drive, warn_of_loss};
use crate::supported::refused;
use crate::{Error, Result};

/// The open banks, in the container and in its mirrors.
pub(crate) struct Banks {
    /// The container's own comes first.
    copies: Vec<Drive>,
    pub drives: Arc<Drives>,
    layout: RecordLayout,
    has_found_damage: AtomicBool,
}

impl Banks {
    pub fn open(container: &Container, options: &crate::Options) -> Result<Self> {
        let (manifest, access) = (container.manifest(), options.access());
        let mut own = Drive::empty(container.dir(), container.model().layers.len());
        for bank in manifest.banks() {
            let file = BankFile::open(container.dir(), bank, access, options.check_policy())?;
            own.files[bank.layer] = Some(file);
        }
        let mirror = |dir: &PathBuf| own.mirror(dir, manifest.banks(), access);
        let mut copies: Vec<_> = options.mirrors.iter().filter_map(mirror).collect();
        copies.insert(0, own);
        Ok(Self::new(copies, manifest.record_layout()))
    }

    /// One bank in `dir` alone, or none.
    pub fn single(dir: &Path, bank: Option<&Bank>, layout: &RecordLayout) -> Result<Self> {
        let mut own = Drive::empty(dir, bank.map_or(0, |bank| bank.layer + 1));
        if let Some(bank) = bank {
            let file = BankFile::open(dir, bank, Access::Direct, CheckPolicy::EveryRead)?;
            own.files[bank.layer] = Some(file);
        }
        Ok(Self::new(vec![own], layout))
    }

    fn new(copies: Vec<Drive>, layout: &RecordLayout) -> Self {
        let drives = Drives::new(copies.len()).into();
        Self { drives, copies, layout: layout.clone(), has_found_damage: false.into() }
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

    /// Those of the container itself.
    pub fn files(&self) -> impl Iterator<Item = &DirectFile> {
        self.copies[0].files.iter().flatten().map(|bank| &bank.file)
    }

    /// Those of its mirrors too.
    pub fn all_files(&self) -> impl Iterator<Item = &DirectFile> {
        self.copies.iter().flat_map(|copy| copy.files.iter().flatten()).map(|bank| &bank.file)
    }

    /// Stops using a drive that has not answered for `patience`, and says whether there was one.
    pub fn drop_silent(&self, patience: Duration) -> bool {
        let warn = |&drive: &usize| warn_of_loss(&self.copies[drive].dir, "it does not answer");
        self.drives.drop_silent(patience).inspect(warn).is_some()
    }

    /// Adds the file to a failure of the cache.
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
        file.read(&self.layout, expert as usize, record).map_err(|fault| {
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
}

/// What it takes to read one layer's records as matrices.
pub(crate) struct Decoder {
    format: ExpertFormat,
    parts: [PartLayout; 3],
}

struct PartLayout {
    shape: [usize; 2],
    values: std::ops::Range<usize>,
    scales: std::ops::Range<usize>,
    books: Option<Codebooks>,
}

impl Decoder {
    pub fn of(container: &Container, layer: usize) -> Self {
        let layout = container.manifest().record_layout();
        Self::new(layout, |part| container.codebooks().stages(layout.codebook_base(layer), part))
    }

    /// `entries` gives a matrix's codebooks, if the format has any.
    pub fn new<'a>(layout: &RecordLayout, entries: impl Fn(Part) -> &'a [[u16; VECTOR]]) -> Self {
        let parts = Part::ALL.map(|part| {
            let books = layout.format().vq().map(|vq| {
                let widen = |&bits: &u16| half::f16::from_bits(bits).to_f32();
                let floats: Vec<f32> = entries(part).as_flattened().iter().map(widen).collect();
                Codebooks::new(vq.stages, vq.index_bits as u32, &floats)
            });
            let (values, scales) = (layout.values(part), layout.scales(part));
            PartLayout { shape: layout.shape(part).into(), values, scales, books }
        });
        Self { format: layout.format(), parts }
    }

    /// One matrix of a record that [`Banks`] has read.
    pub fn matrix<'a>(&'a self, record: &'a [u8], part: Part) -> Matrix<'a> {
        let PartLayout { shape, values, scales, books } = &self.parts[part as usize];
        let (values, scales) = (&record[values.clone()], &record[scales.clone()]);
        match (self.format, books) {
            (ExpertFormat::Vq(_), Some(books)) => Matrix::rvq(*shape, books, values, scales),
            (ExpertFormat::Vq(_), None) => unreachable!("a quantizer has codebooks"),
            (ExpertFormat::Bf16, _) => Matrix::bf16(shape[0], shape[1], values),
            (ExpertFormat::Mxfp4, _) => Matrix::mxfp4(shape[0], shape[1], values, scales),
            (other, _) => refused(&other),
        }
    }
}
