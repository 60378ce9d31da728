//! The entries of a store, and which of them give way when room runs out.

use std::io::{self, Write};
use std::time::UNIX_EPOCH;

use waste_io::AlignedBuf;

use super::entry::{Entry, Label, Place, resident};
use super::folder::{Folder, Stored};

/// What an entry is to hold.
pub(super) enum Content<'a> {
    Ready(AlignedBuf),
    /// Its size, and how to write it.
    Written(usize, &'a dyn Fn(&mut dyn Write) -> io::Result<()>),
}

impl Content<'_> {
    fn len(&self) -> usize {
        match self {
            Self::Ready(bytes) => bytes.len(),
            Self::Written(len, _) => *len,
        }
    }
}

#[derive(Default)]
pub(super) struct Shelf {
    pub entries: Vec<Entry>,
    pub folder: Option<Folder>,
    /// The most bytes for each [`Place`].
    limits: [u64; 3],
    clock: u64,
    /// Whether the last write failed, so that a full disk is reported once.
    is_failing: bool,
}

impl Shelf {
    pub fn size(&self, place: Place) -> u64 {
        self.entries.iter().map(|entry| entry.size(place)).sum()
    }

    pub fn set_limit(&mut self, place: Place, bytes: u64) {
        self.limits[place as usize] = bytes;
        self.make_room(place, 0, None);
    }

    /// Starts a new moment of use, later than every entry's even if the system's clock went back.
    pub fn tick(&mut self) {
        let now = UNIX_EPOCH.elapsed().map_or(0, |time| time.as_nanos() as u64);
        let latest = self.entries.iter().map(|entry| entry.used).max().unwrap_or(0);
        self.clock = now.max(latest.saturating_add(1));
    }

    pub fn touch(&mut self, index: usize) {
        let entry = &mut self.entries[index];
        entry.used = self.clock;
        entry.file.iter().for_each(|file| file.touch(entry.used));
    }

    pub fn discard(&mut self, index: usize) {
        self.entries.swap_remove(index).vacate(Place::Index);
    }

    /// Keeps an entry in RAM and on disk, as far as it is worth the room, and says whether it is
    /// in either.
    pub fn insert(&mut self, label: Label, content: Content) -> bool {
        let mut entry = Entry { label, memory: None, file: None, used: self.clock };
        if !self.make_room(Place::Index, entry.size(Place::Index), Some(&entry)) {
            return false;
        }
        entry.file = self.write(&entry, &content);
        self.fill(&mut entry, content);
        let is_kept = !entry.is_gone();
        self.entries.extend(is_kept.then_some(entry));
        is_kept
    }

    /// Gives an entry that is only on disk a copy in RAM.
    pub fn promote(&mut self, label: &Label, content: Content) {
        let is_meant = |entry: &Entry| entry.memory.is_none() && entry.label == *label;
        if let Some(index) = self.entries.iter().position(is_meant) {
            let mut entry = self.entries.swap_remove(index);
            self.fill(&mut entry, content);
            self.entries.push(entry);
        }
    }

    fn fill(&mut self, entry: &mut Entry, content: Content) {
        if self.make_room(Place::Memory, resident(content.len()), Some(entry)) {
            entry.memory = match content {
                Content::Ready(bytes) => Some(bytes),
                Content::Written(len, write) => AlignedBuf::zeroed(len)
                    .ok()
                    .and_then(|mut bytes| write(&mut &mut bytes[..]).ok().and(Some(bytes))),
            };
        }
    }

    fn write(&mut self, entry: &Entry, content: &Content) -> Option<Stored> {
        let path = self.folder.as_ref()?.path(&entry.label);
        let file = Stored { path, bytes: Stored::size(&entry.label, content.len()) };
        // A damaged file of this name is about to be replaced.
        self.entries.retain(|old| old.file.as_ref().is_none_or(|old| old.path != file.path));
        if !self.make_room(Place::Disk, file.bytes, Some(entry)) {
            return None;
        }
        let written = file.write(&entry.label, |out| match content {
            Content::Ready(bytes) => out.write_all(bytes),
            Content::Written(_, write) => write(out),
        });
        let was_failing = std::mem::replace(&mut self.is_failing, written.is_err());
        match written {
            Ok(()) => file.touch(entry.used),
            Err(_) if was_failing => {}
            Err(cause) => tracing::warn!("{}: {cause}; not saved to disk", file.path.display()),
        }
        (!self.is_failing).then_some(file)
    }

    /// Frees `bytes` from entries that are worth less than `newcomer`, or nothing if they do not
    /// have that much.
    fn make_room(&mut self, place: Place, bytes: u64, newcomer: Option<&Entry>) -> bool {
        let mut excess = (self.size(place) + bytes).saturating_sub(self.limits[place as usize]);
        if excess == 0 {
            return true;
        }
        let gives_way = |entry: &&mut Entry| {
            entry.size(place) > 0 && newcomer.is_none_or(|new| entry.worth() < new.worth())
        };
        let mut lesser: Vec<_> = self.entries.iter_mut().filter(gives_way).collect();
        if lesser.iter().map(|entry| entry.size(place)).sum::<u64>() < excess {
            return false;
        }
        lesser.sort_by_key(|entry| entry.worth());
        for entry in lesser {
            if excess == 0 {
                break;
            }
            excess = excess.saturating_sub(entry.size(place));
            entry.vacate(place);
        }
        self.entries.retain(|entry| !entry.is_gone());
        true
    }
}
