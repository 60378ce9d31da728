//! Deleting the shards that a conversion will never read again.
//!
//! A shard is deleted in three durable steps: its summary is copied, its name is listed, and its
//! file is removed. After any of them, a later run finds the same tensors and the same fingerprint.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use waste_format::{Bank, ExpertRecord, Model, RecordLayout, TableEntry, write_atomic};
use waste_io::AlignedBuf;

use super::output::Output;
use super::plan::Plan;
use super::work::RemainingWork;
use crate::progress::Reporter;
use crate::source::{
    RECLAIMED, RECLAIMED_HEADERS, ShardFile, ShardList, ShardSummary, SourceFiles, remove_links,
};
use crate::verify::tables::{RUN_BYTES, TableScan};
use crate::{Damage, Error, Reclaim, Result};

/// Deletes the shards of a source folder as a conversion finishes with them.
pub(super) struct Reclaimer<'a> {
    plan: &'a Plan,
    dir: PathBuf,
    is_dry: bool,
    /// The shards that hold converted tensors, and that this run has not dealt with.
    left: BTreeSet<&'a Arc<str>>,
    /// The banks and tables that this run has read back.
    checked: BTreeSet<&'a str>,
}

/// Fails if one of the two folders is inside the other.
pub(super) fn check_apart(source: &Path, out: &Path) -> Result<()> {
    let real = |path: &Path| {
        let path = std::path::absolute(path).ok()?;
        let base = path.ancestors().find(|base| base.exists())?;
        Some(base.canonicalize().ok()?.join(path.strip_prefix(base).ok()?))
    };
    match real(source).zip(real(out)) {
        Some((a, b)) if a.starts_with(&b) || b.starts_with(&a) => Err(Error::Usage(format!(
            "cannot reclaim: one of {} and {} holds the other",
            source.display(),
            out.display()
        ))),
        _ => Ok(()),
    }
}

impl<'a> Reclaimer<'a> {
    /// Returns `None` unless shards are to be reclaimed. It warns at once about those that will not
    /// be deleted.
    pub fn new(files: &SourceFiles, plan: &'a Plan, mode: Reclaim) -> Option<Self> {
        let dir = files.folder().filter(|_| mode != Reclaim::Off)?.to_owned();
        let mut left: BTreeSet<_> = plan.used_shards().collect();
        left.retain(|name| dir.join(&***name).symlink_metadata().is_ok());
        let is_shared = |path: &Path| path.exists() && ShardFile::find(path).is_none();
        let kept = left.extract_if(.., |name| is_shared(&dir.join(&***name)));
        warn_kept(&kept.map(|name| dir.join(&**name)).collect::<Vec<_>>());
        Some(Self { plan, dir, is_dry: mode == Reclaim::Dry, left, checked: BTreeSet::new() })
    }

    /// The bytes that are freed on the disk of `out` after each step of `work`, if `rest` is left
    /// undone.
    pub fn freed_bytes(&self, work: &RemainingWork, rest: &RemainingWork, out: &Path) -> Vec<u64> {
        let mut later: BTreeSet<_> = rest.shards(self.plan).into_iter().flatten().collect();
        let freed = |name: &str| {
            let file = ShardFile::find(&self.dir.join(name)).filter(|_| !self.is_dry)?.file;
            Some(file.metadata().ok().filter(|_| waste_io::same_volume(&file, out))?.len())
        };
        let gain = |step: BTreeSet<_>| {
            step.into_iter().filter(|&name| later.insert(name)).filter_map(freed).sum()
        };
        let mut gains: Vec<u64> = work.shards(self.plan).into_iter().rev().map(gain).collect();
        gains.reverse();
        gains
    }

    /// Deletes every shard that `remaining` does not need, once the files made from it prove sound.
    pub fn delete_unneeded(
        &mut self,
        files: &SourceFiles,
        output: &Output,
        remaining: &RemainingWork,
        reporter: &mut Reporter,
    ) -> Result<()> {
        let plan = self.plan;
        let needed: BTreeSet<_> = remaining.shards(plan).into_iter().flatten().collect();
        let unneeded: Vec<_> =
            self.left.extract_if(.., |name| !needed.contains(&***name)).collect();
        for name in unneeded {
            for (bank, input) in plan.manifest.banks().iter().zip(&plan.banks) {
                if input.shards.contains(name) && self.checked.insert(&bank.file) {
                    let layout = plan.manifest.layout_of(bank.layer);
                    read_back(&output.path(&bank.file), bank, layout, reporter)?;
                }
            }
            for (number, table) in plan.manifest.tables().iter().enumerate() {
                let is_source = plan.table_shards(number).any(|shard| shard == name);
                if is_source && self.checked.insert(&table.file) {
                    read_table_back(output.dir(), plan.manifest.model(), table, reporter)?;
                }
            }
            self.delete(files, name)?;
        }
        Ok(())
    }

    fn delete(&self, files: &SourceFiles, name: &str) -> Result<()> {
        let path = self.dir.join(name);
        if self.plan.shards.reclaimed.contains(name) {
            // A run that was killed after deleting a blob may have left the link to it.
            return if path.exists() || self.is_dry { Ok(()) } else { remove_links(&path) };
        }
        if self.is_dry {
            tracing::info!("would delete {}", path.display());
            return Ok(());
        }
        let Some((file, _lock)) = ShardFile::find_and_lock(&path)? else {
            warn_kept(&[path]);
            return Ok(());
        };
        let headers = self.dir.join(RECLAIMED_HEADERS);
        fs::create_dir_all(&headers).map_err(Error::io(&headers))?;
        write_atomic(&headers.join(name), &ShardSummary::read(files, name)?.bytes)?;
        ShardList::open(&self.dir, RECLAIMED)?.set(name, true)?;
        file.delete()?;
        tracing::info!("deleted {}", path.display());
        Ok(())
    }
}

fn warn_kept(shards: &[PathBuf]) {
    let bytes = waste_io::format_size(
        shards.iter().filter_map(|path| Some(path.metadata().ok()?.len())).sum(),
    );
    match shards {
        [] => {}
        [shard] => tracing::warn!(
            "keeping {} ({bytes}): it links to a file that others may use",
            shard.display()
        ),
        [first, ..] => tracing::warn!(
            "keeping {} shards ({bytes}), such as {}: they link to files that others may use",
            shards.len(),
            first.display()
        ),
    }
}

/// Checks the header and the checksum of every record.
fn read_back(
    path: &Path,
    bank: &Bank,
    layout: &RecordLayout,
    reporter: &mut Reporter,
) -> Result<()> {
    let mut file = File::open(path).map_err(Error::io(path))?;
    let mut bytes = vec![0; layout.record_bytes()];
    for expert in 0..bank.experts {
        file.read_exact(&mut bytes).map_err(Error::io(path))?;
        let record = ExpertRecord::parse(&bytes, bank.layer, expert, layout);
        record.and_then(|record| record.verify_crc()).map_err(|fault| {
            let advice = "its shards are kept, so delete this file and convert again";
            Error::checkpoint(path.display(), format!("expert {expert}: {fault}; {advice}"))
        })?;
        reporter.report()?;
    }
    sync(path)
}

/// Checks every page.
fn read_table_back(
    dir: &Path,
    model: &Model,
    entry: &TableEntry,
    reporter: &mut Reporter,
) -> Result<()> {
    let path = dir.join(&entry.file);
    let refuse = |fault: String| {
        let reason = Damage::new(&path, fault).reason;
        Error::checkpoint(path.display(), format!("{reason}; its shards are kept"))
    };
    let scan = TableScan::open(dir, model, entry).map_err(refuse)?;
    let buffer = AlignedBuf::zeroed(RUN_BYTES);
    let mut buffer = buffer.map_err(|cause| Error::io(&path)(std::io::Error::other(cause)))?;
    for run in scan.runs() {
        scan.check_run(run, &mut buffer).map_err(refuse)?;
        reporter.report()?;
    }
    scan.finish().map_err(refuse)?;
    sync(&path)
}

/// A file that was copied here may not have reached the disk.
fn sync(path: &Path) -> Result<()> {
    // Windows syncs no read-only handle.
    let synced = File::options()
        .append(true)
        .open(path)
        .map_or(Ok(()), |file| waste_format::sync_file(&file));
    synced.map_err(Error::io(path))
}
