//! What softmax attention remembers of each position.

use waste_kernels::{Floats, Grid};

/// One row for each position, in one or more planes. Memory becomes resident as it fills.
#[derive(Debug)]
pub struct History {
    planes: Vec<Floats>,
    width: usize,
    len: usize,
    committed: usize,
}

impl History {
    pub(crate) fn new(planes: usize, width: usize, capacity: usize) -> Self {
        let planes = (0..planes).map(|_| Floats::zeros(width * capacity)).collect();
        Self { planes, width, len: 0, committed: 0 }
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

    /// Adds a position, and gives its row in each plane to be filled.
    pub(crate) fn push(&mut self) -> impl Iterator<Item = &mut [f32]> {
        let row = self.len * self.width..(self.len + 1) * self.width;
        self.len += 1;
        self.planes.iter_mut().map(move |plane| &mut plane[row.clone()])
    }

    pub(crate) fn plane(&self, plane: usize) -> Grid<'_> {
        Grid::new(&self.planes[plane][..self.len * self.width], self.width)
    }
}

impl Clone for History {
    /// Copies only the positions in use, so the rest of the copy takes no memory.
    fn clone(&self) -> Self {
        let used = self.len * self.width;
        let copy = |plane: &Floats| {
            let mut copy = Floats::zeros(plane.len());
            copy[..used].copy_from_slice(&plane[..used]);
            copy
        };
        Self { planes: self.planes.iter().map(copy).collect(), ..*self }
    }
}
