//! Other drives that hold copies of the banks.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use waste_format::Manifest;
use waste_io::{Access, DirectFile};

use super::file::BankFile;
use crate::options::CheckPolicy;

/// The blocks of each bank that are compared, from its first to its last.
const SAMPLES: u64 = 8;
const SAMPLE_BYTES: usize = 16 << 10;

/// A folder, and the open bank of each layer that it has.
pub(crate) struct Drive {
    pub dir: PathBuf,
    pub files: Vec<Option<BankFile>>,
}

impl Drive {
    /// A drive for a model of `layers` layers, with no bank open yet.
    pub fn empty(dir: &Path, layers: usize) -> Self {
        Self { dir: dir.to_owned(), files: (0..layers).map(|_| None).collect() }
    }

    pub fn file(&self, layer: usize) -> Option<&BankFile> {
        self.files.get(layer)?.as_ref()
    }

    /// Opens the mirror in `dir`. One that has no banks, or one that differs from this drive's, is
    /// passed over with a warning.
    pub fn mirror(&self, dir: &Path, manifest: &Manifest, access: Access) -> Option<Self> {
        self.try_mirror(dir, manifest, access).inspect_err(|cause| warn_of_loss(dir, cause)).ok()
    }

    fn try_mirror(&self, dir: &Path, manifest: &Manifest, access: Access) -> Result<Self, String> {
        dir.read_dir().map_err(|cause| cause.to_string())?;
        let mut files: Vec<_> = self.files.iter().map(|_| None).collect();
        for bank in manifest.banks().iter().filter(|bank| dir.join(&bank.file).exists()) {
            let own = self.file(bank.layer).expect("the container has every bank");
            // Only samples of a mirror are compared, and a bad copy must not change a token.
            let records = manifest.record_checksums_of(bank.layer);
            let copy = BankFile::open(dir, bank, records, access, CheckPolicy::EveryRead);
            let copy = copy.map_err(|error| error.to_string())?;
            if !are_alike(&own.file, &copy.file).map_err(|error| error.to_string())? {
                return Err(format!("its {} differs from the container's", bank.file));
            }
            files[bank.layer] = Some(copy);
        }
        match files.iter().any(Option::is_some) {
            true => Ok(Self { dir: dir.to_owned(), files }),
            false => Err("it holds none of the container's banks".into()),
        }
    }
}

/// Compares samples of two banks, which is enough to notice one from another conversion. Damage to
/// a copy shows later, in its records' checksums.
fn are_alike(own: &DirectFile, copy: &DirectFile) -> Result<bool, waste_io::Error> {
    let len = own.size().min(SAMPLE_BYTES as u64);
    let (mut ours, mut theirs) = (vec![0; len as usize], vec![0; len as usize]);
    for sample in 0..SAMPLES {
        let offset = (own.size() - len) * sample / (SAMPLES - 1);
        if copy.size() == own.size() {
            own.read_exact_at(&mut ours, offset)?;
            copy.read_exact_at(&mut theirs, offset)?;
        }
        if copy.size() != own.size() || ours != theirs {
            return Ok(false);
        }
    }
    Ok(true)
}

pub(crate) fn warn_of_loss(dir: &Path, cause: impl Display) {
    tracing::warn!("{}: {cause}; going on without this copy of the experts", dir.display());
}
