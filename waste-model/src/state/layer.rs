//! The state that a session holds for one layer, and how a block gets at it.

use waste_attn::{KdaState, KvCache, RowCache, RowWindow};
use waste_kernels::KvBits;

use super::{LayerShape, Part, PartState};

/// What one layer remembers of a sequence.
#[derive(Default)]
pub(crate) struct LayerState([Option<PartState>; Part::COUNT]);

impl LayerState {
    /// An empty state for a session of `context` positions and the width `bits`, unless
    /// the system refuses the memory.
    pub fn new(shape: &LayerShape, context: usize, bits: KvBits) -> Option<Self> {
        Self::try_from_fn(|part| {
            shape.get(part).map(|shape| PartState::new(shape, context, part.bits(bits)))
        })
    }

    pub fn try_clone(&self) -> Option<Self> {
        Self::try_from_fn(|part| self.get(part).map(PartState::try_clone))
    }

    /// `make` gives `None` for a part that the layer lacks, and `Some(None)` if memory is refused.
    fn try_from_fn(make: impl Fn(Part) -> Option<Option<PartState>>) -> Option<Self> {
        let mut state = Self::default();
        for part in Part::ALL {
            if let Some(made) = make(part) {
                state.0[part as usize] = Some(made?);
            }
        }
        Some(state)
    }

    pub fn get(&self, part: Part) -> Option<&PartState> {
        self.0[part as usize].as_ref()
    }

    pub fn get_mut(&mut self, part: Part) -> Option<&mut PartState> {
        self.0[part as usize].as_mut()
    }

    pub fn parts(&self) -> impl Iterator<Item = &PartState> {
        self.0.iter().flatten()
    }

    pub fn parts_mut(&mut self) -> impl Iterator<Item = &mut PartState> {
        self.0.iter_mut().flatten()
    }

    /// Its parts, each with the width that it has in a session of `bits`.
    pub fn parts_at(&self, bits: KvBits) -> impl Iterator<Item = (&PartState, KvBits)> {
        let named = self.0.iter().zip(Part::ALL);
        named.filter_map(move |(part, name)| Some((part.as_ref()?, name.bits(bits))))
    }

    pub fn parts_at_mut(&mut self, bits: KvBits) -> impl Iterator<Item = (&mut PartState, KvBits)> {
        let named = self.0.iter_mut().zip(Part::ALL);
        named.filter_map(move |(part, name)| Some((part.as_mut()?, name.bits(bits))))
    }

    pub fn can_rewind(&self) -> bool {
        self.parts().all(PartState::can_rewind)
    }
}

/// A layer's state, lent to a block for some tokens of one sequence.
///
/// The block takes the parts that it needs, each at most once, and may hold them all together.
/// By the end of the layer, every part must have grown by every token. A row cache or a row window
/// may be taken again on a later visit to the same tokens. Any other part is for one visit only.
///
/// Each method panics if the layer has not declared such a part in its [`LayerShape`].
pub(crate) struct SpanState<'a> {
    /// The position of the first of the tokens.
    pub first: usize,
    parts: [Option<&'a mut PartState>; Part::COUNT],
    /// Which parts the layer owns, whether or not they have been taken.
    owned: [bool; Part::COUNT],
    earlier: &'a [LayerState],
}

impl<'a> SpanState<'a> {
    /// Lends `states[layer]`, for tokens from position `first` on.
    pub(super) fn new(states: &'a mut [LayerState], layer: usize, first: usize) -> Self {
        let (earlier, rest) = states.split_at_mut(layer);
        let owned = rest[0].0.each_ref().map(Option::is_some);
        Self { first, parts: rest[0].0.each_mut().map(Option::as_mut), owned, earlier }
    }

    /// Lends the parts of `other` too, as if they were the layer's.
    pub(super) fn add(&mut self, other: &'a mut LayerState) {
        for (number, part) in other.0.iter_mut().enumerate().filter(|(_, part)| part.is_some()) {
            (self.parts[number], self.owned[number]) = (part.as_mut(), true);
        }
    }

    /// Whether each part has been taken.
    pub(super) fn taken(&self) -> [bool; Part::COUNT] {
        std::array::from_fn(|part| self.owned[part] && self.parts[part].is_none())
    }

    pub fn owns(&self, part: Part) -> bool {
        self.owned[part as usize]
    }

    /// Takes a part of any kind.
    pub fn take(&mut self, part: Part) -> &'a mut PartState {
        self.parts[part as usize].take().expect("the layer owns the part, and takes it once")
    }

    pub fn recurrent(&mut self, part: Part) -> &'a mut KdaState {
        let PartState::Recurrent(state) = self.take(part) else { other_kind(part) };
        state
    }

    pub fn kv_cache(&mut self, part: Part) -> &'a mut KvCache {
        let PartState::KvCache(history) = self.take(part) else { other_kind(part) };
        history
    }

    pub fn row_cache(&mut self, part: Part) -> &'a mut RowCache {
        let PartState::RowCache(history) = self.take(part) else { other_kind(part) };
        history
    }

    pub fn row_window(&mut self, part: Part) -> &'a mut RowWindow {
        let PartState::RowWindow(window) = self.take(part) else { other_kind(part) };
        window
    }

    /// Takes a row cache to read: the layer's own, or else the one that it
    /// [borrows](LayerShape::borrow).
    ///
    /// The cache may hold later tokens of the batch already, so the token at position `t` must stop
    /// at [`rows_within(t + 1)`](RowCache::rows_within).
    pub fn read(&mut self, part: Part) -> &'a RowCache {
        if self.owns(part) {
            return self.row_cache(part);
        }
        let source = self.earlier.iter().rev().find_map(|layer| layer.get(part));
        let Some(PartState::RowCache(history)) = source else { other_kind(part) };
        history
    }
}

fn other_kind(part: Part) -> ! {
    unreachable!("the layer has declared no {part:?} of this kind")
}
