//! How much memory a session takes at each length, and the loan that covers it.

use waste_cache::{Lender, Loan};
use waste_kernels::KvBits;

use super::LayerShape;

/// Histories grow by blocks of this many positions.
pub(super) const BLOCK: usize = 64;
/// What each position past the planned ones takes outside the caches: its place in a few lists of
/// tokens, and a few copies of its text.
const TEXT_BYTES: u64 = 64;

/// The size of a session, by its length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Footprint {
    /// The size of an empty one.
    fixed: u64,
    /// What each position adds to the histories, on average.
    pub position: u64,
    /// The state that cannot rewind.
    pub recurrent: u64,
    /// The number of parts in the state of all layers.
    pub parts: usize,
    /// The positions that the floors count.
    pub planned: usize,
    /// Whether a session may be longer than that.
    pub grows: bool,
}

impl Footprint {
    pub fn new(layers: &[LayerShape], bits: KvBits, vocab: usize, planned: usize) -> Self {
        let sizes = || layers.iter().flat_map(|layer| layer.sizes(planned, bits));
        let fixed = sizes().filter(|size| size.position == 0).map(|size| size.session);
        Self {
            fixed: fixed.fold(4 * (planned + 2 * vocab) as u64, u64::saturating_add),
            position: sizes().map(|size| size.position).sum(),
            recurrent: sizes().map(|size| size.recurrent).sum(),
            parts: sizes().count(),
            planned,
            grows: false,
        }
    }

    pub fn growing(self, grows: bool) -> Self {
        Self { grows, ..self }
    }

    /// The most that is resident in a session of this many positions.
    pub fn bytes(&self, positions: usize) -> u64 {
        let rounded = |positions: usize| positions.div_ceil(BLOCK).saturating_mul(BLOCK) as u64;
        let rows = rounded(if self.grows { positions } else { positions.min(self.planned) });
        let text = TEXT_BYTES.saturating_mul(rows.saturating_sub(rounded(self.planned)));
        self.fixed.saturating_add(self.position.saturating_mul(rows)).saturating_add(text)
    }
}

/// The loan of one session.
pub(crate) struct SessionLoan {
    lender: Lender,
    footprint: Footprint,
    loan: Loan,
    positions: usize,
}

impl SessionLoan {
    /// The loan for an empty session.
    pub fn new(lender: Lender, footprint: Footprint) -> Self {
        Self { loan: lender.borrow(footprint.bytes(0)), lender, footprint, positions: 0 }
    }

    /// A second loan of the same size.
    pub fn duplicate(&self) -> Self {
        let mut copy = Self::new(self.lender.clone(), self.footprint);
        copy.cover(self.positions);
        copy
    }

    /// The positions that it covers.
    pub fn positions(&self) -> usize {
        self.positions
    }

    pub fn grows(&self) -> bool {
        self.footprint.grows
    }

    pub fn cover(&mut self, positions: usize) {
        self.positions = positions;
        self.loan.resize(self.footprint.bytes(positions));
    }
}
