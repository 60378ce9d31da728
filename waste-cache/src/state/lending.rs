//! Lending the memory of slots, and taking it back.
//!
//! The coldest experts are evicted, and those at the highest addresses move into their slots. What is
//! lent is then one range at the end. Scattered holes would break up the huge pages of the slots that
//! stay, and each would count against the system's limit on mappings.

use std::time::Duration;

use waste_io::AlignedBuf;

use super::State;
use super::slots::{Phase, Slot};
use crate::sync::current_thread;

/// What has been borrowed, and on which terms.
#[derive(Default)]
pub(crate) struct Lending {
    /// Loans take this much before they take a slot.
    unused_bytes: u64,
    most_slots: usize,
    /// The sum of all loans.
    borrowed: u128,
    /// The slots that cover those.
    due: usize,
    /// The slots that are lent. They are fewer than are due while all others are in use.
    lent: usize,
    /// Whether slots are locked in RAM when they come back.
    pub locks: bool,
    /// How long a borrower waits for slots that are in use, if none comes free.
    pub timeout: Duration,
    /// Whether slots have been lent since the waiting borrowers were last woken.
    pub has_news: bool,
}

impl<E> State<E> {
    /// The slots that are not lent.
    pub fn own_slots(&self) -> usize {
        self.shape.slots - self.lending.lent
    }

    pub fn borrowed_bytes(&self) -> u64 {
        self.lending.borrowed.try_into().unwrap_or(u64::MAX)
    }

    pub fn set_terms(&mut self, unused_bytes: u64, least_slots: usize) {
        self.lending.unused_bytes = unused_bytes;
        self.lending.most_slots = self.shape.slots.saturating_sub(least_slots.max(1));
        self.resize_loan(0, 0);
    }

    pub fn resize_loan(&mut self, from: u64, to: u64) {
        self.lending.borrowed = self.lending.borrowed - u128::from(from) + u128::from(to);
        let bytes = self.borrowed_bytes().saturating_sub(self.lending.unused_bytes);
        let slots = bytes.div_ceil(self.shape.record_bytes as u64);
        self.lending.due = slots.min(self.lending.most_slots as u64) as usize;
        self.take_back();
        self.lend_due();
    }

    /// Whether slots are due that will become free without this thread's help.
    pub fn is_worth_waiting(&self) -> bool {
        let is_others = self.request.thread != Some(current_thread());
        let comes_free = |slot: &Slot| match slot.pin {
            Some(_) => is_others,
            None => slot.phase == Phase::Loading,
        };
        self.owes_slots() && self.slots.iter().any(comes_free)
    }

    pub fn owes_slots(&self) -> bool {
        self.lending.lent < self.lending.due
    }

    /// Lends the slots that are due, as far as any are neither pinned nor being read. It is called
    /// whenever one stops being so, and therefore goes before every new read.
    pub(super) fn lend_due(&mut self) {
        let owed = self.lending.due - self.lending.lent;
        while self.slots.free_count() < owed {
            let idle = self.slots.take_spare().or_else(|| self.slots.take_victim(&self.usage));
            let Some(id) = idle.or_else(|| self.take_reserved()).or_else(|| self.take_announced())
            else {
                break;
            };
            self.vacate(id);
            self.slots.free(id);
        }
        let mut count = owed.min(self.slots.free_count());
        if count == 0 {
            return;
        }
        self.lending.lent += count;
        self.lending.has_news = true;
        self.slots.sort_free();
        let mut id = self.shape.slots as u32;
        while count > 0 {
            id -= 1;
            match self.slots[id].phase {
                Phase::Free => {}
                Phase::Ready if self.slots[id].pin.is_none() => {
                    let lower = self.slots.move_to_free(id);
                    self.usage.entries[self.slots[lower].key as usize].slot = Some(lower);
                    self.slots.make_evictable(lower, &self.usage);
                }
                _ => continue,
            }
            self.slots.reset(id, 0, Phase::Lent);
            count -= 1;
        }
        self.slots.sort_free();
        // Those lent earlier are included, for the sake of pages that two slots share.
        AlignedBuf::discard(self.lent_records());
    }

    /// Takes back the slots that are no longer due, from the lowest address up.
    fn take_back(&mut self) {
        let Lending { lent, due, locks, .. } = self.lending;
        if lent <= due {
            return;
        }
        AlignedBuf::reuse(self.lent_records().take(lent - due), locks);
        for id in 0..self.shape.slots as u32 {
            if self.slots[id].phase == Phase::Lent && self.lending.lent > due {
                self.slots.free(id);
                self.lending.lent -= 1;
            }
        }
        self.slots.sort_free();
    }

    fn lent_records(&mut self) -> impl Iterator<Item = &mut AlignedBuf> {
        self.slots.iter_mut().filter(|slot| slot.phase == Phase::Lent).map(|slot| &mut slot.record)
    }
}
