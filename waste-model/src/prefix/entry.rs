//! One piece of a checkpoint, and how much it is worth keeping.

use std::cmp::Reverse;
use std::ops::Range;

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
}

pub(super) struct Entry {
    pub label: Label,
    pub memory: Option<AlignedBuf>,
    pub file: Option<Stored>,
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

    pub fn vacate(&mut self, place: Place) {
        if !matches!(place, Place::Disk) {
            self.memory = None;
        }
        if !matches!(place, Place::Memory) {
            self.file.take().into_iter().for_each(Stored::remove);
        }
    }

    pub fn is_gone(&self) -> bool {
        self.memory.is_none() && self.file.is_none()
    }
}

pub(super) fn resident(bytes: usize) -> u64 {
    bytes.next_multiple_of(waste_io::ALIGN) as u64
}
