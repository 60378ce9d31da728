//! The codebooks of one RVQ matrix kind, in the forms that the kernels read.

use bytemuck::{Pod, Zeroable};

use crate::formats::VECTOR;

/// The most entries that a one-byte index can name. Smaller codebooks are padded with zeros.
pub(crate) const ENTRIES: usize = 256;

/// The order of a vector's columns in an expanded tile: even ones, then odd ones, which is how
/// the nibbles of a 4-bit format come apart.
pub(crate) const TILE_ORDER: [usize; VECTOR] = [0, 2, 4, 6, 1, 3, 5, 7];

/// The length that the longest input vector of a table segment is scaled to. Rounding its eight
/// components adds less than two.
pub(crate) const INPUT_NORM: f32 = 32765.0;

/// A table entry is a 32-bit sum without this many low bits.
pub(crate) const TABLE_SHIFT: u32 = 18;

/// The index layouts that have integer kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Layout {
    /// Two stages, a byte each.
    Vq2r,
    /// Three stages, a byte each.
    Vq3r,
    /// Four stages of six bits, in three bytes.
    Vq4p,
}

/// A value that starts on a cache line.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(64))]
pub(crate) struct Aligned<T>(pub T);

/// Sixty-four codebook entries as 16-bit integers, for building lookup tables. They are indexed by
/// run of 16 entries, pair of columns, and entry.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Pairs(pub [[[[i16; 2]; 16]; 4]; 4]);

/// One stage's entries as bytes, for expanding to panels. The stages of a weight add up, without
/// carries, to its int8 value plus 128.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Bytes {
    /// The bytes indexed by column, in [`TILE_ORDER`], and then by entry.
    pub planes: [[u8; ENTRIES]; VECTOR],
    /// The same bytes indexed by entry, and then by column in [`TILE_ORDER`].
    pub entries: [[u8; VECTOR]; ENTRIES],
}

/// The codebooks of all stages of one RVQ matrix, prepared for every kernel.
#[derive(Clone, Debug)]
pub struct Codebooks {
    /// Whether the indices have six bits and are packed across bytes.
    packed: bool,
    pub(crate) floats: Vec<Aligned<[[f32; VECTOR]; ENTRIES]>>,
    /// The entries of all stages in units of `pair_step`, in runs of 64.
    pub(crate) pairs: Vec<Pairs>,
    pub(crate) pair_step: f32,
    /// For each stage, the constant that makes all its table entries positive.
    pub(crate) table_bias: Vec<u32>,
    /// The entries of each stage in units of `byte_step`.
    pub(crate) bytes: Vec<Bytes>,
    pub(crate) byte_step: f32,
}

impl Codebooks {
    /// Takes `[stages][entries][8]` finite values. `index_bits` is 8, or 6 for four stages of 64.
    pub fn new(stages: usize, index_bits: u32, values: &[f32]) -> Self {
        let entries = values.len() / (stages * VECTOR);
        assert!((1..=ENTRIES).contains(&entries) && values.len() == stages * entries * VECTOR);
        assert!(index_bits == 8 || (index_bits, stages, entries) == (6, 4, 64));
        let mut floats = vec![Aligned([[0.0; VECTOR]; ENTRIES]); stages];
        for (book, values) in floats.iter_mut().zip(values.chunks(entries * VECTOR)) {
            book.0.as_flattened_mut()[..values.len()].copy_from_slice(values);
        }
        let mut books = Self {
            packed: index_bits == 6,
            floats,
            pairs: Vec::new(),
            pair_step: 0.0,
            table_bias: Vec::new(),
            bytes: Vec::new(),
            byte_step: 0.0,
        };
        if books.layout().is_some() {
            books.round_to_pairs();
            books.round_to_bytes();
        }
        books
    }

    /// The most memory that codebooks of this many stages hold.
    pub fn memory(stages: usize) -> usize {
        256 + stages * (ENTRIES * VECTOR * 4 + 4 * size_of::<Pairs>() + size_of::<Bytes>() + 64)
    }

    #[inline(always)]
    pub(crate) fn stages(&self) -> usize {
        self.floats.len()
    }

    /// Bytes of indices for one vector.
    #[inline(always)]
    pub(crate) fn index_bytes(&self) -> usize {
        if self.packed { 3 } else { self.stages() }
    }

    /// Runs of 64 entries in one stage.
    #[inline(always)]
    pub(crate) fn runs(&self) -> usize {
        if self.packed { 1 } else { ENTRIES / 64 }
    }

    #[inline(always)]
    pub(crate) fn layout(&self) -> Option<Layout> {
        match (self.packed, self.stages()) {
            (true, _) => Some(Layout::Vq4p),
            (false, 2) => Some(Layout::Vq2r),
            (false, 3) => Some(Layout::Vq3r),
            _ => None,
        }
    }

    /// Scales the entries so that, for any input, the stages' products add up within 32 bits.
    fn round_to_pairs(&mut self) {
        let length = |entry: &[f32; VECTOR]| entry.iter().map(|v| v * v).sum::<f32>().sqrt();
        let longest: Vec<f32> =
            self.floats.iter().map(|book| book.0.iter().map(length).fold(0.0, f32::max)).collect();
        let largest = self.floats.iter().map(|book| crate::math::peak(book.0.as_flattened()));
        let step = largest.fold(longest.iter().sum::<f32>() / 65000.0, |s, v| s.max(v / 32767.0));
        self.pair_step = step.max(f32::MIN_POSITIVE);
        let runs = self.runs();
        self.pairs = vec![Pairs::zeroed(); self.stages() * runs];
        for (stage, book) in self.floats.iter().enumerate() {
            for (k, entry) in book.0[..runs * 64].iter().enumerate() {
                for (j, value) in entry.iter().enumerate() {
                    self.pairs[stage * runs + k / 64].0[k / 16 % 4][j / 2][k % 16][j % 2] =
                        (value / self.pair_step).round() as i16;
                }
            }
            let bound = (longest[stage] / self.pair_step + 2.0) * (INPUT_NORM + 2.0);
            self.table_bias.push((bound as u32 >> TABLE_SHIFT) + 1);
        }
    }

    /// Rounds the entries to a grid on which any sum of stages fits an int8.
    ///
    /// Several step sizes are tried, so that entries which the encoder has already rounded to a
    /// grid are kept exactly.
    fn round_to_bytes(&mut self) {
        let reach = |book: &Aligned<[[f32; VECTOR]; ENTRIES]>, j: usize| {
            book.0.iter().fold(0.0, |reach: f32, entry| reach.max(entry[j].abs()))
        };
        let reaches: Vec<[f32; VECTOR]> =
            self.floats.iter().map(|book| std::array::from_fn(|j| reach(book, j))).collect();
        let widest = |unit: &dyn Fn(f32) -> f32| {
            (0..VECTOR).map(|j| reaches.iter().map(|r| unit(r[j])).sum()).fold(0.0, f32::max)
        };
        let error = |step: f32| {
            let values = self.floats.iter().flat_map(|book| book.0.as_flattened());
            values.map(|v| (v - crate::math::round(v / step) as f32 * step).powi(2)).sum::<f32>()
        };
        let span = widest(&|reach| reach).max(1e-30);
        let fitting = (120..=127)
            .map(|levels| span / levels as f32)
            .filter(|step| widest(&|reach| (reach / step).round()) <= 127.0);
        let best = fitting.map(|step| (error(step), step)).min_by(|a, b| a.0.total_cmp(&b.0));
        let step = best.map_or(span / 120.0, |(_, step)| step);

        self.byte_step = step;
        self.bytes = vec![Bytes::zeroed(); self.stages()];
        for (place, j) in TILE_ORDER.into_iter().enumerate() {
            let mut unspent = 128.0;
            for stage in (0..self.stages()).rev() {
                let bias = if stage == 0 { unspent } else { (reaches[stage][j] / step).round() };
                unspent -= bias;
                for (k, entry) in self.floats[stage].0.iter().enumerate() {
                    let byte = ((entry[j] / step).round() + bias) as u8;
                    self.bytes[stage].planes[place][k] = byte;
                    self.bytes[stage].entries[k][place] = byte;
                }
            }
        }
    }
}

/// Unpacks the index of each of `S` stages from one vector's `B` bytes.
#[inline(always)]
pub(crate) fn indices<const B: usize, const S: usize>(bytes: &[u8; B]) -> [usize; S] {
    let mut indices = [0; S];
    if B == S {
        for stage in 0..S {
            indices[stage] = bytes[stage].into();
        }
    } else {
        let mut word = 0;
        for (place, &byte) in bytes.iter().enumerate() {
            word |= usize::from(byte) << (8 * place);
        }
        for stage in 0..S {
            indices[stage] = word >> (6 * stage) & 63;
        }
    }
    indices
}

/// Calls `function::<B, S>(arguments)` with the index bytes and the stages of `books`' layout.
macro_rules! by_layout {
    ($books:expr, $function:ident($($argument:expr),*)) => {
        match $books.layout().expect("only these layouts are sent to integer kernels") {
            $crate::formats::codebooks::Layout::Vq2r => $function::<2, 2>($($argument),*),
            $crate::formats::codebooks::Layout::Vq3r => $function::<3, 3>($($argument),*),
            $crate::formats::codebooks::Layout::Vq4p => $function::<3, 4>($($argument),*),
        }
    };
}
pub(crate) use by_layout;
