//! The state of one sequence.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use waste_io::AlignedBuf;
use waste_kernels::KvBits;

use super::{
    Identity, Image, LayerState, Logits, PartState, RunDigests, SessionLoan, SpanState, Stash,
    TokenList,
};
use crate::{Error, Result};

pub(super) fn no_memory(context: usize) -> Error {
    Error::OutOfMemory { what: format!("a context of {context} positions") }
}

/// What a model remembers of one sequence of tokens.
///
/// It [borrows](crate::Model::borrow) its memory as it grows, and gives it back when it is reset,
/// rewound or dropped.
pub struct Session {
    /// Identifies the model that made it.
    pub(crate) model: Arc<Identity>,
    pub(crate) states: Vec<LayerState>,
    pub(super) tokens: TokenList,
    pub(crate) context: usize,
    kv_bits: KvBits,
    pub(super) logits: Vec<f32>,
    /// Filled by a pass, and swapped in if that pass succeeds.
    pub(crate) next_logits: Vec<f32>,
    pub(crate) has_logits: bool,
    pub(crate) pause: Option<Pause>,
    /// The snapshots that have been asked for, in order of position. Each is filled by the pass that
    /// reaches its position.
    pub(super) snapshots: Vec<StateSnapshot>,
    /// The images in order, each with its first position. They stay so that the tokens can be run again.
    pub(crate) images: Vec<(usize, Image)>,
    pub(crate) digests: RunDigests,
    /// It is dropped last, so that the memory is free before the cache takes it.
    pub(super) loan: SessionLoan,
}

/// A pass that has been set aside between two layers.
pub(crate) struct Pause {
    pub tokens: Vec<u32>,
    /// The next layer to run. The states of those before it hold the tokens tentatively.
    pub layer: usize,
    /// The tokens' rows of each buffer that lasts from layer to layer.
    pub rows: Stash,
}

/// A copy of the state that cannot rewind, as it is at one position. It is taken in passing.
pub(crate) struct StateSnapshot {
    pub position: usize,
    pub state: AlignedBuf,
}

impl Session {
    /// Stands for each token of a session that the C engine saved.
    pub const UNKNOWN_TOKEN: u32 = u32::MAX;

    pub(crate) fn new(
        model: Arc<Identity>,
        states: Option<Vec<LayerState>>,
        context: usize,
        kv_bits: KvBits,
        vocab: usize,
        loan: SessionLoan,
    ) -> Result<Self> {
        let zeros = || bytemuck::try_zeroed_vec(vocab).ok();
        let session = states.and_then(|states| {
            let (tokens, logits, next_logits) = (TokenList::new(context).ok()?, zeros()?, zeros()?);
            let (has_logits, pause, snapshots) = (false, None, Vec::new());
            Some(Self {
                model,
                states,
                tokens,
                context,
                kv_bits,
                logits,
                next_logits,
                has_logits,
                pause,
                snapshots,
                images: Vec::new(),
                digests: RunDigests::default(),
                loan,
            })
        });
        let mut session = session.ok_or_else(|| no_memory(context))?;
        session.reserve(0).map(|()| session)
    }

    /// A copy that continues on its own, or [`Error::OutOfMemory`].
    pub fn try_clone(&self) -> Result<Self> {
        let (loan, vocab) = (self.loan.duplicate(), self.logits.len());
        let states = self.states.iter().map(LayerState::try_clone).collect();
        let mut copy =
            Self::new(self.model.clone(), states, self.context, self.kv_bits, vocab, loan)?;
        copy.tokens.extend(&self.tokens)?;
        copy.logits.copy_from_slice(&self.logits);
        (copy.has_logits, copy.images) = (self.has_logits, self.images.clone());
        if self.pause.is_some() {
            copy.abandon_pass();
        }
        Ok(copy)
    }

    /// Every token so far.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The width of its attention caches.
    pub(crate) fn kv_bits(&self) -> KvBits {
        self.kv_bits
    }

    /// How many more tokens fit.
    pub fn room(&self) -> usize {
        self.context - self.tokens.len()
    }

    /// The logits after the last token, unless there is none or [`Logits::None`] skipped them.
    pub fn logits(&self) -> Option<&[f32]> {
        self.has_logits.then_some(&self.logits)
    }

    /// Has the placeholders from `position` on take the embeddings of `image`, in place of any image
    /// there or later. Positions that the session has passed stay as they are.
    ///
    /// # Errors
    ///
    /// [`Error::ForeignSession`] if another model encoded the image.
    pub fn attach(&mut self, position: usize, image: Image) -> Result<()> {
        if !Arc::ptr_eq(&image.0.model, &self.model) {
            return Err(Error::ForeignSession);
        }
        if self.paused().is_some_and(|(tokens, _)| position < self.tokens.len() + tokens.len()) {
            self.abandon_pass();
        }
        self.images.retain(|(start, other)| start + other.positions() <= position);
        self.images.push((position, image));
        Ok(())
    }

    /// The embedding for `token` at `position`, if an image gives it.
    pub(crate) fn image_row(&self, position: usize, token: u32) -> Option<&[f32]> {
        let (start, image) = self.images.iter().rfind(|(start, _)| *start <= position)?;
        let mut rows = image.embeddings().chunks(image.embeddings().len() / image.positions());
        rows.nth(position - start).filter(|_| token == image.0.placeholder)
    }

    /// Forgets the images that start at `position` or later.
    pub(crate) fn detach(&mut self, position: usize) {
        self.images.retain(|(start, _)| *start < position);
    }

    /// Forgets every token and image.
    pub fn reset(&mut self) {
        self.restart();
        self.detach(0);
    }

    /// Forgets every token, in order to run them again.
    pub(crate) fn restart(&mut self) {
        self.parts_mut().for_each(PartState::clear);
        self.tokens.truncate(0);
        self.digests.forget_after(0);
        (self.has_logits, self.pause) = (false, None);
        self.snapshots.clear();
        self.give_back();
    }

    /// Keeps only the first `len` tokens, and says whether it could. Recurrent state, sliding
    /// windows and unfinished blocks cannot rewind, so a session with any of them is left as it is,
    /// unless it is no longer than that or `len` is 0.
    pub fn rewind(&mut self, len: usize) -> bool {
        if len == 0 {
            self.reset();
        } else if len < self.tokens.len() {
            if !self.can_rewind() {
                return false;
            }
            self.cut_back(len);
        }
        if self.pause.is_some() {
            self.abandon_pass();
        }
        self.detach(self.tokens.len());
        self.snapshots.retain(|snapshot| snapshot.position <= self.tokens.len());
        true
    }

    pub(crate) fn can_rewind(&self) -> bool {
        self.states.iter().all(LayerState::can_rewind)
    }

    /// Keeps only the first `len` tokens and their rows, and nothing of a pass. The images stay. If any
    /// token goes, the parts that cannot rewind have to be [read](Self::read_state) anew.
    pub(crate) fn cut_back(&mut self, len: usize) {
        self.has_logits &= len == self.tokens.len();
        self.parts_mut().filter(|part| part.can_rewind()).for_each(|history| history.truncate(len));
        self.tokens.truncate(len);
        self.digests.forget_after(len);
        self.abandon_pass();
    }

    /// The tokens of a [paused](crate::Segment::pausable) pass, and the layers that they have been through.
    pub fn paused(&self) -> Option<(&[u32], usize)> {
        self.pause.as_ref().map(|pause| (&pause.tokens[..], pause.layer))
    }

    /// Has the pass that reaches `position` copy the state that cannot rewind, for the next
    /// [`Prefixes::save`](crate::Prefixes::save). It costs no extra pass, and holds
    /// [`Plan::recurrent_bytes`](crate::Plan::recurrent_bytes) until then.
    ///
    /// It does nothing without such state, or for a position that a pass has reached already.
    pub fn checkpoint_at(&mut self, position: usize) -> Result<()> {
        let reached = self.tokens.len() + self.paused().map_or(0, |(tokens, _)| tokens.len());
        let place = self.snapshots.binary_search_by_key(&position, |snapshot| snapshot.position);
        let bytes = self.state_bytes(position.min(self.context), false, self.kv_bits);
        if let (Err(place), 1.., true) = (place, bytes, position > reached) {
            self.snapshots
                .insert(place, StateSnapshot { position, state: AlignedBuf::zeroed(bytes)? });
        }
        Ok(())
    }

    /// How many copies [`checkpoint_at`](Self::checkpoint_at) holds now.
    pub fn checkpoints(&self) -> usize {
        self.snapshots.len()
    }

    pub(crate) fn take_snapshots(&mut self) -> Vec<StateSnapshot> {
        self.snapshots.extract_if(.., |snapshot| snapshot.position <= self.tokens.len()).collect()
    }

    /// Every part of every layer's state, in the order of the stored formats.
    pub(crate) fn parts(&self) -> impl Iterator<Item = &PartState> {
        self.states.iter().flat_map(LayerState::parts)
    }

    pub(crate) fn parts_mut(&mut self) -> impl Iterator<Item = &mut PartState> {
        self.states.iter_mut().flat_map(LayerState::parts_mut)
    }

    /// A layer's state, for tokens from position `first` on.
    pub(crate) fn lend(&mut self, layer: usize, first: usize) -> SpanState<'_> {
        SpanState::new(&mut self.states, layer, first)
    }

    /// Calls `work` on a layer's state with `rows`, whose first is at position `first`. They are cut
    /// wherever a snapshot is due, and the parts that `work` has taken are copied there.
    pub(crate) fn advance(
        &mut self,
        layer: usize,
        mut first: usize,
        mut rows: Range<usize>,
        work: &mut impl FnMut(Range<usize>, &mut SpanState),
    ) {
        for number in 0..self.snapshots.len() {
            let position = self.snapshots[number].position;
            let is_passed = (first + 1..=first + rows.len()).contains(&position);
            if is_passed && !self.states[layer].can_rewind() {
                let end = rows.start + position - first;
                let state = &mut self.lend(layer, first);
                work(std::mem::replace(&mut rows.start, end)..end, state);
                let taken = state.taken();
                self.take_snapshot(number, layer, taken);
                first = position;
            }
        }
        if !rows.is_empty() {
            work(rows, &mut self.lend(layer, first));
        }
    }

    pub(crate) fn commit(&mut self, tokens: &[u32], logits: Logits) {
        self.parts_mut().for_each(PartState::commit);
        self.tokens.extend(tokens).expect("the pass has made room");
        self.has_logits = logits != Logits::None;
        std::mem::swap(&mut self.logits, &mut self.next_logits);
        self.give_back_surplus();
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Session");
        fields
            .field("tokens", &self.tokens.len())
            .field("context", &self.context)
            .finish_non_exhaustive()
    }
}
