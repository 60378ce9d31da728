//! Keeping how far a long prompt has come, so that its prefill survives a restart.
//!
//! The state between two batches and a paused pass serve only to go on with their own prompt. Each
//! is therefore given up as soon as a later save of that prompt is safe.

use std::io::Read;

use super::entry::{Entry, EntryHeader, EntryKind, Prefill};
use super::folder::EntryFile;
use super::store::Content;
use super::{PendingSave, PrefixKey, Prefixes};
use crate::Session;
use crate::persist::invalid;

impl Prefixes {
    /// As [`start_save`](Self::start_save), for a session that has yet to finish the prompt `key`.
    ///
    /// The next save of that prompt replaces the state that this one has copied, so such copies do not
    /// pile up. A folder also gets the session's [paused](Session::paused) pass, for
    /// [`resume`](Self::resume). Files are replaced only by a save that starts after theirs is finished.
    ///
    /// # Panics
    ///
    /// As [`save`](Self::save) does.
    pub fn start_progress_save(&mut self, session: &mut Session, key: &PrefixKey) -> PendingSave {
        self.start(session, key, EntryKind::Interim)
    }

    /// Gives a [restored](Self::restore) session the pass over the next tokens of `key` that was saved
    /// while it was [paused](Session::paused), if there is one that fits a batch and has the same width.
    ///
    /// Ask for [checkpoints](Session::checkpoint_at) first. Those within the pass are kept if it was
    /// taking them too. A damaged file is given up, with a warning.
    ///
    /// # Panics
    ///
    /// As [`save`](Self::save) does.
    pub fn resume(&mut self, session: &mut Session, key: &PrefixKey) {
        self.check(session, key);
        let len = session.tokens().len();
        let passes = self.matches(key).filter_map(|(index, kind, _)| {
            let entry = &self.store.entries[index];
            let Prefill { paused_tokens, paused_layers, .. } = **entry.header.prefill.as_ref()?;
            let is_next = kind == EntryKind::Pause && entry.header.computed() == len;
            let fits = entry.header.bits == self.bits && paused_tokens <= self.model.batch_tokens;
            (is_next && fits && entry.is_readable())
                .then_some((paused_tokens.saturating_mul(paused_layers), index))
        });
        let Some((_, index)) = passes.max().filter(|_| session.paused().is_none()) else { return };
        let entry = &self.store.entries[index];
        let expected = &key.tokens()[len..entry.header.positions().end];
        let is_sound = entry.read(self.bits, |bits, source: &mut dyn Read| {
            session.read_pause(bits, None, source)?;
            let is_expected = session.paused().is_some_and(|(tokens, _)| tokens == expected);
            is_expected.then_some(()).ok_or_else(|| invalid("it holds other tokens"))
        });
        if !is_sound {
            session.abandon_pass();
            self.store.discard(index);
        }
    }

    /// Adds the pass that `session` has paused over the next tokens of `key`, and gives its header if
    /// the store then has it.
    pub(super) fn insert_pause(
        &mut self,
        session: &Session,
        key: &PrefixKey,
    ) -> Option<EntryHeader> {
        let (len, (tokens, paused_layers)) = (session.tokens().len(), session.paused()?);
        if !key.tokens()[len..].starts_with(tokens) {
            return None;
        }
        let end = len + tokens.len();
        let prefill = Prefill { paused_tokens: tokens.len(), paused_layers, ..Prefill::of(key) };
        let header = self.header(EntryKind::Pause, key, end - 1..end);
        let header = EntryHeader { prefill: Some(prefill.into()), ..header };
        let is_known = self.store.entries.iter().any(|entry| entry.header == header);
        (is_known || self.store.insert(header.clone(), Content::Session(session))).then_some(header)
    }

    /// Frees the RAM of the states that one of this `kind`, after `len` tokens of `key`, is to replace.
    pub(super) fn free_outdated(&mut self, key: &PrefixKey, len: usize, kind: EntryKind) {
        let bits = self.bits;
        self.store
            .free_memory(|header| header.bits == bits && is_outdated(header, key, len, kind, None));
    }

    /// The files that are outdated by a state of this `kind` after `len` tokens of `key`, and by the
    /// `pause` there. There are none unless each entry that a restore would need has a file.
    pub(super) fn outdated_files(
        &self,
        key: &PrefixKey,
        len: usize,
        kind: EntryKind,
        pause: Option<&EntryHeader>,
    ) -> Vec<EntryFile> {
        let has_file = |entry: &Entry| entry.file.is_some();
        let has_state = self.states(key, len).any(|(index, found, end)| {
            end == len && found >= kind && has_file(&self.store.entries[index])
        });
        let needs_state = self.is_recurrent && len > 0;
        if self.covering_rows(key, len, has_file).1 < len || (needs_state && !has_state) {
            return Vec::new();
        }
        let outdated = self.store.entries.iter().filter(|Entry { header, .. }| {
            header.bits == self.bits && is_outdated(header, key, len, kind, pause)
        });
        outdated.filter_map(|entry| entry.file.clone()).collect()
    }
}

/// Whether an entry tells how far a prompt had come, and a save of that prompt now tells more.
fn is_outdated(
    header: &EntryHeader,
    key: &PrefixKey,
    len: usize,
    kind: EntryKind,
    pause: Option<&EntryHeader>,
) -> bool {
    let is_replaced_in_place = match header.kind {
        EntryKind::Pause => pause.is_some_and(|newer| newer != header),
        _ => kind > EntryKind::Interim,
    };
    header.prefill.as_ref().is_some_and(|prefill| prefill.is_start_of(key))
        && (header.computed() < len || (header.computed() == len && is_replaced_in_place))
}
