//! The part of a save that touches the disk, which any thread can do.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, io};

use waste_io::AlignedBuf;

use super::entry::EntryHeader;
use super::folder::EntryFile;
use crate::Session;

/// The files that a save has yet to write, from [`Prefixes::start_save`](super::Prefixes::start_save).
///
/// It must go back to [`Prefixes::finish_save`](super::Prefixes::finish_save), since the store keeps
/// room for these files until then.
#[derive(Default)]
#[must_use]
pub struct PendingSave {
    /// The files of entries that have been evicted.
    pub(super) obsolete: Vec<EntryFile>,
    /// Files that have been used since their time was last set, each with the time of that use.
    pub(super) used: Vec<(EntryFile, u64)>,
    pub(super) files: Vec<PendingFile>,
    /// Files of a prompt's progress that are to go once all of `files` are written.
    pub(super) outdated: Vec<EntryFile>,
    /// Those of them that have gone.
    pub(super) replaced: Vec<EntryFile>,
    /// Whether some part of the session has room neither in RAM nor on disk.
    pub(super) is_partial: bool,
}

// `Prefixes` holds a pending save, and its public API includes these traits. An `io::Error` lacks
// them, but nothing here changes one, so a panic cannot leave it half updated.
impl UnwindSafe for PendingSave {}
impl RefUnwindSafe for PendingSave {}

/// One file of a pending save, and the outcome of writing it.
pub(super) struct PendingFile {
    pub file: EntryFile,
    pub header: EntryHeader,
    pub used: u64,
    pub source: Source,
    /// It is `None` until the write has been tried.
    pub outcome: Option<io::Result<()>>,
}

/// Where the content of a file is until it has been written.
pub(super) enum Source {
    /// In the store's own copy, which counts as its memory and cannot be evicted meanwhile.
    Pinned(Arc<AlignedBuf>),
    /// In a copy that the session took during a pass, and that still counts as the session's memory.
    Snapshot(Arc<AlignedBuf>),
    Session,
}

impl PendingSave {
    /// Whether there is nothing for [`write`](Self::write) to do.
    pub fn is_empty(&self) -> bool {
        self.obsolete.is_empty()
            && self.used.is_empty()
            && self.files.is_empty()
            && self.outdated.is_empty()
    }

    /// Whether all of the session has found room, provided that the files can be written.
    pub fn is_whole(&self) -> bool {
        !self.is_partial
    }

    /// Whether the store had too little RAM to spare for a copy of everything. The session must then
    /// stay as it is, and keep all of its share of the budget, until the files are written.
    pub fn needs_session(&self) -> bool {
        self.files.iter().any(|file| !matches!(file.source, Source::Pinned(_)))
    }

    /// Writes and syncs the files. A failure is reported when the save is finished.
    ///
    /// # Panics
    ///
    /// If it [needs](Self::needs_session) the session that was saved, and is not given it.
    pub fn write(&mut self, session: Option<&Session>) {
        self.obsolete.drain(..).for_each(EntryFile::remove);
        self.used.drain(..).for_each(|(file, used)| file.touch(used));
        for PendingFile { file, header, used, source, outcome } in &mut self.files {
            tracing::debug!("writing the checkpoint {}", file.path.display());
            let written = file.write(header, |out| match source {
                Source::Pinned(bytes) | Source::Snapshot(bytes) => out.write_all(bytes),
                Source::Session => header.write(session.expect("the session that was saved"), out),
            });
            *outcome = Some(written.inspect(|()| file.touch(*used)));
        }
        if self.files.iter().all(|file| matches!(file.outcome, Some(Ok(())))) {
            self.outdated.iter().cloned().for_each(EntryFile::remove);
            self.replaced.append(&mut self.outdated);
        }
    }
}

impl fmt::Debug for PendingSave {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let files: Vec<&PathBuf> = self.files.iter().map(|pending| &pending.file.path).collect();
        f.debug_struct("PendingSave").field("files", &files).finish_non_exhaustive()
    }
}
