//! The folder being written: who may write there, and what an earlier run left.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use waste_format::{
    Bank, CODEBOOKS_FILE, Codebooks, Container, MANIFEST_FILE, Manifest, TRUNK_FILE, VECTOR,
    read_json, write_atomic,
};

use crate::calibrate::streams_file;
use crate::progress::Reporter;
use crate::side_files::{self, CHAT_FILE, SideFiles};
use crate::{Error, Result};

/// It stays after the conversion: removing it would let two newcomers lock two different files.
const LOCK_FILE: &str = ".lock";
const JOURNAL_FILE: &str = "conversion.json";
pub(crate) const PARTIAL_TRUNK_FILE: &str = "trunk.bin.part";
const MANIFEST_KEY: &str = "conversion";

/// What a conversion makes. Work is shared between runs only if their fingerprints are equal.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Recipe {
    /// A hash of the source's headers, samples of its weights, the layout and the encoder.
    pub fingerprint: String,
    /// The settings, for people.
    pub settings: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hub_id: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
}

/// The record of an unfinished conversion. A finished bank needs none: it has its final name.
#[derive(Serialize, Deserialize)]
struct Journal {
    #[serde(flatten)]
    recipe: Recipe,
    /// The leading tensors that are durably in the partial trunk.
    trunk_tensors: usize,
}

/// A locked output folder.
pub(crate) struct Output {
    dir: PathBuf,
    journal: Journal,
    _lock: File,
}

/// The recipe of the unfinished conversion in `dir`, if there is one.
pub(crate) fn unfinished(dir: &Path) -> Option<Recipe> {
    read_journal(dir).map(|journal| journal.recipe)
}

fn read_journal(dir: &Path) -> Option<Journal> {
    serde_json::from_value(read_json(&dir.join(JOURNAL_FILE)).ok()?).ok()
}

impl Output {
    /// Takes the folder for `recipe`, keeping whatever the same recipe left there.
    pub fn claim(dir: &Path, recipe: Recipe, replace: bool) -> Result<Self> {
        fs::create_dir_all(dir).map_err(Error::io(dir))?;
        let path = dir.join(LOCK_FILE);
        let lock = File::options().create(true).append(true).read(true).open(&path);
        let lock = lock.map_err(Error::io(&path))?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(Error::Busy(dir.to_owned())),
            Err(TryLockError::Error(cause)) => {
                tracing::warn!("{}: cannot lock out other conversions: {cause}", dir.display());
            }
        }
        let journal = Journal { recipe, trunk_tensors: 0 };
        let mut output = Self { dir: dir.to_owned(), journal, _lock: lock };

        let same = |other: &Recipe| other.fingerprint == output.journal.recipe.fingerprint;
        let stranger = if output.path(MANIFEST_FILE).exists() {
            match published(dir) {
                Some(other) if same(&other) => None,
                Some(other) => Some(format!("another container ({})", other.settings)),
                None => Some("another container".to_owned()),
            }
        } else if let Some(journal) = read_journal(dir) {
            let Journal { recipe, trunk_tensors } = journal;
            if same(&recipe) {
                output.journal.trunk_tensors = trunk_tensors;
                None
            } else if output.weight_files()?.is_empty() {
                None
            } else {
                let settings = recipe.settings;
                Some(format!("an unfinished conversion of other weights or settings ({settings})"))
            }
        } else {
            output.weight_files()?.first().map(|name| format!("{name} of an unknown conversion"))
        };
        match stranger {
            Some(_) if replace => output.clear()?,
            Some(what) => return Err(Error::Occupied { dir: dir.to_owned(), what }),
            None => {}
        }
        Ok(output)
    }

    /// The finished container, if it is sound once its missing side files are back.
    ///
    /// Files that contradict its checksums are removed while the manifest can still tell them, or
    /// the next manifest would vouch for them.
    pub fn finished(
        &self,
        side_files: &SideFiles,
        reporter: &mut Reporter,
    ) -> Result<Option<Container>> {
        let Ok(manifest) = Manifest::load(&self.dir) else { return Ok(None) };
        for path in reporter.during(|progress| manifest.damaged_files(&self.dir, progress))? {
            tracing::warn!("{} is damaged or from another container; redoing it", path.display());
            fs::remove_file(&path).map_err(Error::io(&path))?;
        }
        self.write_side_files(side_files)?;
        Ok(Container::open(&self.dir).ok())
    }

    /// Records the recipe, and makes sure that the folder does not open while it is written.
    pub fn begin(&mut self, side_files: &SideFiles) -> Result<()> {
        self.record_trunk(self.journal.trunk_tensors)?;
        self.remove(MANIFEST_FILE)?;
        for (name, _) in side_files.iter().filter(|(name, _)| *name != CHAT_FILE) {
            self.remove(name)?;
        }
        self.write_side_files(side_files)
    }

    /// Writes those that are missing. The others may hold the user's edits.
    fn write_side_files(&self, side_files: &SideFiles) -> Result<()> {
        for (name, bytes) in side_files.iter().filter(|(name, _)| !self.path(name).exists()) {
            write_atomic(&self.path(name), bytes)?;
        }
        Ok(())
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    /// The size of a file, or 0.
    pub fn size(&self, name: &str) -> u64 {
        fs::metadata(self.path(name)).map_or(0, |metadata| metadata.len())
    }

    /// How many leading trunk tensors are written.
    pub fn trunk_tensors(&self, manifest: &Manifest) -> usize {
        if self.size(TRUNK_FILE) == manifest.trunk_file_bytes() {
            return manifest.trunk().len();
        }
        let size = self.size(PARTIAL_TRUNK_FILE);
        let recorded = manifest.trunk().iter().take(self.journal.trunk_tensors);
        recorded.take_while(|entry| entry.scales.end <= size).count()
    }

    pub fn record_trunk(&mut self, tensors: usize) -> Result<()> {
        self.journal.trunk_tensors = tensors;
        let text = serde_json::to_vec_pretty(&self.journal).expect("a journal is plain data");
        Ok(write_atomic(&self.path(JOURNAL_FILE), &text)?)
    }

    /// Whether a layer's bank and codebooks are written.
    pub fn has_layer(&self, manifest: &Manifest, bank: &Bank) -> bool {
        let all = manifest.codebook_bytes();
        let share = all / manifest.banks().len() as u64;
        self.size(&bank.file) == bank.bytes
            && (self.size(&codebooks_part(bank)) == share || self.size(CODEBOOKS_FILE) == all)
    }

    /// The codebook entries of a layer that is written.
    pub fn codebooks(&self, manifest: &Manifest, bank: &Bank) -> Result<Vec<[u16; VECTOR]>> {
        let layout = manifest.record_layout();
        let Some(vq) = layout.format().vq() else { return Ok(Vec::new()) };
        let share = manifest.codebook_bytes() as usize / manifest.banks().len();
        let (name, start) = match codebooks_part(bank) {
            part if self.size(&part) == share as u64 => (part, 0),
            _ => {
                let earlier = manifest.banks().iter().take_while(|other| other.layer != bank.layer);
                (CODEBOOKS_FILE.to_owned(), earlier.count() * share)
            }
        };
        let path = self.path(&name);
        let bytes = fs::read(&path).map_err(Error::io(&path))?;
        let bytes = bytes.get(start..start + share);
        let bytes = bytes.ok_or_else(|| Error::checkpoint(path.display(), "cut short"))?;
        Ok(Codebooks::decode(vq, layout.codebook_base(bank.layer), bytes, &path)?)
    }

    /// Removes the calibration text's streams, which vouch for the layers before them.
    pub fn forget_streams(&self, manifest: &Manifest) -> Result<()> {
        (1..=manifest.model().layers.len()).try_for_each(|layer| self.remove(&streams_file(layer)))
    }

    /// Joins the codebooks and writes the manifest. The checksums are taken from the files, so they
    /// are the same however many runs wrote those.
    pub fn publish(&self, mut manifest: Manifest, reporter: &mut Reporter) -> Result<Container> {
        if self.size(CODEBOOKS_FILE) != manifest.codebook_bytes() {
            let mut joined = Vec::new();
            for path in manifest.banks().iter().map(|bank| self.path(&codebooks_part(bank))) {
                joined.extend(fs::read(&path).map_err(Error::io(&path))?);
            }
            write_atomic(&self.path(CODEBOOKS_FILE), &joined)?;
        }
        reporter.during(|progress| manifest.record_checksums(&self.dir, progress))?;
        let recipe = serde_json::to_value(&self.journal.recipe).expect("a recipe is plain data");
        manifest.set_extra(MANIFEST_KEY, recipe);
        Ok(Container::publish(&self.dir, manifest)?)
    }

    /// Removes what only an unfinished conversion needs.
    pub fn tidy(&self, manifest: &Manifest) -> Result<()> {
        manifest.banks().iter().try_for_each(|bank| self.remove(&codebooks_part(bank)))?;
        self.forget_streams(manifest)?;
        self.remove(JOURNAL_FILE)
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        match fs::remove_file(self.path(name)) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                Err(Error::io(&self.path(name))(cause))
            }
            _ => Ok(()),
        }
    }

    fn weight_files(&self) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in fs::read_dir(&self.dir).map_err(Error::io(&self.dir))? {
            let name = entry.map_err(Error::io(&self.dir))?.file_name();
            let name = name.to_string_lossy();
            let stem = name.strip_suffix(".tmp").unwrap_or(&name);
            let per_layer = stem.strip_suffix(".bin").and_then(|stem| stem.split_once("-L"));
            if [TRUNK_FILE, PARTIAL_TRUNK_FILE, CODEBOOKS_FILE].contains(&stem)
                || matches!(per_layer, Some(("experts" | "codebooks" | "activations", n)) if n.parse::<u16>().is_ok())
            {
                names.push(name.into_owned());
            }
        }
        names.sort();
        Ok(names)
    }

    /// Removes another recipe's work, starting with what vouches for it.
    fn clear(&self) -> Result<()> {
        let weights = self.weight_files()?;
        let names = [JOURNAL_FILE, MANIFEST_FILE].into_iter().chain(side_files::NAMES);
        if self.path(CHAT_FILE).exists() {
            tracing::warn!("keeping {}", self.path(CHAT_FILE).display());
        }
        names.chain(weights.iter().map(String::as_str)).try_for_each(|name| self.remove(name))
    }
}

fn published(dir: &Path) -> Option<Recipe> {
    serde_json::from_value(Manifest::load(dir).ok()?.extra(MANIFEST_KEY)?.clone()).ok()
}

/// The file with one layer's codebooks, until all are joined.
pub(crate) fn codebooks_part(bank: &Bank) -> String {
    format!("codebooks-L{}.bin", bank.layer)
}
