//! One piece of a checkpoint, and how much it is worth keeping.

use std::cmp::Reverse;
use std::io::{self, Write};
use std::ops::Range;
use std::sync::Arc;

use waste_io::AlignedBuf;

use super::folder::Stored;
use super::key::Mark;
use crate::Session;

/// The numbers are part of the stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    /// The recurrent state after one position.
    State = 1,
    /// That and the logits there, which is where a prompt ended.
    StateAndLogits = 2,
    /// The rows of some positions.
    Rows = 3,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::State, Self::StateAndLogits, Self::Rows];
}

/// What a piece holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Label {
    pub kind: Kind,
    pub start: usize,
    /// One for each position. A state has that of its last.
    pub marks: Vec<Mark>,
}

impl Label {
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.marks.len()
    }

    /// The size of its content, for the model of `session`.
    pub fn bytes(&self, session: &Session) -> usize {
        match self.kind {
            Kind::Rows => self.marks.len() * session.row_bytes(),
            kind => session.state_bytes(kind == Kind::StateAndLogits),
        }
    }

    /// Writes its content, which `session` must hold.
    pub fn write(&self, session: &Session, out: &mut dyn Write) -> io::Result<()> {
        match self.kind {
            Kind::Rows => session.write_rows(self.positions(), out),
            kind => session.write_state(kind == Kind::StateAndLogits, out),
        }
    }
}

/// How an entry's file stands to the entry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FileState {
    Current,
    /// The entry has been used since the file's time was set.
    Used,
    /// A pending save has yet to write the file. If the entry `is_pinned`, that is from its memory.
    Pending {
        is_pinned: bool,
    },
}

pub(super) struct Entry {
    pub label: Label,
    pub memory: Option<Arc<AlignedBuf>>,
    pub file: Option<Stored>,
    pub file_state: FileState,
    /// When it last mattered, in nanoseconds since 1970.
    pub used: u64,
}

/// The ways in which entries take up room.
#[derive(Clone, Copy)]
pub(super) enum Place {
    Memory,
    Disk,
    /// The labels, which are in RAM even for what is only on disk.
    Index,
}

impl Entry {
    /// The lowest goes first. Of one sequence that is the states, from the earliest on, and then
    /// the rows from the last back, since all later ones depend on each.
    pub fn worth(&self) -> impl Ord + use<> {
        let Label { kind, start, .. } = self.label;
        (self.used, kind, Reverse(if kind == Kind::Rows { start } else { 0 }), start)
    }

    pub fn size(&self, place: Place) -> u64 {
        match place {
            Place::Memory => self.memory.as_ref().map_or(0, |memory| resident(memory.len())),
            Place::Disk => self.file.as_ref().map_or(0, |file| file.bytes),
            Place::Index => (320 + size_of_val(&self.label.marks[..])) as u64,
        }
    }

    pub fn is_at(&self, file: &Stored) -> bool {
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

    /// Whether it can give up its room in `place` now.
    pub fn can_vacate(&self, place: Place) -> bool {
        match place {
            Place::Memory => !self.is_pinned(),
            Place::Disk | Place::Index => !self.is_pending(),
        }
    }

    /// Gives up its room in `place`, and returns the file that is to be deleted.
    pub fn vacate(&mut self, place: Place) -> Option<Stored> {
        if !matches!(place, Place::Disk) {
            self.memory = None;
        }
        self.file.take_if(|_| !matches!(place, Place::Memory))
    }

    pub fn is_gone(&self) -> bool {
        self.memory.is_none() && self.file.is_none()
    }
}

pub(super) fn resident(bytes: usize) -> u64 {
    bytes.next_multiple_of(waste_io::ALIGN) as u64
}
