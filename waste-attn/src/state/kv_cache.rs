//! The KV cache: what softmax attention remembers of each position.

use waste_kernels::Grid;

use super::pages::Pages;

/// How many positions form a block of a transposed plane.
pub(crate) const BLOCK: usize = 64;

/// How a [`KvCache`] lays out one position. Each kind of attention gives its own.
#[derive(Clone, Copy, Debug)]
pub struct KvShape {
    /// The number of vectors, such as a key and a value for each head.
    pub(crate) planes: usize,
    /// How many of the planes, from the first, are transposed.
    pub(crate) transposed: usize,
    /// The floats in each vector.
    pub(crate) width: usize,
}

impl KvShape {
    /// The floats of one position, in all planes together.
    pub fn position_floats(self) -> usize {
        self.planes * self.width
    }
}

/// The KV cache of one layer and one sequence. It holds a vector for each position in each of its
/// planes, and its memory becomes resident only as it fills.
///
/// A plane holds either a row for each position, or transposed blocks: a row for each channel,
/// with a block's positions side by side.
#[derive(Debug)]
pub struct KvCache {
    floats: Pages,
    planes: usize,
    /// How many of the planes, from the first, are transposed.
    transposed: usize,
    width: usize,
    context: usize,
    len: usize,
    committed: usize,
}

impl KvCache {
    /// An empty cache for `context` positions, or `None` if the system refuses the memory.
    pub fn new(shape: KvShape, context: usize) -> Option<Self> {
        let KvShape { planes, transposed, width } = shape;
        let floats = Pages::zeros(Self::floats(planes * width, context))?;
        Some(Self { floats, planes, transposed, width, context, len: 0, committed: 0 })
    }

    /// Copies the cache, or returns `None` if the system refuses the memory. Only the positions in
    /// use become resident.
    pub fn try_clone(&self) -> Option<Self> {
        let mut copy = Self { floats: Pages::zeros(self.floats.len())?, ..*self };
        let used = Self::floats(self.width, self.len);
        for plane in (0..self.planes).map(|plane| plane * self.plane_floats()) {
            copy.floats[plane..][..used].copy_from_slice(&self.floats[plane..][..used]);
        }
        Some(copy)
    }

    /// The floats that a cache takes for this many positions of `width` floats each.
    pub fn floats(width: usize, positions: usize) -> usize {
        width * positions.next_multiple_of(BLOCK)
    }

    /// The number of positions, tentative ones included.
    pub fn positions(&self) -> usize {
        self.len
    }

    /// The floats of one position, in all planes together.
    pub fn position_floats(&self) -> usize {
        self.planes * self.width
    }

    /// Copies one position to `out`, which has [`position_floats`](Self::position_floats): for
    /// MLA the latent and the shared key, and for GQA every head's key and then every head's value.
    pub fn read(&self, position: usize, out: &mut [f32]) {
        assert!(position < self.len && out.len() == self.position_floats());
        for (plane, out) in out.chunks_mut(self.width).enumerate() {
            let (first, step) = self.place(plane, position);
            let values = self.floats[first..].iter().step_by(step);
            out.iter_mut().zip(values).for_each(|(out, value)| *out = *value);
        }
    }

    /// Adds a tentative position, in the layout that [`read`](Self::read) gives.
    pub fn push(&mut self, values: &[f32]) {
        self.write(self.len, values);
        self.len += 1;
    }

    /// Overwrites one position, in the layout that [`read`](Self::read) gives.
    pub(crate) fn write(&mut self, position: usize, values: &[f32]) {
        assert!(position < self.context && values.len() == self.position_floats());
        for (plane, values) in values.chunks(self.width).enumerate() {
            let (first, step) = self.place(plane, position);
            let slots = self.floats[first..].iter_mut().step_by(step);
            slots.zip(values).for_each(|(slot, value)| *slot = *value);
        }
    }

    /// Where a position's first channel lies, and how far apart its channels are.
    fn place(&self, plane: usize, position: usize) -> (usize, usize) {
        let start = plane * self.plane_floats();
        match plane < self.transposed {
            true => (start + position / BLOCK * BLOCK * self.width + position % BLOCK, BLOCK),
            false => (start + position * self.width, 1),
        }
    }

    /// Keeps the positions added so far.
    pub fn commit(&mut self) {
        self.committed = self.len;
    }

    /// Forgets the positions added since the last commit.
    pub fn roll_back(&mut self) {
        self.len = self.committed;
    }

    /// Keeps at most the first `positions` that are committed.
    pub fn truncate(&mut self, positions: usize) {
        self.committed = self.committed.min(positions);
        self.roll_back();
    }

    /// Forgets every position.
    pub fn clear(&mut self) {
        self.truncate(0);
    }

    /// The positions that each plane has room for.
    pub(crate) fn slots(&self) -> usize {
        self.context.next_multiple_of(BLOCK)
    }

    pub(crate) fn plane_floats(&self) -> usize {
        Self::floats(self.width, self.context)
    }

    /// Adds tentative positions, and returns all planes, one after another, for the caller to fill
    /// them in.
    pub(crate) fn grow(&mut self, positions: usize) -> &mut [f32] {
        self.len += positions;
        self.planes_mut()
    }

    /// All planes, one after another.
    pub(crate) fn planes_mut(&mut self) -> &mut [f32] {
        &mut self.floats
    }

    fn plane(&self, plane: usize) -> &[f32] {
        &self.floats[plane * self.plane_floats()..][..self.plane_floats()]
    }

    pub(crate) fn rows(&self, plane: usize) -> Grid<'_> {
        Grid::new(&self.plane(plane)[..self.len * self.width], self.width)
    }

    /// One position of a plane that is not transposed.
    #[inline]
    pub(crate) fn row(&self, plane: usize, position: usize) -> &[f32] {
        assert!(position < self.len);
        &self.plane(plane)[position * self.width..][..self.width]
    }

    /// The block of a transposed plane that starts at position `first`.
    pub(crate) fn block(&self, plane: usize, first: usize) -> Grid<'_> {
        Grid::new(&self.plane(plane)[first * self.width..][..BLOCK * self.width], BLOCK)
    }
}
