//! Stored rows, which are widened as they are loaded into registers.

use std::marker::PhantomData;

use crate::backends::isa::Simd;
use crate::formats::kv::{KV_GROUP, KvBits};

/// One of [`KvBits`] as a type, so that a kernel is compiled for each.
pub(super) trait Width: Copy {
    const BITS: KvBits;
}

#[derive(Clone, Copy)]
pub(super) struct Singles;
#[derive(Clone, Copy)]
pub(super) struct Halves;
#[derive(Clone, Copy)]
pub(super) struct Bytes;

impl Width for Singles {
    const BITS: KvBits = KvBits::F32;
}

impl Width for Halves {
    const BITS: KvBits = KvBits::F16;
}

impl Width for Bytes {
    const BITS: KvBits = KvBits::I8;
}

/// Rows of the width `W`, one after another.
#[derive(Clone, Copy)]
pub(super) struct Rows<'a, W> {
    bytes: &'a [u8],
    len: usize,
    width: usize,
    kind: PhantomData<W>,
}

impl<'a, W: Width> Rows<'a, W> {
    #[inline(always)]
    pub fn new(bytes: &'a [u8], width: usize) -> Self {
        Self { bytes, len: bytes.len() / W::BITS.row_bytes(width), width, kind: PhantomData }
    }

    #[inline(always)]
    pub fn bytes(self) -> &'a [u8] {
        self.bytes
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn row_bytes(self) -> usize {
        W::BITS.row_bytes(self.width)
    }

    /// The number of whole vectors in a row.
    #[inline(always)]
    pub fn vectors(self) -> usize {
        self.width / 16
    }

    /// Loads one vector of one row.
    ///
    /// # Safety
    ///
    /// `row` must be below [`len`](Self::len), and `vector` below [`vectors`](Self::vectors).
    #[inline(always)]
    pub unsafe fn load<S: Simd>(self, s: S, row: usize, vector: usize) -> S::V {
        // SAFETY: the caller promises that the row has these numbers, and then it has their scale
        // too. None of the reads needs alignment.
        unsafe {
            let row = self.bytes.as_ptr().add(row * self.row_bytes());
            match W::BITS {
                KvBits::F32 => s.load(&row.add(64 * vector).cast::<[f32; 16]>().read_unaligned()),
                KvBits::F16 => s.load_halves(&*row.add(32 * vector).cast()),
                KvBits::I8 => {
                    let scale = *row.add(self.width + vector / (KV_GROUP / 16) * 2).cast();
                    s.mul(s.load_signed_bytes(&*row.add(16 * vector).cast()), s.splat_half(scale))
                }
            }
        }
    }
}
