//! What softmax attention remembers of each position.

use waste_kernels::{Floats, Grid};

/// Positions in a block of a transposed plane.
pub(crate) const BLOCK: usize = 64;

/// A vector for each position, in one or more planes. Memory becomes resident as it fills.
///
/// A plane holds either a row for each position, or transposed blocks: a row for each channel,
/// with a block's positions side by side.
#[derive(Debug)]
pub struct History {
    planes: Vec<Floats>,
    width: usize,
    len: usize,
    committed: usize,
}

impl History {
    pub(crate) fn new(planes: usize, width: usize, context: usize) -> Option<Self> {
        let planes = (0..planes).map(|_| Floats::try_zeros(Self::floats(width, context)));
        Some(Self { planes: planes.collect::<Option<_>>()?, width, len: 0, committed: 0 })
    }

    /// A copy, unless the system refuses the memory. Only the positions in use become resident.
    pub fn try_clone(&self) -> Option<Self> {
        let used = Self::floats(self.width, self.len);
        let planes = self.planes.iter().map(|plane| plane.try_clone(used));
        Some(Self { planes: planes.collect::<Option<_>>()?, ..*self })
    }

    /// The floats that hold this many positions of `width`.
    pub fn floats(width: usize, positions: usize) -> usize {
        width * positions.next_multiple_of(BLOCK)
    }

    /// The number of positions, tentative ones included.
    pub fn positions(&self) -> usize {
        self.len
    }

    /// Keeps the positions added so far.
    pub fn commit(&mut self) {
        self.committed = self.len;
    }

    /// Forgets the positions added since the last commit.
    pub fn roll_back(&mut self) {
        self.len = self.committed;
    }

    /// Forgets every position.
    pub fn clear(&mut self) {
        (self.len, self.committed) = (0, 0);
    }

    /// Adds positions, and gives the planes in which to fill them.
    pub(crate) fn grow(&mut self, positions: usize) -> &mut [Floats] {
        self.len += positions;
        &mut self.planes
    }

    pub(crate) fn rows(&self, plane: usize) -> Grid<'_> {
        Grid::new(&self.planes[plane][..self.len * self.width], self.width)
    }

    /// The block of a transposed plane that starts at position `first`.
    pub(crate) fn block(&self, plane: usize, first: usize) -> Grid<'_> {
        Grid::new(&self.planes[plane][first * self.width..][..BLOCK * self.width], BLOCK)
    }
}
