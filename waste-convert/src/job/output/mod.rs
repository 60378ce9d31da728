//! The folder being written: who may write there, and what an earlier run left.

mod activations;
mod parts;
mod recipe;
mod tables;

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use waste_format::{
    AtomicFile, CODEBOOKS_FILE, Container, MANIFEST_FILE, Manifest, TRUNK_FILE, read_json,
    write_atomic,
};

pub(super) use self::activations::{ActivationReader, activations_file};
pub(super) use self::parts::TRUNK_CHECKSUM_FILE;
use self::parts::codebooks_part;
pub(super) use self::recipe::{OutputRecords, Recipe, RunRecord};
pub(super) use self::tables::partial_table;
use crate::disk::{Lock, entry_names, remove_file};
use crate::progress::Reporter;
use crate::source::side_files::{self, CHAT_FILE, SideFiles};
use crate::{Error, Result};

pub(crate) const JOURNAL_FILE: &str = "conversion.json";
pub(crate) const PARTIAL_TRUNK_FILE: &str = "trunk.bin.part";
const MANIFEST_KEY: &str = "conversion";

/// The content of `conversion.json`. Banks need no entry, because a bank gets its final name only
/// when it is finished. The file stays after the conversion, so that a lost manifest can be written
/// again.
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
    run: RunRecord,
    _lock: Lock,
}

/// The recipe of the conversion in `dir`, finished or not, if there is one.
pub(crate) fn earlier(dir: &Path) -> Option<Recipe> {
    read_journal(dir).map(|journal| journal.recipe)
}

/// The settings of the conversion in `dir`, from whichever record of it is left.
pub(crate) fn earlier_settings(dir: &Path) -> Option<String> {
    let of_a_run = || {
        let name = entry_names(dir).ok()?.into_iter().find(|name| RunRecord::is_file_name(name))?;
        Some(serde_json::from_value::<RunRecord>(read_json(&dir.join(name)).ok()?).ok()?.settings)
    };
    published_recipe(dir).or_else(|| earlier(dir)).map(|recipe| recipe.settings).or_else(of_a_run)
}

/// Whether `dir` holds an unfinished conversion that a run with this identity would resume.
pub(crate) fn holds_unfinished(dir: &Path, identity: &OutputRecords) -> bool {
    let read =
        |name: &String| serde_json::from_value::<RunRecord>(read_json(&dir.join(name)).ok()?).ok();
    let mut names = entry_names(dir).unwrap_or_default();
    names.retain(|name| RunRecord::is_file_name(name));
    !names.is_empty()
        && !dir.join(MANIFEST_FILE).exists()
        && names.iter().all(|name| read(name).is_some_and(|run| run.agrees_with(&identity.run)))
}

/// Whether any weights have been written in `dir`. Until then, a conversion leaves nothing to lose.
pub(crate) fn holds_weights(dir: &Path) -> bool {
    entry_names(dir).is_ok_and(|names| names.iter().any(|name| is_weights(name)))
}

fn read_journal(dir: &Path) -> Option<Journal> {
    serde_json::from_value(read_json(&dir.join(JOURNAL_FILE)).ok()?).ok()
}

impl Output {
    /// Locks the folder, and keeps whatever the same conversion left there. Other content is an
    /// error, unless `replace` is set and `check_can_replace` passes. That is told the bytes which
    /// replacing would free.
    pub fn claim(
        dir: &Path,
        identity: OutputRecords,
        replace: bool,
        check_can_replace: impl Fn(u64) -> Result<()>,
    ) -> Result<Self> {
        let OutputRecords { recipe, run } = identity;
        let (lock, earlier) = (Lock::take(dir)?, read_journal(dir));
        let recorded = earlier.as_ref().map_or(0, |journal| journal.trunk_tensors);
        let journal = Journal { recipe, trunk_tensors: 0 };
        let mut output = Self { dir: dir.to_owned(), journal, run, _lock: lock };

        let same = |other: &Recipe| other.fingerprint == output.journal.recipe.fingerprint;
        let other_work = |settings: &str| {
            Some(format!("an unfinished conversion of other weights or settings ({settings})"))
        };
        let (run_files, weights) =
            (output.files(RunRecord::is_file_name)?, output.files(is_weights)?);
        let conflicting: Vec<_> =
            run_files.iter().filter_map(|name| output.conflicting(name)).collect();
        // A manifest that cannot be read is written anew, if the journal knows the weights.
        let is_published =
            Manifest::load(dir).is_ok() || output.path(MANIFEST_FILE).exists() && earlier.is_none();
        let side_file = side_files::NAMES.into_iter().find(|name| output.path(name).exists());
        let other_content = match (weights.first(), conflicting.first(), earlier) {
            _ if is_published => match published_recipe(dir) {
                Some(other) if same(&other) => None,
                Some(other) => Some(format!("another container ({})", other.settings)),
                None => Some("another container".to_owned()),
            },
            (None, _, None) => side_file.map(|name| format!("{name} of another model")),
            (None, ..) => None,
            (_, Some((name, settings)), _) => other_work(&format!("{name}: {settings}")),
            _ if run_files.iter().any(|name| RunRecord::is_file_name(name)) => None,
            (_, _, Some(journal)) if same(&journal.recipe) => None,
            (_, _, Some(journal)) => other_work(&journal.recipe.settings),
            (Some(name), ..) => Some(format!("{name} of an unknown conversion")),
        };
        match other_content {
            Some(_) if replace => {
                check_can_replace(weights.iter().map(|name| output.size(name)).sum())?;
                output.clear()?;
            }
            Some(what) => return Err(Error::Occupied { dir: dir.to_owned(), what }),
            None => conflicting.iter().try_for_each(|(name, _)| output.remove(name))?,
        }
        output.remove_temporary_files()?;
        if output.size(PARTIAL_TRUNK_FILE) > 0 {
            output.journal.trunk_tensors = recorded;
        }
        Ok(output)
    }

    /// Deletes the temporary files of killed runs, so that they do not count against the free
    /// space. This run might never overwrite them.
    fn remove_temporary_files(&self) -> Result<()> {
        let records = [JOURNAL_FILE, MANIFEST_FILE, TRUNK_CHECKSUM_FILE, CHAT_FILE];
        for name in entry_names(&self.dir)? {
            let Some(name) = name.strip_suffix(".tmp") else { continue };
            let is_named = records.contains(&name) || side_files::NAMES.contains(&name);
            if is_named || is_weights(name) || RunRecord::is_file_name(name) {
                AtomicFile::remove_leftover(&self.path(name));
            }
        }
        Ok(())
    }

    /// If the file `name` is a run record that contradicts this run's, returns its name and
    /// settings.
    fn conflicting<'a>(&self, name: &'a str) -> Option<(&'a str, String)> {
        if !RunRecord::is_file_name(name) || name == self.run.file_name() {
            return None;
        }
        let run = read_json(&self.path(name)).ok().map(serde_json::from_value::<RunRecord>);
        match run.and_then(|run| run.ok()) {
            Some(run) if run.agrees_with(&self.run) => None,
            Some(run) => Some((name, run.settings)),
            None => Some((name, "unreadable".to_owned())),
        }
    }

    /// Returns the finished container, if there is one and it is sound. Missing side files are
    /// written again.
    ///
    /// Files that contradict their checksums are removed now, because the next manifest would
    /// record new checksums for them. If `check_can_redo` fails, damaged weights are kept and are
    /// an error.
    pub fn finished(
        &self,
        planned: &Manifest,
        side_files: &SideFiles,
        check_can_redo: impl Fn() -> Result<()>,
        reporter: &mut Reporter,
    ) -> Result<Option<Container>> {
        let manifest = Manifest::load(&self.dir).ok();
        let damaged = match &manifest {
            Some(manifest) => {
                reporter.during(|progress| manifest.damaged_files(&self.dir, progress))?
            }
            None => Vec::from_iter(self.is_trunk_damaged(reporter)?.then(|| self.path(TRUNK_FILE))),
        };
        for path in damaged {
            if path.extension().is_some_and(|end| end == "bin") && check_can_redo().is_err() {
                let reason = "damaged, and the source has been reclaimed; download the shards \
                              that it is made from, delete it, and convert again";
                return Err(Error::checkpoint(path.display(), reason));
            }
            tracing::warn!("{} is damaged or from another container; redoing it", path.display());
            fs::remove_file(&path).map_err(Error::io(&path))?;
        }
        // A container that lacks the checkpoint's own output head needs its trunk written again.
        if manifest
            .is_none_or(|found| found.model().head.is_some() != planned.model().head.is_some())
        {
            return Ok(None);
        }
        self.write_side_files(side_files)?;
        Ok(Container::open(&self.dir).ok())
    }

    /// Records the recipe, which comes before any weight is written, and renews the side files.
    pub fn begin(&mut self, side_files: &SideFiles) -> Result<()> {
        write_atomic(&self.path(&self.run.file_name()), &self.run.to_bytes())?;
        self.record_trunk(self.journal.trunk_tensors)?;
        for (name, _) in side_files.iter().filter(|(name, _)| *name != CHAT_FILE) {
            self.remove(name)?;
        }
        self.write_side_files(side_files)
    }

    /// Writes the side files that are missing. Existing ones may hold the user's edits.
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

    /// Saves the journal, with this many leading trunk tensors listed as written.
    pub fn record_trunk(&mut self, tensors: usize) -> Result<()> {
        self.journal.trunk_tensors = tensors;
        let text = serde_json::to_vec_pretty(&self.journal).expect("a journal is plain data");
        Ok(write_atomic(&self.path(JOURNAL_FILE), &text)?)
    }

    /// Removes the calibration text's activations, so that no layer counts as calibrated.
    pub fn remove_activations(&self, manifest: &Manifest) -> Result<()> {
        (1..=manifest.model().layers.len())
            .try_for_each(|layer| self.remove(&activations_file(layer)))
    }

    /// Joins the codebooks and writes the manifest. The checksums are taken from the files, so they
    /// are the same however many runs wrote those.
    pub fn publish(&self, mut manifest: Manifest, reporter: &mut Reporter) -> Result<Container> {
        self.join_codebooks(&manifest)?;
        self.record_trunk_checksum(reporter)?;
        reporter.during(|progress| manifest.record_checksums(&self.dir, progress))?;
        let recipe = serde_json::to_value(&self.journal.recipe).expect("a recipe is plain data");
        manifest.set_extra(MANIFEST_KEY, recipe);
        Ok(Container::publish(&self.dir, manifest)?)
    }

    /// Removes what only an unfinished conversion needs.
    pub fn tidy(&mut self, manifest: &Manifest) -> Result<()> {
        manifest.banks().iter().try_for_each(|bank| self.remove(&codebooks_part(bank)))?;
        manifest.tables().iter().try_for_each(|table| self.remove_partial_table(table))?;
        self.remove_activations(manifest)?;
        // Killed runs leave temporary files, which also come along when folders are copied
        // together.
        let temporary = self.files(is_weights)?.into_iter().filter(|name| name.ends_with(".tmp"));
        let records = self.files(RunRecord::is_file_name)?;
        self.remove(PARTIAL_TRUNK_FILE)?;
        if read_journal(&self.dir).is_none_or(|journal| journal.trunk_tensors > 0) {
            self.record_trunk(0)?;
        }
        temporary.chain(records).try_for_each(|name| self.remove(&name))
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        remove_file(&self.path(name))
    }

    /// The files of some kind, whether under their final or their temporary names.
    fn files(&self, is_wanted: impl Fn(&str) -> bool) -> Result<Vec<String>> {
        let mut names = entry_names(&self.dir)?;
        names.retain(|name| is_wanted(name.strip_suffix(".tmp").unwrap_or(name)));
        Ok(names)
    }

    /// Removes another recipe's work.
    fn clear(&self) -> Result<()> {
        if self.path(CHAT_FILE).exists() {
            tracing::warn!("keeping {}", self.path(CHAT_FILE).display());
        }
        let mut names =
            [JOURNAL_FILE, MANIFEST_FILE, TRUNK_CHECKSUM_FILE].into_iter().chain(side_files::NAMES);
        names.try_for_each(|name| self.remove(name))?;
        // The run records go last, so that an interruption leaves no weights that could be taken
        // for ours.
        let files = [self.files(is_weights)?, self.files(RunRecord::is_file_name)?];
        files.iter().flatten().try_for_each(|name| self.remove(name))
    }
}

/// Whether `name` is a file of weights or activations that a conversion writes.
fn is_weights(name: &str) -> bool {
    let table = tables::SUFFIXES.iter().find_map(|suffix| name.strip_suffix(suffix));
    let whole = table.filter(|table| table.starts_with("ngrams-")).unwrap_or(name);
    let per_layer = whole.strip_suffix(".bin").and_then(|stem| stem.split_once("-L"));
    [TRUNK_FILE, PARTIAL_TRUNK_FILE, CODEBOOKS_FILE].contains(&name)
        || matches!(per_layer, Some(("experts" | "ngrams" | "codebooks" | "activations", n)) if n.parse::<u16>().is_ok())
}

fn published_recipe(dir: &Path) -> Option<Recipe> {
    serde_json::from_value(Manifest::load(dir).ok()?.extra(MANIFEST_KEY)?.clone()).ok()
}
