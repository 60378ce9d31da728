//! Making sure that a save keeps no damaged blob, without reading the whole file each time.

use super::layout::{Blob, Run, Stored};
use crate::state::{FileVersion, Session};

impl Stored {
    /// It changes with every save, and when any other program writes to the file.
    fn version(&self) -> Option<FileVersion> {
        let modified = self.file.metadata().and_then(|found| found.modified()).ok()?;
        let (generation, index_crc) = (self.root.generation, self.root.index_crc);
        Some(FileVersion { generation, index_crc, modified })
    }

    /// Notes that `session` has written or read all of the turn, as the file is now.
    pub fn mark_as_known(&self, session: &Session) {
        session.digests.set_file(self.version());
    }

    pub fn is_known_to(&self, session: &Session) -> bool {
        self.version().is_some_and(|version| session.digests.file() == Some(version))
    }

    /// Whether the turn is whole. It is read only if `session` does not know the file as it is.
    pub fn has_sound_turn(&self, session: &Session) -> bool {
        self.is_known_to(session) || self.index.turn.blobs().all(|blob| self.is_sound(blob))
    }

    /// Forgets the unfinished work if its own rows or its note are damaged.
    pub fn without_damaged_work(mut self) -> Self {
        let turn = &self.index.turn.runs;
        let is_own = |run: &&Run| {
            let found = turn.binary_search_by_key(&run.positions.start, |run| run.positions.start);
            !found.is_ok_and(|number| turn[number] == **run)
        };
        let is_damaged = self.index.unfinished.as_ref().is_some_and(|work| {
            let runs = work.record.runs.iter().filter(is_own).map(|run| &run.blob);
            !runs.chain(&work.record.note).all(|blob| self.is_sound(blob))
        });
        self.index.unfinished.take_if(|_| is_damaged);
        self
    }

    fn is_sound(&self, blob: &Blob) -> bool {
        self.read_blob(blob, |_| Ok(())).is_ok()
    }
}
