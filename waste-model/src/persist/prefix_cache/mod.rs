//! The prefix cache: checkpoints of sessions, found again by the tokens that led to them.
//!
//! A checkpoint is in two parts. *Rows* are the KV cache. They grow with the sequence, can be cut
//! anywhere, and are shared by all sequences with a common start. The *state* of recurrent layers and
//! sliding windows fits only the position where it was copied.
//!
//! Every entry has the width of the run that computed it. A run uses those of its own width, and
//! wider ones, which it rounds.

mod entry;
mod folder;
mod key;
mod pending;
mod progress;
mod store;

use std::cmp::Reverse;
use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use self::entry::{Entry, EntryHeader, EntryKind, Prefill, Tier};
use self::folder::Folder;
pub use self::key::PrefixKey;
pub use self::pending::PendingSave;
use self::store::{Content, EntryStore};
use crate::images::ImageEncoder;
use crate::options::CacheBonus;
use crate::state::{Identity, StateSnapshot};
use crate::{Error, KvBits, Loan, Logits, Model, Observer, Plan, Precision, Result, Session};

/// The most positions in one entry of rows.
const MAX_ROWS: usize = 256;
/// Using a sequence counts as a use of this many of its last states. Its older ones may be evicted.
const FRESH_STATES: usize = 3;

/// The prefix cache. It keeps checkpoints of one model's sessions, so that
/// no prefix of a prompt is computed twice.
///
/// A restored session holds the very bits that were saved, or their rounding if they were saved at a
/// greater [width](crate::Options::kv_bits). The least recently used are evicted first.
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
    seed: key::PrefixHash,
    tower: [u32; 4],
    bits: KvBits,
    is_recurrent: bool,
    store: EntryStore,
    /// What the list of entries may take without a loan, and the loan for the rest.
    reserved_index: u64,
    index_loan: Loan,
}

/// The entries that restore a prefix.
struct RestorePlan {
    len: usize,
    /// The index of each entry of rows, with the positions that it supplies.
    rows: Vec<(usize, Range<usize>)>,
    state: Option<usize>,
}

impl Prefixes {
    /// A cache in RAM alone. It holds nothing until it is given memory with [`set_memory`](Self::set_memory).
    pub fn new(model: &Model) -> Self {
        let (plan, mut store) = (model.plan(), EntryStore::default());
        store.set_limit(Tier::Index, index_size(plan.ctx));
        let is_recurrent = plan.recurrent_bytes > 0;
        let tower = model.image_encoder.as_ref().map_or([0; 4], ImageEncoder::settings);
        Self {
            model: model.identity.clone(),
            seed: [0; 16],
            tower,
            bits: plan.kv_bits,
            is_recurrent,
            store,
            reserved_index: Self::index_bytes(plan),
            index_loan: model.borrow(0),
        }
    }

    /// A cache that also keeps up to `limit` bytes in the folder `dir`, which it creates.
    ///
    /// Checkpoints of other weights, another precision or a narrower width are never used. They count
    /// towards the limit, and are evicted like any others. Other files are left alone. This call waits
    /// for a forward pass that is under way.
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
        let mut seed = key::hash(&[&fingerprint, &[is_exact.into()]]);
        if top_k < model.manifest().model().moe().top_k {
            seed = key::hash(&[&seed, &(top_k as u64).to_le_bytes()]);
        }
        if let CacheBonus(bonus @ 1..) = model.plan().cache_bonus {
            seed = key::hash(&[&seed, &bonus.to_le_bytes()]);
        }
        let mut store = EntryStore::default();
        (store.folder, store.entries) = (Some(folder), entries);
        store.set_limit(Tier::Disk, limit);
        store.set_limit(Tier::Index, index_size(model.plan().ctx));
        store.take_pending().write(None);
        let mut prefixes = Self { seed, store, ..Self::new(model) };
        prefixes.cover_index();
        Ok(prefixes)
    }

    /// The RAM to reserve for the list of checkpoints, besides their [memory](Self::set_memory).
    ///
    /// The list has room for about 250,000 positions and two whole contexts. If the context
    /// [grows](Plan::grows), this counts its [floor](Plan::floor_ctx), and the list
    /// [borrows](Model::borrow) any more that it comes to need.
    pub fn index_bytes(plan: &Plan) -> u64 {
        index_size(plan.floor_ctx)
    }

    fn cover_index(&mut self) {
        self.index_loan.resize(self.store.size(Tier::Index).saturating_sub(self.reserved_index));
    }

    /// Sets the RAM for checkpoints, and frees what is over.
    pub fn set_memory(&mut self, bytes: u64) {
        self.store.set_limit(Tier::Memory, bytes);
    }

    /// From now on, [borrows](Model::borrow) that RAM as checkpoints fill it, so that it need not be
    /// [reserved](crate::Options::reserve).
    pub fn borrow_from(&mut self, model: &Model) {
        self.store.loan = Some(model.borrow(self.memory_bytes()));
    }

    /// The RAM that checkpoints hold.
    pub fn memory_bytes(&self) -> u64 {
        self.store.size(Tier::Memory)
    }

    /// The part of that RAM which [pending saves](Self::start_save) have yet to write. It cannot be
    /// freed until they are finished, whatever the limit.
    pub fn pinned_bytes(&self) -> u64 {
        self.store.pinned_bytes()
    }

    /// The size of the checkpoints' files.
    pub fn disk_bytes(&self) -> u64 {
        self.store.size(Tier::Disk)
    }

    /// An empty key, for this store alone.
    pub fn key(&self) -> PrefixKey {
        PrefixKey::new(self.seed, self.tower)
    }

    /// How many tokens of `key` [`restore`](Self::restore) would give.
    pub fn reusable(&self, key: &PrefixKey) -> usize {
        self.restore_plan(key).len
    }

    /// Marks the longest saved prefix of `key` as just used, so that it is the last to be evicted.
    pub fn touch(&mut self, key: &PrefixKey) {
        self.touch_prefix(key, self.reusable(key));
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
            let restore_plan = self.restore_plan(key);
            session.reset();
            session.make_room(restore_plan.len)?;
            let state = restore_plan.state.map(|index| (index, 0..0));
            let mut parts = restore_plan.rows.into_iter().chain(state);
            match parts.find(|(index, wanted)| !self.read(*index, wanted.clone(), session)) {
                Some((damaged, _)) => self.store.discard(damaged),
                None => {
                    session.adopt(&key.tokens()[..restore_plan.len]);
                    self.touch_prefix(key, restore_plan.len);
                    return Ok(restore_plan.len);
                }
            }
        }
    }

    fn read(&self, index: usize, wanted: Range<usize>, session: &mut Session) -> bool {
        let entry = &self.store.entries[index];
        let (kind, positions) = (entry.header.kind, entry.header.positions());
        entry.read(self.bits, |bits, source| match kind {
            EntryKind::Rows => session.read_rows(positions, wanted, bits, source),
            _ => session.read_state(positions.end, kind == EntryKind::StateAndLogits, bits, source),
        })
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
        let with_logits = logits != Logits::None && session.logits().is_some();
        let kind = if with_logits { EntryKind::StateAndLogits } else { EntryKind::State };
        self.start(session, key, kind)
    }

    /// Takes back a save that this store started, and says what [`save`](Self::save) would have.
    pub fn finish_save(&mut self, pending: PendingSave) -> bool {
        self.store.finish(pending)
    }

    fn check(&self, session: &Session, key: &PrefixKey) {
        assert!(Arc::ptr_eq(&session.model, &self.model), "a session of the store's model");
        assert!(key.tokens().starts_with(session.tokens()), "the session's own key");
    }

    /// Starts a save in which the session's last state is of this `kind`.
    fn start(&mut self, session: &mut Session, key: &PrefixKey, kind: EntryKind) -> PendingSave {
        self.check(session, key);
        if !self.model.may_store_state() {
            return PendingSave { is_partial: true, ..self.store.take_pending() };
        }
        let (len, snapshots) = (session.tokens().len(), session.take_snapshots());
        let is_progress = kind == EntryKind::Interim;
        let is_asked_for = snapshots.iter().any(|snapshot| snapshot.position == len);
        let kind = if is_asked_for { kind.max(EntryKind::State) } else { kind };
        // What an earlier save is still writing may never reach the disk.
        let is_settled =
            !self.matches(key).any(|(index, ..)| self.store.entries[index].is_pending());
        self.free_outdated(key, len, kind);
        let is_whole = self.insert(session, key, snapshots, kind);
        let pause = (is_progress && is_whole).then(|| self.insert_pause(session, key)).flatten();
        let outdated = match is_settled {
            true => self.outdated_files(key, len, kind, pause.as_ref()),
            false => Vec::new(),
        };
        self.cover_index();
        PendingSave { is_partial: !is_whole, outdated, ..self.store.take_pending() }
    }

    fn header(&self, kind: EntryKind, key: &PrefixKey, positions: Range<usize>) -> EntryHeader {
        let prefill = kind.is_progress().then(|| Prefill::of(key).into());
        let (bits, start) = (self.bits, positions.start);
        EntryHeader { kind, bits, start, hashes: key.hashes[positions].to_vec(), prefill }
    }

    /// Adds the entries that the store lacks, and says whether all of the session found room.
    fn insert(
        &mut self,
        session: &Session,
        key: &PrefixKey,
        snapshots: Vec<StateSnapshot>,
        kind: EntryKind,
    ) -> bool {
        let len = session.tokens().len();
        self.touch_prefix(key, len);
        self.promote(session, key);
        while let Some(start) =
            Some(self.covering_rows(key, len, |_| true).1).filter(|&reach| reach < len)
        {
            let rows = self.header(EntryKind::Rows, key, start..len.min(start + MAX_ROWS));
            if !self.store.insert(rows, Content::Session(session)) {
                return false;
            }
        }
        for StateSnapshot { position, state } in snapshots {
            if position < len && !self.has_state(key, position, EntryKind::State) {
                let header = self.header(EntryKind::State, key, position - 1..position);
                self.store.insert(header, Content::Snapshot(state.into()));
            }
        }
        let has_content = self.is_recurrent || kind == EntryKind::StateAndLogits;
        if len == 0 || !has_content || self.has_state(key, len, kind) {
            return true;
        }
        self.store.insert(self.header(kind, key, len - 1..len), Content::Session(session))
    }

    /// Brings what `session` holds of the entries on disk into RAM, so that they are read only once.
    fn promote(&mut self, session: &Session, key: &PrefixKey) {
        let len = session.tokens().len();
        let held = self.matches(key).filter_map(|(index, kind, matching)| {
            let entry = &self.store.entries[index];
            let is_held = match kind {
                EntryKind::Rows => matching == entry.header.positions() && matching.end <= len,
                EntryKind::State => matching.end == len,
                EntryKind::StateAndLogits => matching.end == len && session.logits().is_some(),
                EntryKind::Interim | EntryKind::Pause => false,
            };
            (is_held && entry.memory.is_none()).then(|| entry.header.clone())
        });
        for header in held.collect::<Vec<_>>() {
            self.store.promote(&header, session);
        }
    }

    /// The entries that match `key` and are wide enough, each with the positions for which it does.
    fn matches(&self, key: &PrefixKey) -> impl Iterator<Item = (usize, EntryKind, Range<usize>)> {
        self.store.entries.iter().enumerate().filter_map(|(index, entry)| {
            let EntryHeader { kind, bits, start, ref hashes, .. } = entry.header;
            let count = key.matching(start, hashes);
            (count > 0 && bits >= self.bits).then_some((index, kind, start..start + count))
        })
    }

    /// The width of an entry. Of two that serve, the narrower is nearer to what this run would compute.
    fn width(&self, index: usize) -> KvBits {
        self.store.entries[index].header.bits
    }

    /// The saved states of prefixes of `key` up to position `len`, each with its kind and position.
    fn states(
        &self,
        key: &PrefixKey,
        len: usize,
    ) -> impl Iterator<Item = (usize, EntryKind, usize)> {
        let all = self.matches(key).map(|(index, kind, positions)| (index, kind, positions.end));
        all.filter(move |&(_, kind, end)| kind.is_state() && end <= len)
    }

    fn has_state(&self, key: &PrefixKey, len: usize, least: EntryKind) -> bool {
        self.states(key, len).any(|(_, kind, end)| end == len && kind >= least)
    }

    /// The rows of up to `len` positions from the start, among the entries that `counts` accepts, and
    /// how far they reach without a gap.
    fn covering_rows(
        &self,
        key: &PrefixKey,
        len: usize,
        counts: fn(&Entry) -> bool,
    ) -> (Vec<(usize, Range<usize>)>, usize) {
        let is_wanted =
            |index: usize, kind| kind == EntryKind::Rows && counts(&self.store.entries[index]);
        let mut all: Vec<_> =
            self.matches(key).filter(|&(index, kind, _)| is_wanted(index, kind)).collect();
        all.sort_by_key(|(index, _, positions)| (positions.start, self.width(*index)));
        let (mut rows, mut reach) = (Vec::new(), 0);
        for (index, _, positions) in all {
            if reach < len && positions.contains(&reach) {
                rows.push((index, reach..positions.end.min(len)));
                reach = positions.end.min(len);
            }
        }
        (rows, reach)
    }

    fn restore_plan(&self, key: &PrefixKey) -> RestorePlan {
        let whole = key.tokens().len();
        let reach = self.covering_rows(key, whole, Entry::is_readable).1;
        let is_useful = |&(_, kind, end): &(usize, EntryKind, usize)| match end == whole {
            true => kind == EntryKind::StateAndLogits,
            false => self.is_recurrent,
        };
        let states = self.states(key, reach).filter(is_useful);
        let state = states
            .filter(|&(index, ..)| self.store.entries[index].is_readable())
            .max_by_key(|&(index, _, end)| (end, Reverse(self.width(index))));
        let without = if self.is_recurrent { 0 } else { reach.min(whole.saturating_sub(1)) };
        let len = state.map_or(without, |(.., end)| end);
        RestorePlan {
            len,
            rows: self.covering_rows(key, len, Entry::is_readable).0,
            state: state.map(|(index, ..)| index),
        }
    }

    /// Marks as just used what the next prompts of this sequence are likely to start from.
    fn touch_prefix(&mut self, key: &PrefixKey, len: usize) {
        let mut states: Vec<_> = self.states(key, len).collect();
        states.sort_by_key(|&(.., end)| Reverse(end));
        let last = |wanted, count| states.iter().filter(move |state| state.1 == wanted).take(count);
        let states = last(EntryKind::State, FRESH_STATES).chain(last(EntryKind::StateAndLogits, 1));
        let states = states.chain(last(EntryKind::Interim, 1));
        let rows = self.covering_rows(key, len, |_| true).0.into_iter().map(|(index, _)| index);
        self.store.tick();
        rows.chain(states.map(|state| state.0)).for_each(|index| self.store.touch(index));
    }
}

/// The most that the list of entries takes beside a context of this many positions.
fn index_size(context: usize) -> u64 {
    (4 << 20) + 36 * context as u64
}

impl fmt::Debug for Prefixes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Prefixes")
            .field("memory_bytes", &self.memory_bytes())
            .field("disk_bytes", &self.disk_bytes())
            .finish_non_exhaustive()
    }
}
