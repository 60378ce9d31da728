//! The state of calibration, which runs one layer over many short texts and has no sessions.

use waste_kernels::KvBits;

use super::{LayerShape, LayerState, Part, PartShape, PartState, SpanState};

/// Calibration rounds no row, so that the bytes of a conversion do not depend on a default width.
pub(crate) const BITS: KvBits = KvBits::F32;

/// The state of one layer for each text of a batch.
pub(crate) struct Texts<'a> {
    /// The tokens of all texts, one after another.
    pub ids: &'a [u32],
    /// For each text, what the layer borrows from earlier layers, and then its own state.
    pub states: Vec<[LayerState; 2]>,
    /// An attention's own state is too large to have one for each text. They take turns at this one.
    shared: &'a mut LayerState,
}

/// Divides the state of a layer into what the texts share, and what each has for itself.
pub(crate) fn divide(shape: &LayerShape) -> [LayerShape; 2] {
    let (mut shared, mut own) = (LayerShape::default(), LayerShape::default());
    for part in Part::ALL {
        match shape.get(part) {
            Some(rows @ (PartShape::RowCache { .. } | PartShape::RowWindow { .. })) => {
                own.own(part, rows);
            }
            Some(large) => shared.own(part, large),
            None => {}
        }
    }
    [shared, own]
}

impl<'a> Texts<'a> {
    /// Empty states for texts of these `lengths`, unless the system refuses the memory. `shapes` has
    /// what the layer borrows, and what each text has for itself.
    pub fn new(
        ids: &'a [u32],
        lengths: &[usize],
        [borrowed, own]: [&LayerShape; 2],
        shared: &'a mut LayerState,
    ) -> Option<Self> {
        let states =
            |&len| Some([LayerState::new(borrowed, len, BITS)?, LayerState::new(own, len, BITS)?]);
        Some(Self { ids, states: lengths.iter().map(states).collect::<Option<_>>()?, shared })
    }

    /// The state of one text. Its shared part is empty.
    pub fn lend(&mut self, text: usize) -> SpanState<'_> {
        self.shared.parts_mut().for_each(PartState::clear);
        let mut state = SpanState::new(&mut self.states[text], 1, 0);
        state.add(self.shared);
        state
    }
}
