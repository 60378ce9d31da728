//! Checking a finished container against its checksums, and against its source.

mod compare;
mod scan;
pub(crate) mod tables;

use std::fmt;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use waste_format::{Container, Manifest};

use crate::{Error, Result};
pub use compare::{Comparison, WeightError};

/// What [`verify`] found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Verdict {
    /// Every damaged part. The container is sound if there is none.
    pub damage: Vec<Damage>,
    /// The chat and vision settings that have changed or gone since the conversion. People may edit
    /// those, so it is no damage.
    pub edited: Vec<PathBuf>,
    /// The bytes of the trunk, the banks and the n-gram tables that were read.
    pub bytes: u64,
    /// Whether the trunk and the codebooks have checksums. Those of the C engine have none, so only
    /// their sizes and numbers that are not finite can be checked.
    pub has_checksums: bool,
    /// The error of the weights, if a source was given and the container opens.
    pub comparison: Option<Comparison>,
}

/// A damaged part of a container.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Damage {
    /// Its file.
    pub path: PathBuf,
    /// What is wrong, naming the tensor or the expert if there is one.
    pub reason: String,
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}", self.path.display(), self.reason)
    }
}

impl Damage {
    pub(crate) fn new(path: &Path, reason: impl fmt::Display) -> Self {
        // Errors of reading start with the path themselves.
        let (reason, prefix) = (reason.to_string(), format!("{}: ", path.display()));
        Self { path: path.to_owned(), reason: reason.trim_start_matches(&prefix).to_owned() }
    }
}

/// Reads the whole container in `dir`, past the page cache, and lists what is damaged. With the
/// checkpoint folder `source`, it also compares a sample of the weights.
///
/// `progress` gets the bytes read and the bytes in all, and may cancel.
///
/// # Errors
///
/// If the manifest or the source is unusable. Damage to any other file is part of the result.
pub fn verify(
    dir: impl AsRef<Path>,
    source: Option<&Path>,
    mut progress: impl FnMut(u64, u64) -> ControlFlow<()>,
) -> Result<Verdict> {
    let dir = dir.as_ref();
    let mut report = |done, total| match progress(done, total) {
        ControlFlow::Continue(()) => Ok(()),
        ControlFlow::Break(()) => Err(Error::Format(waste_format::Error::Cancelled)),
    };
    let opened = Container::open(dir);
    let manifest =
        opened.as_ref().map_or_else(|_| Manifest::load(dir), |c| Ok(c.manifest().clone()))?;
    let has_checksums = manifest.trunk().iter().all(|entry| entry.crc.is_some());
    let mut verdict =
        Verdict { has_checksums, edited: manifest.edited_files(dir), ..Verdict::default() };

    // The source is compared first, so that a wrong one is reported before a terabyte has been
    // read.
    let mut mismatches = Vec::new();
    if let (Some(source), Ok(container)) = (source, &opened) {
        let comparison = compare::with_source(container, source, &mut mismatches, || report(0, 0))?;
        verdict.comparison = Some(comparison);
    }
    verdict.bytes = scan::weights(dir, &manifest, has_checksums, &mut verdict.damage, report)?;

    // These checks name only a file, so they are left out for files in which the scan found damage.
    for error in manifest.check_small_parts(dir).into_iter().chain(opened.err()) {
        let path = match &error {
            waste_format::Error::Io { path, .. } | waste_format::Error::Invalid { path, .. } => {
                path
            }
            _ => return Err(error.into()),
        };
        if verdict.damage.iter().all(|damage| damage.path != *path) {
            verdict.damage.push(Damage::new(path, &error));
        }
    }
    verdict.damage.extend(mismatches);
    Ok(verdict)
}
