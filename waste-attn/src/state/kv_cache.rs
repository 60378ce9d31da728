//! The KV cache: what softmax attention remembers of each position.

use std::ops::Range;

use waste_kernels::{Backend, Engine, KvBits, PagedBytes};

use super::stored::convert_row;

/// How many positions form a block.
pub(crate) const BLOCK: usize = 64;

/// How a [`KvCache`] lays out one position. Each kind of attention gives its own.
#[derive(Clone, Copy, Debug)]
pub struct KvShape {
    /// The number of rows, such as a key and a value for each head.
    pub(crate) planes: usize,
    /// The numbers in each row.
    pub(crate) width: usize,
    pub(crate) bits: KvBits,
    /// Whether each plane of the first half lies just before its like in the second.
    is_paired: bool,
}

impl KvShape {
    pub(crate) fn new(planes: usize, width: usize) -> Self {
        Self { planes, width, bits: KvBits::F32, is_paired: false }
    }

    /// A plane of keys for each of `heads`, and then one of values for each. In memory a head's values
    /// follow its keys, so that attention reads a block from its start to its end.
    pub(crate) fn keys_and_values(heads: usize, width: usize) -> Self {
        Self { is_paired: true, ..Self::new(2 * heads, width) }
    }

    /// Stores each number in `bits`. The default is [`KvBits::F32`].
    #[must_use]
    pub fn bits(self, bits: KvBits) -> Self {
        Self { bits, ..self }
    }

    /// The numbers of one position, in all planes together.
    pub fn position_floats(self) -> usize {
        self.planes * self.width
    }

    /// The bytes of one position, in a cache and in its stored form alike.
    pub fn position_bytes(self) -> usize {
        self.planes * self.row_bytes()
    }

    #[inline]
    pub(crate) fn row_bytes(self) -> usize {
        self.bits.row_bytes(self.width)
    }

    /// The bytes of a block that lie before the rows of `plane`.
    #[inline]
    fn offset(self, plane: usize) -> usize {
        let place = match (self.is_paired, plane.checked_sub(self.planes / 2)) {
            (false, _) => plane,
            (true, None) => 2 * plane,
            (true, Some(head)) => 2 * head + 1,
        };
        place * BLOCK * self.row_bytes()
    }
}

/// The KV cache of one layer and one sequence. It holds a row for each position in each of its
/// planes, and takes memory only as it fills.
///
/// The memory is filled from the front, in blocks of 64 positions. Within a block, the rows of each
/// plane lie together.
#[derive(Debug)]
pub struct KvCache {
    bytes: PagedBytes,
    shape: KvShape,
    /// It rounds and widens rows, which every back end does alike.
    backend: Backend,
    context: usize,
    len: usize,
    committed: usize,
}

impl KvCache {
    /// An empty cache for `context` positions, or `None` if the system refuses the addresses.
    pub fn new(shape: KvShape, context: usize) -> Option<Self> {
        let limit = context.checked_next_multiple_of(BLOCK)?.checked_mul(shape.position_bytes())?;
        let bytes = PagedBytes::with_limit(limit)?;
        Some(Self { bytes, shape, backend: Backend::best(), context, len: 0, committed: 0 })
    }

    /// Copies the cache, or returns `None` if the system refuses the memory. The copy takes memory
    /// only for the positions in use.
    pub fn try_clone(&self) -> Option<Self> {
        let bytes = PagedBytes::with_limit(Self::bytes(self.shape, self.context))?;
        let mut copy = Self { bytes, ..*self };
        copy.try_reserve(self.len)?;
        copy.copy_from(self);
        Some(copy)
    }

    /// The bytes that a cache takes for this many positions.
    pub fn bytes(shape: KvShape, positions: usize) -> usize {
        shape.position_bytes() * positions.next_multiple_of(BLOCK)
    }

    /// The numbers that a cache has room for, if it holds this many positions of `width` each.
    pub fn floats(width: usize, positions: usize) -> usize {
        width * positions.next_multiple_of(BLOCK)
    }

    /// Makes room for this many `positions` in all, as far as the context goes, or returns `None` if
    /// the system refuses the memory. A cache also grows without this, but then panics at a refusal.
    #[must_use]
    pub fn try_reserve(&mut self, positions: usize) -> Option<()> {
        self.bytes.try_grow(Self::bytes(self.shape, positions.min(self.context)))
    }

    /// Gives the memory past the last position, tentative or not, back to the system.
    pub fn shrink_to_fit(&mut self) {
        self.bytes.shrink(Self::bytes(self.shape, self.len));
    }

    /// How it lays out a position.
    #[inline]
    pub fn shape(&self) -> KvShape {
        self.shape
    }

    /// The number of positions, tentative ones included.
    pub fn positions(&self) -> usize {
        self.len
    }

    /// The numbers of one position, in all planes together.
    pub fn position_floats(&self) -> usize {
        self.shape.position_floats()
    }

    /// The bytes of one position's stored form.
    pub fn position_bytes(&self) -> usize {
        self.shape.position_bytes()
    }

    /// Copies one position to `out`, which has [`position_floats`](Self::position_floats): for
    /// MLA the latent and the shared key, and for GQA every head's key and then every head's value.
    pub fn read(&self, position: usize, out: &mut [f32]) {
        assert_eq!(out.len(), self.position_floats());
        for (plane, out) in out.chunks_mut(self.shape.width).enumerate() {
            self.backend.widen_row(self.shape.bits, self.row(plane, position), out);
        }
    }

    /// Copies one position's *stored form* to `out`: its rows in the order of [`read`](Self::read),
    /// each as [`Backend::narrow_row`] makes it.
    pub fn read_stored(&self, position: usize, out: &mut [u8]) {
        assert_eq!(out.len(), self.position_bytes());
        for (plane, out) in out.chunks_mut(self.shape.row_bytes()).enumerate() {
            out.copy_from_slice(self.row(plane, position));
        }
    }

    /// Adds a tentative position, in the layout that [`read`](Self::read) gives.
    pub fn push(&mut self, values: &[f32]) {
        let position = self.grow(1).start;
        self.write(position, values);
    }

    /// Adds a tentative position, as [`read_stored`](Self::read_stored) gave it for a cache of the
    /// width `from`.
    pub fn push_stored(&mut self, stored: &[u8], from: KvBits) {
        let position = self.grow(1).start;
        self.write_stored(position, stored, from);
    }

    /// Overwrites one position, in the layout that [`read`](Self::read) gives.
    pub(crate) fn write(&mut self, position: usize, values: &[f32]) {
        assert_eq!(values.len(), self.position_floats());
        let (backend, bits) = (self.backend, self.shape.bits);
        for (plane, values) in values.chunks(self.shape.width).enumerate() {
            backend.narrow_row(bits, values, self.row_mut(plane, position));
        }
    }

    /// Overwrites one position with a stored form of the width `from`.
    pub(crate) fn write_stored(&mut self, position: usize, stored: &[u8], from: KvBits) {
        let source = self.shape.bits(from);
        assert_eq!(stored.len(), source.position_bytes());
        let KvShape { width, bits, .. } = self.shape;
        for (plane, row) in stored.chunks(source.row_bytes()).enumerate() {
            convert_row(width, (from, row), (bits, self.row_mut(plane, position)));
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

    /// The positions that its blocks have room for, once it is full.
    #[inline]
    pub(crate) fn slots(&self) -> usize {
        self.context.next_multiple_of(BLOCK)
    }

    /// Adds `count` tentative positions, and returns them for the caller to [`fill`](Self::fill).
    pub(crate) fn grow(&mut self, count: usize) -> Range<usize> {
        let added = self.len..self.len + count;
        assert!(added.end <= self.context, "the positions fit the context");
        self.try_reserve(added.end).expect("the system has memory for the KV cache");
        self.len = added.end;
        added
    }

    /// Takes the positions of `other`, which has the same shape.
    pub(crate) fn copy_from(&mut self, other: &Self) {
        let used = Self::bytes(self.shape, other.len);
        self.len = 0;
        self.grow(other.len);
        self.bytes[..used].copy_from_slice(&other.bytes[..used]);
    }

    /// Has `write` make each row of `positions`, on all threads. It is given the position's number
    /// among those, the plane, and the row.
    pub(crate) fn fill(
        &mut self,
        engine: &mut Engine,
        positions: Range<usize>,
        write: impl Fn(usize, usize, &mut [u8]) + Sync,
    ) {
        assert!(positions.end <= self.len);
        let (shape, start) = (self.shape, positions.start / BLOCK * BLOCK);
        let bytes = &mut self.bytes[Self::bytes(shape, start)..Self::bytes(shape, positions.end)];
        engine.for_each(bytes.chunks_mut(Self::bytes(shape, BLOCK)).enumerate(), |_, block| {
            let (first, block) = (start + block.0 * BLOCK, block.1);
            for plane in 0..shape.planes {
                let rows = &mut block[shape.offset(plane)..][..BLOCK * shape.row_bytes()];
                let rows = rows.chunks_mut(shape.row_bytes()).zip(first..positions.end);
                for (row, position) in rows.skip(positions.start.saturating_sub(first)) {
                    write(position - positions.start, plane, row);
                }
            }
        });
    }

    /// One stored row.
    #[inline]
    pub(crate) fn row(&self, plane: usize, position: usize) -> &[u8] {
        self.rows(plane, position..position + 1)
    }

    /// The stored rows of one plane, one after another, for some `positions` of one block.
    #[inline]
    pub(crate) fn rows(&self, plane: usize, positions: Range<usize>) -> &[u8] {
        &self.bytes[self.place(plane, positions)]
    }

    fn row_mut(&mut self, plane: usize, position: usize) -> &mut [u8] {
        let place = self.place(plane, position..position + 1);
        &mut self.bytes[place]
    }

    #[inline]
    fn place(&self, plane: usize, positions: Range<usize>) -> Range<usize> {
        let (block, within) = (positions.start / BLOCK, positions.start % BLOCK);
        assert!(plane < self.shape.planes && positions.end <= self.len.min((block + 1) * BLOCK));
        let (shape, row) = (self.shape, self.shape.row_bytes());
        let start = block * BLOCK * shape.position_bytes() + shape.offset(plane) + within * row;
        start..start + positions.len() * row
    }
}
