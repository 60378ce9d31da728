//! One entry of the prefix cache, and its priority when room runs out.

use std::cmp::Reverse;
use std::io::{self, Write};
use std::ops::Range;
use std::sync::Arc;

use waste_io::AlignedBuf;

use super::folder::EntryFile;
use super::key::PrefixHash;
use crate::Session;

/// What an entry holds. The numbers are part of the stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum EntryKind {
    /// The recurrent state after one position.
    State = 1,
    /// The recurrent state and the logits after the last position of a prompt.
    StateAndLogits = 2,
    /// The KV cache of some positions.
    Rows = 3,
}

impl EntryKind {
    pub const ALL: [Self; 3] = [Self::State, Self::StateAndLogits, Self::Rows];
}

/// Says what an entry holds, and for which prefix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct EntryHeader {
    pub kind: EntryKind,
    /// The first position that it covers.
    pub start: usize,
    /// The hash of the prefix up to each position. A state has just one, for its last position.
    pub hashes: Vec<PrefixHash>,
}

impl EntryHeader {
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.hashes.len()
    }

    /// The size of its content, for the model of `session`.
    pub fn bytes(&self, session: &Session) -> usize {
        match self.kind {
            EntryKind::Rows => session.row_bytes(self.positions(), session.kv_bits()),
            kind => session.state_bytes(
                self.positions().end,
                kind == EntryKind::StateAndLogits,
                session.kv_bits(),
            ),
        }
    }

    /// Writes its content, which `session` must hold.
    pub fn write(&self, session: &Session, out: &mut dyn Write) -> io::Result<()> {
        match self.kind {
            EntryKind::Rows => session.write_rows(self.positions(), out),
            kind => session.write_state(kind == EntryKind::StateAndLogits, out),
        }
    }
}

/// Whether an entry's file is up to date.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FileState {
    Current,
    /// The entry has been used since the file's time was set.
    Used,
    /// A pending save has yet to write the file. If `is_pinned`, it will write it from the entry's
    /// copy in RAM, which must stay until then.
    Pending {
        is_pinned: bool,
    },
}

/// A part of a checkpoint, which is in RAM, on disk or both.
pub(super) struct Entry {
    pub header: EntryHeader,
    pub memory: Option<Arc<AlignedBuf>>,
    pub file: Option<EntryFile>,
    pub file_state: FileState,
    /// When it was last used, in nanoseconds since 1970.
    pub used: u64,
}

/// The places where entries take up room. Each has its own limit.
#[derive(Clone, Copy)]
pub(super) enum Tier {
    Memory,
    Disk,
    /// The headers, which are in RAM even for what is only on disk.
    Index,
}

impl Entry {
    /// The entry with the lowest priority is evicted first. That is the least recently used one. Within
    /// one sequence the states go first, from the earliest on. The rows then go from the last back,
    /// since rows are useless without those before them.
    pub fn priority(&self) -> impl Ord + use<> {
        let EntryHeader { kind, start, .. } = self.header;
        (self.used, kind, Reverse(if kind == EntryKind::Rows { start } else { 0 }), start)
    }

    pub fn size(&self, tier: Tier) -> u64 {
        match tier {
            Tier::Memory => self.memory.as_ref().map_or(0, |memory| resident(memory.len())),
            Tier::Disk => self.file.as_ref().map_or(0, |file| file.bytes),
            Tier::Index => (320 + size_of_val(&self.header.hashes[..])) as u64,
        }
    }

    pub fn is_at(&self, file: &EntryFile) -> bool {
        self.file.as_ref().is_some_and(|own| own.path == file.path)
    }

    pub fn is_pending(&self) -> bool {
        matches!(self.file_state, FileState::Pending { .. })
    }

    pub fn is_pinned(&self) -> bool {
        self.file_state == FileState::Pending { is_pinned: true }
    }

    pub fn is_readable(&self) -> bool {
        self.memory.is_some() || !self.is_pending()
    }

    /// Whether it can be evicted from `tier` now.
    pub fn can_evict(&self, tier: Tier) -> bool {
        match tier {
            Tier::Memory => !self.is_pinned(),
            Tier::Disk | Tier::Index => !self.is_pending(),
        }
    }

    /// Evicts it from `tier`, and returns the file that is to be deleted.
    pub fn evict(&mut self, tier: Tier) -> Option<EntryFile> {
        if !matches!(tier, Tier::Disk) {
            self.memory = None;
        }
        self.file.take_if(|_| !matches!(tier, Tier::Memory))
    }

    pub fn is_gone(&self) -> bool {
        self.memory.is_none() && self.file.is_none()
    }
}

pub(super) fn resident(bytes: usize) -> u64 {
    bytes.next_multiple_of(waste_io::ALIGN) as u64
}
