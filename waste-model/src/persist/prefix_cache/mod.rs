//! Checkpoints of sessions, found again by the tokens that led to them.
//!
//! A checkpoint is in two parts. *Rows* grow with the sequence, can be cut anywhere, and are shared
//! by all sequences with a common start. The recurrent *state* fits only the position where it was
//! copied.

mod entry;
mod folder;
mod key;
mod pending;
mod shelf;

use std::fmt;
use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use self::entry::{Entry, Kind, Label, Place};
use self::folder::Folder;
pub use self::key::PrefixKey;
pub use self::pending::PendingSave;
use self::shelf::{Content, Shelf};
use crate::images::ImageEncoder;
use crate::state::Identity;
use crate::state::StateSnapshot;
use crate::{Error, Logits, Model, Observer, Plan, Precision, Result, Session};

/// The most positions in one entry of rows.
const MAX_ROWS: usize = 256;
/// A sequence in use keeps this many of its last states fresh, and its older ones may go.
const FRESH_STATES: usize = 3;

/// Saved states of one model's sessions, so that no prefix of a prompt is computed twice.
///
/// A restored session holds the very bits that were saved. Those used longest ago give way first.
///
/// ```
/// use waste_model::{Logits, Model, Options, Prefixes, format::synth};
///
/// # let dir = tempfile::tempdir()?;
/// # let (dir, shape) = (dir.path(), synth::Shape::Tiny);
/// # synth::write(dir, &shape.config(), &shape.settings(), 1)?;
/// let model = Model::open(dir, &Options::default().reserve(64 << 20))?;
/// let mut prefixes = Prefixes::new(&model);
/// prefixes.set_memory(32 << 20);
///
/// let (mut key, mut session) = (prefixes.key(), model.session()?);
/// key.extend(&[1, 2, 3]);
/// model.eval(&mut session, key.tokens(), &mut ())?;
/// prefixes.save(&mut session, &key, Logits::Last);
///
/// key.extend(&[4, 5]);
/// let mut session = model.session()?;
/// assert_eq!(prefixes.restore(&mut session, &key)?, 3);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Prefixes {
    model: Arc<Identity>,
    seed: key::Mark,
    tower: [u32; 4],
    is_recurrent: bool,
    shelf: Shelf,
}

/// The entries that restore a prefix.
struct Recipe {
    len: usize,
    /// Each with the positions that it supplies.
    rows: Vec<(usize, Range<usize>)>,
    state: Option<usize>,
}

impl Prefixes {
    /// A store in RAM alone, which has none until [`set_memory`](Self::set_memory).
    pub fn new(model: &Model) -> Self {
        let (plan, mut shelf) = (model.plan(), Shelf::default());
        shelf.set_limit(Place::Index, Self::index_bytes(plan));
        let is_recurrent = plan.recurrent_bytes > 0;
        let tower = model.image_encoder.as_ref().map_or([0; 4], ImageEncoder::settings);
        Self { model: model.identity.clone(), seed: [0; 16], tower, is_recurrent, shelf }
    }

    /// A store that also keeps up to `limit` bytes in the folder `dir`, which it creates.
    ///
    /// Checkpoints of other weights or another precision are never used. They count towards the
    /// limit and leave in their turn. Other files are left alone. It takes a turn, as a pass does.
    ///
    /// # Errors
    ///
    /// [`Error::State`] if the folder cannot be used or another process is using it.
    pub fn open(
        model: &Model,
        dir: impl AsRef<Path>,
        limit: u64,
        observer: &mut dyn Observer,
    ) -> Result<Self> {
        let (folder, entries) = Folder::open(dir.as_ref())?;
        let is_exact = model.runtime.lock().precision == Precision::Exact;
        let (fingerprint, top_k) = (model.fingerprint(observer)?, model.plan().experts_per_token);
        let mut seed = key::mark(&[&fingerprint, &[is_exact.into()]]);
        if top_k < model.manifest().model().moe().top_k {
            seed = key::mark(&[&seed, &(top_k as u64).to_le_bytes()]);
        }
        let mut shelf = Shelf::default();
        (shelf.folder, shelf.entries) = (Some(folder), entries);
        shelf.set_limit(Place::Disk, limit);
        shelf.set_limit(Place::Index, Self::index_bytes(model.plan()));
        shelf.take_pending().write(None);
        Ok(Self { seed, shelf, ..Self::new(model) })
    }

    /// The most RAM that the list of checkpoints takes, besides their [memory](Self::set_memory).
    /// It has room for about 250,000 positions and two whole contexts.
    pub fn index_bytes(plan: &Plan) -> u64 {
        (4 << 20) + 36 * plan.ctx as u64
    }

    /// Sets the RAM for checkpoints, and frees what is over.
    pub fn set_memory(&mut self, bytes: u64) {
        self.shelf.set_limit(Place::Memory, bytes);
    }

    /// The RAM that checkpoints hold.
    pub fn memory_bytes(&self) -> u64 {
        self.shelf.size(Place::Memory)
    }

    /// The part of that RAM which [pending saves](Self::start_save) have yet to write. It cannot be
    /// freed until they are finished, whatever the limit.
    pub fn pinned_bytes(&self) -> u64 {
        self.shelf.pinned_bytes()
    }

    /// The size of their files.
    pub fn disk_bytes(&self) -> u64 {
        self.shelf.size(Place::Disk)
    }

    /// An empty key, for this store alone.
    pub fn key(&self) -> PrefixKey {
        PrefixKey::new(self.seed, self.tower)
    }

    /// How many tokens of `key` [`restore`](Self::restore) would give.
    pub fn reusable(&self, key: &PrefixKey) -> usize {
        self.recipe(key).len
    }

    /// Marks that prefix as just used, so that it is the last to give way.
    pub fn touch(&mut self, key: &PrefixKey) {
        self.refresh(key, self.reusable(key));
    }

    /// Makes `session` the longest saved prefix of `key`, and gives its length. That is all of
    /// `key` only if the session then has its logits. A damaged file is given up, with a warning.
    pub fn restore(&mut self, session: &mut Session, key: &PrefixKey) -> Result<usize> {
        let (context, needed) = (session.tokens().len() + session.room(), key.tokens().len());
        if !Arc::ptr_eq(&session.model, &self.model) {
            return Err(Error::ForeignSession);
        } else if needed > context {
            return Err(Error::ContextFull { needed, room: context, context });
        }
        loop {
            let recipe = self.recipe(key);
            session.reset();
            let state = recipe.state.map(|index| (index, 0..0));
            let mut parts = recipe.rows.into_iter().chain(state);
            match parts.find(|(index, wanted)| !self.read(*index, wanted.clone(), session)) {
                Some((damaged, _)) => self.shelf.discard(damaged),
                None => {
                    session.adopt(&key.tokens()[..recipe.len]);
                    self.refresh(key, recipe.len);
                    return Ok(recipe.len);
                }
            }
        }
    }

    fn read(&self, index: usize, wanted: Range<usize>, session: &mut Session) -> bool {
        let entry = &self.shelf.entries[index];
        let content = |source: &mut dyn Read| match entry.label.kind {
            Kind::Rows => session.read_rows(entry.label.positions(), wanted, source),
            kind => session.read_state(kind == Kind::StateAndLogits, source),
        };
        match (&entry.memory, &entry.file) {
            (Some(bytes), _) => content(&mut &bytes[..]).is_ok(),
            (None, Some(file)) => {
                let path = file.path.display();
                let warn = |cause: &io::Error| tracing::warn!("{path}: {cause}; computing it anew");
                file.read(&entry.label, content).inspect_err(warn).is_ok()
            }
            (None, None) => false,
        }
    }

    /// Saves `session` and its [checkpoints](Session::checkpoint_at), and says whether all of the
    /// session found room. With [`Logits::Last`] the same prompt again needs no pass at all.
    ///
    /// # Panics
    ///
    /// If `key` does not start with the session's tokens, or the session is another model's.
    pub fn save(&mut self, session: &mut Session, key: &PrefixKey, logits: Logits) -> bool {
        let mut pending = self.start_save(session, key, logits);
        pending.write(Some(session));
        self.finish_save(pending)
    }

    /// Does the part of [`save`](Self::save) that is in RAM, and returns the rest. Another thread
    /// can [write](PendingSave::write) that while the store is in use.
    ///
    /// # Panics
    ///
    /// As `save` does.
    pub fn start_save(
        &mut self,
        session: &mut Session,
        key: &PrefixKey,
        logits: Logits,
    ) -> PendingSave {
        let is_partial = !self.insert(session, key, logits);
        PendingSave { is_partial, ..self.shelf.take_pending() }
    }

    /// Takes back a save that this store started, and says what [`save`](Self::save) would have.
    pub fn finish_save(&mut self, pending: PendingSave) -> bool {
        self.shelf.finish(pending)
    }

    /// Adds the entries that the store lacks, and says whether all of the session found room.
    fn insert(&mut self, session: &mut Session, key: &PrefixKey, logits: Logits) -> bool {
        assert!(Arc::ptr_eq(&session.model, &self.model), "a session of the store's model");
        assert!(key.tokens().starts_with(session.tokens()), "the session's own key");
        if !self.model.may_store_state() {
            return false;
        }
        let (len, snapshots) = (session.tokens().len(), session.take_snapshots());
        let label = |kind, positions: Range<usize>| Label {
            kind,
            start: positions.start,
            marks: key.marks[positions].to_vec(),
        };
        self.refresh(key, len);
        self.promote(session, key);
        while let Some(start) = Some(self.cover(key, len, |_| true).1).filter(|&reach| reach < len)
        {
            let rows = label(Kind::Rows, start..len.min(start + MAX_ROWS));
            if !self.shelf.insert(rows, Content::Session(session)) {
                return false;
            }
        }
        for StateSnapshot { position, state } in snapshots {
            if position < len && !self.has_state(key, position, Kind::State) {
                self.shelf.insert(
                    label(Kind::State, position - 1..position),
                    Content::Captured(state.into()),
                );
            }
        }
        let with_logits = logits != Logits::None && session.logits().is_some();
        let kind = if with_logits { Kind::StateAndLogits } else { Kind::State };
        if len == 0 || !(self.is_recurrent || with_logits) || self.has_state(key, len, kind) {
            return true;
        }
        self.shelf.insert(label(kind, len - 1..len), Content::Session(session))
    }

    /// Brings what `session` holds of the entries on disk into RAM, so that they are read only once.
    fn promote(&mut self, session: &Session, key: &PrefixKey) {
        let len = session.tokens().len();
        let held = self.matches(key).filter_map(|(index, kind, matching)| {
            let entry = &self.shelf.entries[index];
            let is_held = match kind {
                Kind::Rows => matching == entry.label.positions() && matching.end <= len,
                Kind::State => matching.end == len,
                Kind::StateAndLogits => matching.end == len && session.logits().is_some(),
            };
            (is_held && entry.memory.is_none()).then(|| entry.label.clone())
        });
        for label in held.collect::<Vec<_>>() {
            self.shelf.promote(&label, session);
        }
    }

    /// The entries that match `key`, each with the positions for which it does.
    fn matches(&self, key: &PrefixKey) -> impl Iterator<Item = (usize, Kind, Range<usize>)> {
        self.shelf.entries.iter().enumerate().filter_map(|(index, entry)| {
            let Label { kind, start, ref marks } = entry.label;
            let count = key.matching(start, marks);
            (count > 0).then_some((index, kind, start..start + count))
        })
    }

    /// The states on the way of `key` up to position `len`, each with its kind and position.
    fn states(&self, key: &PrefixKey, len: usize) -> impl Iterator<Item = (usize, Kind, usize)> {
        let all = self.matches(key).map(|(index, kind, positions)| (index, kind, positions.end));
        all.filter(move |&(_, kind, end)| kind != Kind::Rows && end <= len)
    }

    fn has_state(&self, key: &PrefixKey, len: usize, least: Kind) -> bool {
        self.states(key, len).any(|(_, kind, end)| end == len && kind >= least)
    }

    /// The rows of up to `len` positions from the start, among the entries that `counts` accepts, and
    /// how far they reach without a gap.
    fn cover(
        &self,
        key: &PrefixKey,
        len: usize,
        counts: fn(&Entry) -> bool,
    ) -> (Vec<(usize, Range<usize>)>, usize) {
        let is_wanted =
            |index: usize, kind| kind == Kind::Rows && counts(&self.shelf.entries[index]);
        let mut all: Vec<_> =
            self.matches(key).filter(|&(index, kind, _)| is_wanted(index, kind)).collect();
        all.sort_by_key(|(.., positions)| positions.start);
        let (mut rows, mut reach) = (Vec::new(), 0);
        for (index, _, positions) in all {
            if reach < len && positions.contains(&reach) {
                rows.push((index, reach..positions.end.min(len)));
                reach = positions.end.min(len);
            }
        }
        (rows, reach)
    }

    fn recipe(&self, key: &PrefixKey) -> Recipe {
        let whole = key.tokens().len();
        let reach = self.cover(key, whole, Entry::is_readable).1;
        let is_useful = |&(_, kind, end): &(usize, Kind, usize)| match end == whole {
            true => kind == Kind::StateAndLogits,
            false => self.is_recurrent,
        };
        let states = self.states(key, reach).filter(is_useful);
        let state = states
            .filter(|&(index, ..)| self.shelf.entries[index].is_readable())
            .max_by_key(|&(.., end)| end);
        let without = if self.is_recurrent { 0 } else { reach.min(whole.saturating_sub(1)) };
        let len = state.map_or(without, |(.., end)| end);
        Recipe {
            len,
            rows: self.cover(key, len, Entry::is_readable).0,
            state: state.map(|(index, ..)| index),
        }
    }

    /// Marks as just used what the next prompts of this sequence are likely to start from.
    fn refresh(&mut self, key: &PrefixKey, len: usize) {
        let mut states: Vec<_> = self.states(key, len).collect();
        states.sort_by_key(|&(.., end)| std::cmp::Reverse(end));
        let last = |wanted, count| states.iter().filter(move |state| state.1 == wanted).take(count);
        let states = last(Kind::State, FRESH_STATES).chain(last(Kind::StateAndLogits, 1));
        let rows = self.cover(key, len, |_| true).0.into_iter().map(|(index, _)| index);
        self.shelf.tick();
        rows.chain(states.map(|state| state.0)).for_each(|index| self.shelf.touch(index));
    }
}

impl fmt::Debug for Prefixes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Prefixes")
            .field("memory_bytes", &self.memory_bytes())
            .field("disk_bytes", &self.disk_bytes())
            .finish_non_exhaustive()
    }
}
