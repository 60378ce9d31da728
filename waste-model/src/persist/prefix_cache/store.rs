//! The entries of the prefix cache, and their eviction.

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use waste_io::AlignedBuf;

use super::entry::{Entry, EntryHeader, EntryKind, FileState, Tier, resident};
use super::folder::{EntryFile, Folder};
use super::pending::{PendingFile, PendingSave, Source};
use crate::{Loan, Session};

/// What an entry is to hold.
pub(super) enum Content<'a> {
    /// A state that was copied during a pass.
    Snapshot(Arc<AlignedBuf>),
    /// The part of a session that the entry's header describes.
    Session(&'a Session),
}

impl Content<'_> {
    fn len(&self, header: &EntryHeader) -> usize {
        match self {
            Self::Snapshot(bytes) => bytes.len(),
            Self::Session(session) => header.bytes(session),
        }
    }
}

/// Keeps the entries within the limit of each tier. It never touches the disk while it is in use, but
/// leaves that to the next [`PendingSave`].
#[derive(Default)]
pub(super) struct EntryStore {
    pub entries: Vec<Entry>,
    pub folder: Option<Folder>,
    /// The most bytes for each [`Tier`].
    limits: [u64; 3],
    /// The time that entries are stamped with when they are used.
    now: u64,
    /// What the next pending save is to do.
    pending: PendingSave,
    /// Whether the last write failed, so that a full disk is reported once.
    is_failing: bool,
    /// Covers the copies in RAM, unless their memory is reserved.
    pub loan: Option<Loan>,
}

impl EntryStore {
    pub fn size(&self, tier: Tier) -> u64 {
        self.entries.iter().map(|entry| entry.size(tier)).sum()
    }

    pub fn pinned_bytes(&self) -> u64 {
        let pinned = self.entries.iter().filter(|entry| entry.is_pinned());
        pinned.map(|entry| entry.size(Tier::Memory)).sum()
    }

    pub fn set_limit(&mut self, tier: Tier, bytes: u64) {
        self.limits[tier as usize] = bytes;
        self.make_room(tier, 0, None);
        self.cover_memory(0);
    }

    /// Fits the loan to the copies in RAM, and to so many `more` bytes.
    fn cover_memory(&mut self, more: u64) {
        let bytes = self.size(Tier::Memory) + more;
        self.loan.iter_mut().for_each(|loan| loan.resize(bytes));
    }

    /// Starts a new moment of use, later than every entry's even if the system's clock went back.
    pub fn tick(&mut self) {
        let now = UNIX_EPOCH.elapsed().map_or(0, |time| time.as_nanos() as u64);
        let latest = self.entries.iter().map(|entry| entry.used).max().unwrap_or(0);
        self.now = now.max(latest.saturating_add(1));
    }

    pub fn touch(&mut self, index: usize) {
        let entry = &mut self.entries[index];
        entry.used = self.now;
        if entry.file_state == FileState::Current {
            entry.file_state = FileState::Used;
        }
    }

    pub fn discard(&mut self, index: usize) {
        self.pending.obsolete.extend(self.entries.swap_remove(index).file);
    }

    /// Frees the RAM of the entries that `is_meant` accepts, unless a pending save needs it.
    pub fn free_memory(&mut self, is_meant: impl Fn(&EntryHeader) -> bool) {
        let freed = |entry: &&mut Entry| is_meant(&entry.header) && entry.can_evict(Tier::Memory);
        self.entries.iter_mut().filter(freed).for_each(|entry| entry.memory = None);
        self.entries.retain(|entry| !entry.is_gone());
    }

    /// Takes the work on files that has built up.
    pub fn take_pending(&mut self) -> PendingSave {
        for entry in self.entries.iter_mut().filter(|entry| entry.file_state == FileState::Used) {
            entry.file_state = FileState::Current;
            self.pending.used.extend(entry.file.clone().map(|file| (file, entry.used)));
        }
        std::mem::take(&mut self.pending)
    }

    /// Records how the writes of `save` went, and says whether all of its session is still kept.
    pub fn finish(&mut self, save: PendingSave) -> bool {
        let mut is_whole = save.is_whole();
        for PendingFile { file, used, source, outcome, .. } in save.files {
            let is_written = matches!(outcome, Some(Ok(())));
            if let (Some(Err(cause)), false) = (outcome, self.is_failing) {
                tracing::warn!("{}: {cause}; not saved to disk", file.path.display());
            }
            self.is_failing = !is_written;
            let Some(entry) = self.entries.iter_mut().find(|entry| entry.is_at(&file)) else {
                continue;
            };
            entry.file_state =
                if entry.used == used { FileState::Current } else { FileState::Used };
            entry.file.take_if(|_| !is_written);
            is_whole &= !entry.is_gone() || matches!(source, Source::Snapshot(_));
        }
        let is_replaced = |entry: &Entry| save.replaced.iter().any(|file| entry.is_at(file));
        self.entries
            .retain(|entry| !entry.is_gone() && (entry.is_pending() || !is_replaced(entry)));
        // What was pinned may have outlasted a lower limit.
        self.make_room(Tier::Memory, 0, None);
        is_whole
    }

    /// Keeps an entry in RAM and on disk, as far as its priority earns it the room, and says whether it is
    /// in either.
    pub fn insert(&mut self, header: EntryHeader, content: Content) -> bool {
        let file_state = FileState::Current;
        let mut entry = Entry { header, memory: None, file: None, file_state, used: self.now };
        if !self.make_room(Tier::Index, entry.size(Tier::Index), Some(&entry)) {
            return false;
        }
        // A paused pass stays in RAM in its own session, for as long as the caller keeps that.
        if entry.header.kind != EntryKind::Pause {
            self.fill(&mut entry, &content);
        }
        self.plan_file(&mut entry, content);
        let is_kept = !entry.is_gone();
        self.entries.extend(is_kept.then_some(entry));
        is_kept
    }

    /// Gives an entry that is only on disk a copy in RAM.
    pub fn promote(&mut self, header: &EntryHeader, session: &Session) {
        let is_meant = |entry: &Entry| entry.memory.is_none() && entry.header == *header;
        if let Some(index) = self.entries.iter().position(is_meant) {
            let mut entry = self.entries.swap_remove(index);
            self.fill(&mut entry, &Content::Session(session));
            self.entries.push(entry);
        }
    }

    fn fill(&mut self, entry: &mut Entry, content: &Content) {
        let len = content.len(&entry.header);
        if self.make_room(Tier::Memory, resident(len), Some(entry)) {
            self.cover_memory(resident(len));
            entry.memory = match content {
                Content::Snapshot(bytes) => Some(bytes.clone()),
                Content::Session(session) => AlignedBuf::zeroed(len).ok().and_then(|mut bytes| {
                    entry.header.write(session, &mut &mut bytes[..]).ok().map(|()| bytes.into())
                }),
            };
        }
    }

    /// Makes room for the file of a new entry, and has the next pending save write it.
    fn plan_file(&mut self, entry: &mut Entry, content: Content) {
        let Some(folder) = &self.folder else { return };
        let bytes = EntryFile::size(&entry.header, content.len(&entry.header));
        let file = EntryFile { path: folder.path(&entry.header), bytes };
        if self.entries.iter().any(|old| old.is_at(&file) && old.is_pending()) {
            return;
        }
        // A damaged file of this name is about to be replaced.
        self.entries.retain(|old| !old.is_at(&file));
        if !self.make_room(Tier::Disk, file.bytes, Some(entry)) {
            return;
        }
        // Half of the memory stays free to be taken back, however far the disk falls behind.
        let can_pin = self.pinned_bytes() + entry.size(Tier::Memory)
            <= self.limits[Tier::Memory as usize] / 2;
        let source = match (&entry.memory, content) {
            (Some(bytes), _) if can_pin => Source::Pinned(bytes.clone()),
            (_, Content::Snapshot(bytes)) => Source::Snapshot(bytes),
            (_, Content::Session(_)) => Source::Session,
        };
        entry.file_state = FileState::Pending { is_pinned: matches!(source, Source::Pinned(_)) };
        entry.file = Some(file.clone());
        let (header, used) = (entry.header.clone(), entry.used);
        self.pending.files.push(PendingFile { file, header, used, source, outcome: None });
    }

    /// Frees `bytes` from entries that have a lower priority than `newcomer`, or nothing if they do not
    /// have that much. With no newcomer, it frees as much of the excess as it can.
    fn make_room(&mut self, tier: Tier, bytes: u64, newcomer: Option<&Entry>) -> bool {
        let mut excess = (self.size(tier) + bytes).saturating_sub(self.limits[tier as usize]);
        if excess == 0 {
            return true;
        }
        let is_evictable = |entry: &&mut Entry| {
            entry.size(tier) > 0
                && entry.can_evict(tier)
                && newcomer.is_none_or(|new| entry.priority() < new.priority())
        };
        let mut victims: Vec<_> = self.entries.iter_mut().filter(is_evictable).collect();
        if newcomer.is_some() && victims.iter().map(|entry| entry.size(tier)).sum::<u64>() < excess
        {
            return false;
        }
        victims.sort_by_key(|entry| entry.priority());
        for entry in victims {
            if excess == 0 {
                break;
            }
            excess = excess.saturating_sub(entry.size(tier));
            self.pending.obsolete.extend(entry.evict(tier));
        }
        self.entries.retain(|entry| !entry.is_gone());
        excess == 0
    }
}

impl Drop for EntryStore {
    /// Records the order of use for the next start.
    fn drop(&mut self) {
        let mut pending = self.take_pending();
        // Only a panic in the middle of a save leaves any, and their session is gone.
        pending.files.clear();
        pending.write(None);
    }
}
