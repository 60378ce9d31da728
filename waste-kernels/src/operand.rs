//! Activations, prepared once for all the rows that will multiply them.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

use crate::backend::{Backend, dispatch};
use crate::buffer::{Floats, LINE};
use crate::codebooks::Codebooks;
use crate::matrix::{Code, Data, GROUP, Matrix, VECTOR};
use crate::quantize::{padded, to_group, to_lanes, to_segment};

/// Vector positions whose table entries share a scale. Their tables fit a 32 KiB cache.
pub(crate) const SEGMENT: usize = 16;
/// Runs of four columns in a [`Group`] that may exceed the range of the others.
pub(crate) const OUTLIERS: usize = 2;
/// An outlier's high byte counts `1 << HIGH_SHIFT` times as much as its low one.
pub(crate) const HIGH_SHIFT: u32 = 7;

/// The arithmetic of a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Method {
    /// Weights are widened to `f32`, and nothing is rounded.
    Exact,
    /// Each token meets the stored weights directly. The fastest for a token or two.
    Vector,
    /// Weights are expanded to int8 tile by tile, and multiply all tokens at once.
    Tile,
}

/// One cache line of a table.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Line(pub [u8; 64]);

/// 128 activations for [`Method::Vector`], as 16 lanes of eight int8 that share a scale.
///
/// Lane `l` is bytes `4l..4l + 4` of both halves. For Q8G the halves are the group's halves. For
/// 4-bit codes they are its even and its odd columns, so that weights need no shuffling.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Lanes {
    pub halves: [[i8; 64]; 2],
    pub scale: [f32; 16],
    /// Cancels the offset that makes the weights unsigned: `−offset · Σx` for each lane.
    pub bias: [i32; 16],
}

/// 128 activations for [`Method::Tile`], each eight of them in [tile order](crate::codebooks::TILE_ORDER).
///
/// A few activations are many times larger than the rest, and a scale that fitted them would blur
/// the others. So the largest runs get a second, high byte, which costs far less than finer scales.
///
/// The two bytes of each half of a run add up to at most ±128, so their products with unsigned bytes
/// add up within 16 bits. That spares AVX2 from moving the weights' signs over to them.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Group {
    /// By run of four columns.
    pub values: [[i8; 4]; GROUP / 4],
    /// The numbers of the largest runs, and their high bytes.
    pub outliers: [u32; OUTLIERS],
    pub high: [[i8; 4]; OUTLIERS],
    pub scale: f32,
    /// Cancels the offset of a panel's weights: `−128 · Σx`.
    pub bias: i32,
}

/// The products of up to [`SEGMENT`] input vectors with every codebook entry.
///
/// A product is `scale · (64 · high + low)`, less a constant. The stages' high bytes add up to at
/// most 255 and so do their low ones, so a kernel sums them as bytes.
pub(crate) struct Segment<'a> {
    pub vectors: Range<usize>,
    /// By vector, stage, plane (high, low) and run of 64 entries.
    pub planes: &'a [Line],
    pub scale: f32,
    /// The constants of all vectors and stages together.
    pub bias: i32,
}

/// The shape in which a matrix wants its input. Matrices with equal forms can share an operand.
#[derive(Clone, Copy, Debug)]
pub struct Form<'a> {
    pub(crate) kind: Kind,
    cols: usize,
    books: Option<&'a Codebooks>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Floats,
    Direct,
    Lanes(Code),
    Groups,
    /// With this many lines for each vector.
    Table(usize),
}

impl PartialEq for Form<'_> {
    fn eq(&self, other: &Self) -> bool {
        let address = |form: &Self| form.books.map(std::ptr::from_ref);
        (self.kind, self.cols, address(self)) == (other.kind, other.cols, address(other))
    }
}

impl<'a> Form<'a> {
    /// The form for `matrix`. A format that has no kernel for `method` is multiplied exactly.
    pub fn new(backend: Backend, method: Method, matrix: &Matrix<'a>) -> Self {
        let cols = matrix.cols();
        let kind = match (method, matrix.data) {
            (Method::Exact, _) | (_, Data::F32(_) | Data::Bf16(_)) => Kind::Floats,
            (_, Data::Rvq(m)) => return Self::for_books(backend, method, m.books, cols),
            (_, Data::Grouped(m)) => match (method, m.code) {
                (_, Code::Mx) if !cols.is_multiple_of(GROUP) => Kind::Floats,
                (_, Code::Q3 | Code::Q4 | Code::Q8) if m.group != GROUP => Kind::Floats,
                (Method::Tile, _) => Kind::Groups,
                (_, Code::Q3) => Kind::Floats,
                (_, code) => Kind::Lanes(code),
            },
        };
        Self { kind, cols, books: None }
    }

    fn for_books(backend: Backend, method: Method, books: &'a Codebooks, cols: usize) -> Self {
        let (kind, books) = match (method, books.layout()) {
            (_, None) => (Kind::Floats, None),
            (Method::Tile, _) => (Kind::Groups, None),
            _ if backend.has_tables() => {
                (Kind::Table(books.stages() * 2 * books.runs()), Some(books))
            }
            _ => (Kind::Direct, None),
        };
        Self { kind, cols, books }
    }

    /// The most bytes that one token of `cols` columns takes under `method`, in any format.
    pub fn max_bytes(method: Method, cols: usize, rvq: bool) -> usize {
        let table = if rvq && method == Method::Vector { Kind::Table(24) } else { Kind::Floats };
        4 * [Kind::Floats, Kind::Lanes(Code::Q8), table]
            .map(|k| k.floats(cols))
            .into_iter()
            .fold(0, usize::max)
    }

    /// The bytes that one token takes.
    pub fn bytes(&self) -> usize {
        4 * self.kind.floats(self.cols)
    }
}

impl Kind {
    /// The size of one token in floats, which is a whole number of cache lines.
    fn floats(self, cols: usize) -> usize {
        let bytes = match self {
            Self::Floats | Self::Direct => cols * 4,
            Self::Lanes(_) => cols.div_ceil(GROUP) * size_of::<Lanes>(),
            Self::Groups => cols.div_ceil(GROUP) * size_of::<Group>(),
            Self::Table(lines) => (cols / VECTOR).div_ceil(SEGMENT) * (1 + SEGMENT * lines) * 64,
        };
        bytes.div_ceil(64) * LINE
    }
}

/// Room for the prepared activations of some tokens.
#[derive(Debug)]
pub struct Operand {
    data: Floats,
    kind: Kind,
    cols: usize,
    stride: usize,
}

/// Some tokens of an [`Operand`].
#[derive(Clone, Copy, Debug)]
pub struct Tokens<'a> {
    operand: &'a Operand,
    picked: Option<&'a [u32]>,
}

impl Operand {
    /// Allocates room for `bytes` of prepared tokens. See [`Form::bytes`].
    pub fn new(bytes: usize) -> Self {
        Self { data: Floats::zeros(bytes / 4), kind: Kind::Floats, cols: 0, stride: 0 }
    }

    /// How many tokens of this form fit.
    pub fn capacity(&self, form: &Form) -> usize {
        self.data.len() * 4 / form.bytes()
    }

    /// Prepares `x` as token number `token`. All tokens in use must have the same form.
    pub fn set(&mut self, backend: Backend, form: &Form, token: usize, x: &[f32]) {
        assert_eq!(x.len(), form.cols);
        let (_, _, out) = self.pieces(form, token..token + 1, usize::MAX).next().expect("a token");
        prepare(backend, form, x, out);
    }

    /// Takes on `form`, and cuts the tokens into pieces of at most `segments` table segments that
    /// can be prepared apart: each a token, its columns, and the room for them.
    pub(crate) fn pieces(
        &mut self,
        form: &Form,
        tokens: Range<usize>,
        segments: usize,
    ) -> impl Iterator<Item = (usize, Range<usize>, &mut [f32])> + Send + use<'_> {
        let (cols, stride) = (form.cols, form.kind.floats(form.cols));
        (self.kind, self.cols, self.stride) = (form.kind, cols, stride);
        let width = match form.kind {
            Kind::Table(_) => cols.min(segments.saturating_mul(SEGMENT * VECTOR)),
            _ => cols,
        };
        let size = form.kind.floats(width);
        let rows = self.data[tokens.start * stride..tokens.end * stride].chunks_mut(stride);
        tokens.zip(rows).flat_map(move |(token, row)| {
            let starts = (0..cols).step_by(width).zip(row.chunks_mut(size));
            starts.map(move |(start, out)| (token, start..cols.min(start + width), out))
        })
    }

    /// The tokens from the first on.
    pub fn all(&self) -> Tokens<'_> {
        Tokens { operand: self, picked: None }
    }

    /// The tokens with these numbers, in this order.
    pub fn pick<'a>(&'a self, tokens: &'a [u32]) -> Tokens<'a> {
        Tokens { operand: self, picked: Some(tokens) }
    }
}

impl<'a> Tokens<'a> {
    #[inline(always)]
    pub(crate) fn shape(&self) -> (Kind, usize) {
        (self.operand.kind, self.operand.cols)
    }

    /// One token, as the first `len` values of its form's type.
    #[inline(always)]
    pub(crate) fn get<T: Pod>(&self, token: usize, len: usize) -> &'a [T] {
        cast_slice(&self.floats(token)[..len * size_of::<T>() / 4])
    }

    /// One token's whole room. Floats are padded with zeros to fill it.
    #[inline(always)]
    pub(crate) fn floats(&self, token: usize) -> &'a [f32] {
        let token = self.picked.map_or(token, |picked| picked[token] as usize);
        &self.operand.data[token * self.operand.stride..][..self.operand.stride]
    }

    /// One token's table, which has `lines` lines for each vector.
    #[inline(always)]
    pub(crate) fn segments(&self, token: usize, lines: usize) -> impl Iterator<Item = Segment<'a>> {
        let all = self.operand.cols / VECTOR;
        let segments = self.floats(token).chunks((1 + SEGMENT * lines) * LINE);
        (0..all).step_by(SEGMENT).zip(segments).map(move |(first, floats)| {
            let vectors = first..all.min(first + SEGMENT);
            let planes = &cast_slice(&floats[LINE..])[..vectors.len() * lines];
            Segment { vectors, planes, scale: floats[0], bias: floats[1] as i32 }
        })
    }
}

/// Writes the prepared form of `x`, which is a token or a run of its table segments.
pub(crate) fn prepare(backend: Backend, form: &Form, x: &[f32], out: &mut [f32]) {
    let room = &mut [0.0; GROUP];
    dispatch!(backend, |isa| match form.kind {
        Kind::Floats | Kind::Direct => {
            out[..x.len()].copy_from_slice(x);
            out[x.len()..].fill(0.0);
        }
        Kind::Lanes(code) => {
            for (x, lanes) in x.chunks(GROUP).zip(cast_slice_mut(out)) {
                to_lanes(isa, code, padded(x, room), lanes);
            }
        }
        Kind::Groups => {
            let floats = x.len().div_ceil(GROUP) * size_of::<Group>() / 4;
            for (x, group) in x.chunks(GROUP).zip(cast_slice_mut(&mut out[..floats])) {
                to_group(isa, padded(x, room), group);
            }
        }
        Kind::Table(lines) => {
            let books = form.books.expect("a table's form holds its codebooks");
            let segments = out.chunks_mut((1 + SEGMENT * lines) * LINE);
            for (x, out) in x.chunks(SEGMENT * VECTOR).zip(segments) {
                to_segment(isa, books, padded(x, room), x.len() / VECTOR, out);
            }
        }
    });
}
