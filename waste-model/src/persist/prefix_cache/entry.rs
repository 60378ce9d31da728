//! One entry of the prefix cache, and its priority when room runs out.

use std::cmp::Reverse;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::sync::Arc;

use waste_io::AlignedBuf;

use super::folder::EntryFile;
use super::key::{PrefixHash, PrefixKey};
use crate::{KvBits, Session};

/// What an entry holds. Within one sequence, the lesser kinds are evicted first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum EntryKind {
    /// A pass that was paused between two layers. It is kept only on disk.
    Pause,
    /// The recurrent state between two batches of a prompt.
    Interim,
    /// The recurrent state after one position.
    State,
    /// The recurrent state and the logits after the last position of a prompt.
    StateAndLogits,
    /// The KV cache of some positions.
    Rows,
}

impl EntryKind {
    pub fn is_state(self) -> bool {
        matches!(self, Self::Interim | Self::State | Self::StateAndLogits)
    }

    /// Whether it belongs to one [`Prefill`].
    pub fn is_progress(self) -> bool {
        matches!(self, Self::Pause | Self::Interim)
    }
}

/// The prompt whose progress an entry holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Prefill {
    /// The length and the hash of the whole prompt.
    pub len: usize,
    pub hash: PrefixHash,
    /// The tokens of a paused pass, and the layers that they have been through. A state has none.
    pub paused_tokens: usize,
    pub paused_layers: usize,
}

impl Prefill {
    pub fn of(key: &PrefixKey) -> Self {
        let len = key.tokens().len();
        Self { len, hash: key.digest(len), paused_tokens: 0, paused_layers: 0 }
    }

    pub fn is_start_of(&self, key: &PrefixKey) -> bool {
        self.len <= key.tokens().len() && key.digest(self.len) == self.hash
    }
}

/// Says what an entry holds, and for which prefix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct EntryHeader {
    pub kind: EntryKind,
    /// The width of the run that computed it, which is also that of its file.
    pub bits: KvBits,
    /// The first position that it covers.
    pub start: usize,
    /// The hash of the prefix up to each position. Any kind but rows has just one, for its last position.
    pub hashes: Vec<PrefixHash>,
    /// Only the [progress](EntryKind::is_progress) of a prompt has this.
    pub prefill: Option<Box<Prefill>>,
}

impl EntryHeader {
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.hashes.len()
    }

    /// The positions up to its end that have been through every layer.
    pub fn computed(&self) -> usize {
        self.positions().end - self.prefill.as_ref().map_or(0, |prefill| prefill.paused_tokens)
    }

    /// The size of its content, as `session` writes it.
    pub fn bytes(&self, session: &Session) -> usize {
        let (positions, bits) = (self.positions(), session.kv_bits());
        match self.kind {
            EntryKind::Rows => session.row_bytes(positions, bits),
            EntryKind::Pause => session.pause_bytes(),
            kind => session.state_bytes(positions.end, kind == EntryKind::StateAndLogits, bits),
        }
    }

    /// Writes its content, which `session` must hold, at the session's width.
    pub fn write(&self, session: &Session, out: &mut dyn Write) -> io::Result<()> {
        match self.kind {
            EntryKind::Rows => session.write_rows(self.positions(), out),
            EntryKind::Pause => session.write_pause(out),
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
    /// The content at the width of this run, which may be narrower than the file.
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
    /// Has `content` read the entry, and says whether that went well. It is told the width of what it
    /// reads, which in RAM is the run's `own`.
    pub fn read(
        &self,
        own: KvBits,
        content: impl FnOnce(KvBits, &mut dyn Read) -> io::Result<()>,
    ) -> bool {
        match (&self.memory, &self.file) {
            (Some(bytes), _) => content(own, &mut &bytes[..]).is_ok(),
            (None, Some(file)) => {
                let path = file.path.display();
                let warn = |cause: &io::Error| tracing::warn!("{path}: {cause}; computing it anew");
                let read = file.read(&self.header, |source| content(self.header.bits, source));
                read.inspect_err(warn).is_ok()
            }
            (None, None) => false,
        }
    }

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
