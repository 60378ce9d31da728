//! Copies of the state around the last prompt, which let a sequence go back without computing anything.

use std::path::Path;

use crate::persist::session_file::backup::Backup;
use crate::{Model, Session};

/// One is from before the last prompt, and one from after it.
const MOST: usize = 2;
/// A copy in memory shrinks the expert cache, so it may take only this part of what the model can lend.
const LENDABLE_PARTS: u64 = 8;

/// Checkpoints in order of position. The session still holds the tokens that led to each.
#[derive(Default)]
pub(super) struct Checkpoints {
    kept: Vec<Backup>,
    /// Whether the prompt of the present call gets checkpoints.
    pub are_wanted: bool,
}

impl Checkpoints {
    /// Copies the state, if there is a place for it while the session grows to `end` positions and `spare`
    /// bytes stay free. Without a copy nothing is lost but time, so a failure is no error.
    pub fn take(
        &mut self,
        model: &Model,
        session: &Session,
        end: usize,
        spare: u64,
        beside: Option<&Path>,
    ) {
        let positions = session.tokens().len();
        if positions == 0 || self.kept.last().is_some_and(|last| last.positions == positions) {
            return;
        }
        let most = if session.can_rewind() { 1 } else { MOST };
        self.kept.drain(..self.kept.len().saturating_sub(most - 1));
        let bytes = Backup::bytes(session) as u64;
        let has_room = bytes <= model.plan().lendable_bytes / LENDABLE_PARTS
            && model.can_lend(bytes + spare, session, end);
        if has_room || beside.is_some() {
            self.kept.extend(Backup::new(model, session, beside.filter(|_| !has_room)).ok());
        }
    }

    /// Gives up copies in memory, the oldest first, until the session can grow to `end` positions and
    /// `spare` bytes stay free.
    pub fn make_room(&mut self, model: &Model, session: &Session, end: usize, spare: u64) {
        while let Some(oldest) = self.kept.iter().position(Backup::is_in_memory)
            && !model.can_lend(spare, session, end)
        {
            self.kept.remove(oldest);
        }
    }

    /// The last one within the first `shared` tokens from which a sequence can go on. One that is past
    /// `without_logits` needs to have them.
    pub fn last_within(&self, shared: usize, without_logits: usize) -> Option<&Backup> {
        let limit = |backup: &Backup| if backup.has_logits { shared } else { without_logits };
        self.kept.iter().rfind(|backup| backup.positions <= limit(backup))
    }

    pub fn forget_after(&mut self, positions: usize) {
        self.kept.retain(|backup| backup.positions <= positions);
    }
}
