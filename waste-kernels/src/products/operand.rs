//! Activations, prepared once for all the rows that will multiply them.

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::quantize::{padded, to_group, to_lanes, to_segment};
use super::{by_format, trellis};
use crate::backends::layouts::{Group, Lanes, SEGMENT, Segment, TrellisLanes};
use crate::backends::{Backend, dispatch};
use crate::formats::codebooks::Codebooks;
use crate::formats::trellis::CHUNK;
use crate::formats::{Code, GROUP, Matrix, VECTOR};
use crate::memory::{Floats, LINE};

/// The arithmetic of a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Method {
    /// Weights are widened to `f32`, and nothing is rounded.
    Exact,
    /// Each token is multiplied by the weights as they are stored. It is the fastest method for one
    /// or two tokens.
    Vector,
    /// Weights are expanded to int8 tile by tile, and multiply all tokens at once.
    Tile,
}

/// The layout in which a matrix takes its input. Matrices with equal forms can share an
/// [`Operand`].
#[derive(Clone, Copy, Debug)]
pub struct Form<'a> {
    pub(crate) kind: OperandKind,
    cols: usize,
    books: Option<&'a Codebooks>,
    /// If the input is rotated, the f16 factors of its columns. There are none if all are 1.
    rotation: Option<&'a [[u8; 2]]>,
}

/// The layouts of a prepared token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OperandKind {
    /// Plain floats, for an exact product.
    Floats,
    /// Plain floats, which multiply RVQ codebook entries on a back end without tables.
    Direct,
    /// [`Lanes`], in the order that suits weights of this code.
    Lanes(Code),
    /// [`TrellisLanes`], which multiply trellis codes.
    TrellisLanes,
    /// [`Group`]s, for the int8 tile.
    Groups,
    /// An RVQ lookup table, with this many cache lines for each input vector.
    Table(usize),
}

impl PartialEq for Form<'_> {
    fn eq(&self, other: &Self) -> bool {
        let address = |form: &Self| form.books.map(std::ptr::from_ref);
        (self.kind, self.cols, address(self), self.rotation)
            == (other.kind, other.cols, address(other), other.rotation)
    }
}

impl<'a> Form<'a> {
    /// The form for `matrix`. A format that has no kernel for `method` is multiplied exactly.
    pub fn new(backend: Backend, method: Method, matrix: &Matrix<'a>) -> Self {
        by_format::form(backend, method, matrix)
    }

    /// A form that does not depend on any codebooks.
    pub(super) fn of_kind(kind: OperandKind, cols: usize) -> Self {
        Self { kind, cols, books: None, rotation: None }
    }

    /// The form of an input that is multiplied by `column_scales`, if there are any, and then rotated.
    pub(super) fn rotated(kind: OperandKind, cols: usize, column_scales: &'a [[u8; 2]]) -> Self {
        Self { kind, cols, books: None, rotation: Some(column_scales) }
    }

    /// The form of a lookup table, which holds the input's products with the entries of `books`.
    pub(super) fn table(books: &'a Codebooks, cols: usize) -> Self {
        let kind = OperandKind::Table(books.stages() * 2 * books.runs());
        Self { kind, cols, books: Some(books), rotation: None }
    }

    /// The most bytes that one token of `cols` columns takes under `method`. `rvq` says whether the
    /// matrix may be an RVQ one, whose lookup tables are far larger than any other form.
    pub fn max_bytes(method: Method, cols: usize, rvq: bool) -> usize {
        let table = if rvq && method == Method::Vector {
            OperandKind::Table(24)
        } else {
            OperandKind::Floats
        };
        4 * [OperandKind::Floats, OperandKind::Lanes(Code::Q8), OperandKind::TrellisLanes, table]
            .map(|k| k.floats(cols))
            .into_iter()
            .fold(0, usize::max)
    }

    /// The bytes that one token takes.
    pub fn bytes(&self) -> usize {
        4 * self.kind.floats(self.cols)
    }
}

impl OperandKind {
    /// The size of one token in floats, which is a whole number of cache lines.
    fn floats(self, cols: usize) -> usize {
        let bytes = match self {
            Self::Floats | Self::Direct => cols.next_multiple_of(CHUNK) * 4,
            Self::TrellisLanes => cols.div_ceil(TrellisLanes::COLS) * size_of::<TrellisLanes>(),
            Self::Lanes(_) => cols.div_ceil(GROUP) * size_of::<Lanes>(),
            Self::Groups => cols.div_ceil(GROUP) * size_of::<Group>(),
            Self::Table(lines) => (cols / VECTOR).div_ceil(SEGMENT) * (1 + SEGMENT * lines) * 64,
        };
        bytes.div_ceil(64) * LINE
    }
}

/// A buffer for tokens that have been prepared as the input of a product.
#[derive(Debug)]
pub struct Operand {
    data: Floats,
    kind: OperandKind,
    cols: usize,
    stride: usize,
}

/// A part of an [`Operand`] that one thread can prepare by itself.
pub(crate) struct PrepareTask<'a> {
    pub token: usize,
    /// The columns of the token that this task covers.
    pub cols: Range<usize>,
    /// Where their prepared form goes.
    pub out: &'a mut [f32],
}

/// Some tokens of an [`Operand`].
#[derive(Clone, Copy, Debug)]
pub struct Tokens<'a> {
    operand: &'a Operand,
    picked: Option<&'a [u32]>,
    /// How many of the selected tokens are left out at the start.
    skipped: usize,
}

impl Operand {
    /// Allocates room for `bytes` of prepared tokens. See [`Form::bytes`].
    pub fn new(bytes: usize) -> Self {
        Self { data: Floats::zeros(bytes / 4), kind: OperandKind::Floats, cols: 0, stride: 0 }
    }

    /// How many tokens of this form fit.
    pub fn capacity(&self, form: &Form) -> usize {
        self.data.len() * 4 / form.bytes()
    }

    /// Prepares `x` as token number `token`. All tokens in use must have the same form.
    pub fn set(&mut self, backend: Backend, form: &Form, token: usize, x: &[f32]) {
        assert_eq!(x.len(), form.cols);
        let task = self.prepare_tasks(form, token..token + 1, usize::MAX).next().expect("a token");
        prepare(backend, form, x, task.out);
    }

    /// Sets the operand's form, and cuts the preparation of `tokens` into independent tasks. A task
    /// covers a whole token, or at most `segments` segments of its lookup table.
    pub(crate) fn prepare_tasks(
        &mut self,
        form: &Form,
        tokens: Range<usize>,
        segments: usize,
    ) -> impl Iterator<Item = PrepareTask<'_>> + Send + use<'_> {
        let (cols, stride) = (form.cols, form.kind.floats(form.cols));
        (self.kind, self.cols, self.stride) = (form.kind, cols, stride);
        let width = match form.kind {
            OperandKind::Table(_) => cols.min(segments.saturating_mul(SEGMENT * VECTOR)),
            _ => cols,
        };
        let size = form.kind.floats(width);
        let rows = self.data[tokens.start * stride..tokens.end * stride].chunks_mut(stride);
        tokens.zip(rows).flat_map(move |(token, row)| {
            let starts = (0..cols).step_by(width).zip(row.chunks_mut(size));
            starts.map(move |(start, out)| PrepareTask {
                token,
                cols: start..cols.min(start + width),
                out,
            })
        })
    }

    /// Selects every token, in order.
    pub fn all(&self) -> Tokens<'_> {
        Tokens { operand: self, picked: None, skipped: 0 }
    }

    /// Selects the tokens with these numbers, in this order.
    pub fn pick<'a>(&'a self, tokens: &'a [u32]) -> Tokens<'a> {
        Tokens { operand: self, picked: Some(tokens), skipped: 0 }
    }
}

impl<'a> Tokens<'a> {
    /// Leaves out the first `count` tokens.
    pub(crate) fn skip(self, count: usize) -> Self {
        Self { skipped: self.skipped + count, ..self }
    }

    pub(crate) fn is_for_tiles(&self) -> bool {
        self.operand.kind == OperandKind::Groups
    }

    #[inline(always)]
    pub(crate) fn shape(&self) -> (OperandKind, usize) {
        (self.operand.kind, self.operand.cols)
    }

    /// One token, as the first `len` values of its form's type.
    #[inline(always)]
    pub(crate) fn get<T: Pod>(&self, token: usize, len: usize) -> &'a [T] {
        cast_slice(&self.floats(token)[..len * size_of::<T>() / 4])
    }

    /// The whole buffer of one token. Floats are padded with zeros to fill it.
    #[inline(always)]
    pub(crate) fn floats(&self, token: usize) -> &'a [f32] {
        let token = self.skipped + token;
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
    if let Some(column_scales) = form.rotation {
        return dispatch!(backend, |isa| trellis::prepare(isa, form.kind, column_scales, x, out));
    }
    let scratch = &mut [0.0; GROUP];
    dispatch!(backend, |isa| match form.kind {
        OperandKind::TrellisLanes => unreachable!("trellis codes take a rotated input"),
        OperandKind::Floats | OperandKind::Direct => {
            out[..x.len()].copy_from_slice(x);
            out[x.len()..].fill(0.0);
        }
        OperandKind::Lanes(code) => {
            for (x, lanes) in x.chunks(GROUP).zip(cast_slice_mut(out)) {
                to_lanes(isa, code, padded(x, scratch), lanes);
            }
        }
        OperandKind::Groups => {
            let floats = x.len().div_ceil(GROUP) * size_of::<Group>() / 4;
            for (x, group) in x.chunks(GROUP).zip(cast_slice_mut(&mut out[..floats])) {
                to_group(isa, padded(x, scratch), group);
            }
        }
        OperandKind::Table(lines) => {
            let books = form.books.expect("a table's form holds its codebooks");
            let segments = out.chunks_mut((1 + SEGMENT * lines) * LINE);
            for (x, out) in x.chunks(SEGMENT * VECTOR).zip(segments) {
                to_segment(isa, books, padded(x, scratch), x.len() / VECTOR, out);
            }
        }
    });
}
