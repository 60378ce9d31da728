//! The tokens that pass through the layers together, and the means of multiplying them.

use std::ops::Range;

use waste_kernels::{Engine, Method};

use crate::layers::State;
use crate::profile::{Clock, Phase};
use crate::scratch::FEW;
use crate::trunk::{Weight, Weights};
use crate::{Precision, Segment};

/// A run of one segment's tokens in a batch.
#[derive(Clone, Debug)]
pub(crate) struct Piece {
    pub segment: usize,
    /// The tokens of the segment.
    pub tokens: Range<usize>,
    /// Their rows in the batch.
    pub rows: Range<usize>,
}

/// Moves `pieces` on to the next `limit` tokens of `segments`. False when none are left.
pub(crate) fn next_batch(pieces: &mut Vec<Piece>, segments: &[Segment], limit: usize) -> bool {
    let (first, mut start) = pieces.last().map_or((0, 0), |last| (last.segment, last.tokens.end));
    let mut rows = 0;
    pieces.clear();
    for (segment, Segment { tokens, .. }) in segments.iter().enumerate().skip(first) {
        let count = (tokens.len() - start).min(limit - rows);
        if count > 0 {
            pieces.push(Piece { segment, tokens: start..start + count, rows: rows..rows + count });
        }
        (rows, start) = (rows + count, 0);
    }
    rows > 0
}

/// Pieces of segments, one after another.
pub(crate) struct Batch<'a, 's> {
    pub segments: &'a mut [Segment<'s>],
    pub pieces: &'a [Piece],
    /// In place of segments: the state that each piece starts anew in.
    pub blank: Option<&'a mut State>,
}

impl<'a> Batch<'a, '_> {
    pub fn tokens(&self) -> usize {
        self.pieces.last().map_or(0, |piece| piece.rows.end)
    }

    /// For each row, its segment and its token's place in that segment.
    pub fn rows(&self) -> impl Iterator<Item = (usize, usize)> + Send + use<'a> {
        self.pieces
            .iter()
            .flat_map(|piece| piece.tokens.clone().map(|token| (piece.segment, token)))
    }

    /// The position in its session of a segment's token.
    pub fn position(&self, segment: usize, token: usize) -> usize {
        self.segments[segment].session.tokens().len() + token
    }

    /// Replaces the rows of `x` that belong to images.
    pub fn place_images(&self, x: &mut [f32]) {
        for ((number, token), row) in self.rows().zip(x.chunks_mut(x.len() / self.tokens())) {
            let Segment { session, tokens, .. } = &self.segments[number];
            if let Some(embedding) = session.image_row(self.position(number, token), tokens[token])
            {
                row.copy_from_slice(embedding);
            }
        }
    }

    /// If the batch is a draft, adds these to its tape.
    pub fn record(&mut self, parts: &[&[f32]]) {
        for tape in self.segments.iter_mut().filter_map(|segment| segment.tape.as_mut()) {
            for part in parts {
                tape.split_off_mut(..part.len()).expect("in `tape_floats`").copy_from_slice(part);
            }
        }
    }

    /// Calls `work` with each piece's rows and its session's state in `layer`.
    pub fn for_states(&mut self, layer: usize, mut work: impl FnMut(Range<usize>, &mut State)) {
        for piece in self.pieces {
            if let Some(blank) = &mut self.blank {
                blank.clear();
                work(piece.rows.clone(), blank);
            } else {
                let first = self.position(piece.segment, piece.tokens.start);
                let session = &mut self.segments[piece.segment].session;
                session.advance(layer, first, piece.rows.clone(), &mut work);
            }
        }
    }
}

/// Chooses each product's method. See [`FEW`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arithmetic {
    Exact,
    /// For a draft, each of whose tokens has to come out as if it ran alone.
    Single,
    Few,
    Many,
}

impl Arithmetic {
    /// Above this many tokens, expanding a matrix once is faster than visiting it for each.
    pub const VECTOR_TOKENS: usize = 2;

    pub fn new(precision: Precision, tokens: usize) -> Self {
        match precision {
            Precision::Exact => Self::Exact,
            Precision::Fast if tokens <= FEW => Self::Few,
            Precision::Fast => Self::Many,
        }
    }

    /// The method for a matrix that `tokens` tokens multiply.
    pub fn method(self, tokens: usize) -> Method {
        match self {
            Self::Exact => Method::Exact,
            Self::Single => Method::Vector,
            Self::Few if tokens <= Self::VECTOR_TOKENS => Method::Vector,
            Self::Few | Self::Many => Method::Tile,
        }
    }
}

/// What every layer computes with.
pub(crate) struct Context<'a> {
    pub engine: &'a mut Engine,
    pub clock: &'a mut Clock,
    pub trunk: Weights<'a>,
    pub arithmetic: Arithmetic,
    /// The rows of the batch.
    pub tokens: usize,
    pub watch: Option<Watch<'a>>,
}

/// Is shown the names of some trunk matrices, and the rows that they are about to multiply.
pub(crate) type Watch<'a> = &'a mut dyn FnMut(&[&str], &[f32]);

impl<'a> Context<'a> {
    pub fn new(
        engine: &'a mut Engine,
        clock: &'a mut Clock,
        trunk: Weights<'a>,
        arithmetic: Arithmetic,
        tokens: usize,
    ) -> Self {
        Self { engine, clock, trunk, arithmetic, tokens, watch: None }
    }

    pub fn method(&self) -> Method {
        self.arithmetic.method(self.tokens)
    }

    /// The method for an expert that `tokens` tokens chose.
    pub fn expert_method(&self, tokens: usize) -> Method {
        match self.arithmetic.method(tokens) {
            method if self.arithmetic == Arithmetic::Single => method,
            Method::Vector if tokens > 1 && !self.engine.backend().has_tables() => Method::Tile,
            method => method,
        }
    }

    /// Multiplies every row of `x` by each weight.
    pub fn project<const N: usize>(&mut self, x: &[f32], products: [(&Weight, &mut [f32]); N]) {
        if let Some(watch) = &mut self.watch {
            watch(&products.each_ref().map(|(weight, _)| &*weight.name), x);
        }
        self.multiply(Phase::Trunk, self.method(), x, products);
    }

    pub fn multiply<const N: usize>(
        &mut self,
        phase: Phase,
        method: Method,
        x: &[f32],
        products: [(&Weight, &mut [f32]); N],
    ) {
        self.clock.lap(Phase::Other);
        let products = products.map(|(weight, out)| (self.trunk.matrix(weight), out));
        for (matrix, _) in &products {
            self.clock.count_product(phase, matrix, x.len() / matrix.cols());
        }
        self.engine.matmul(method, x, products);
        self.clock.lap(phase);
    }

    /// Normalises the first `weight.len()` floats of each row of `x`.
    pub fn normalize(&mut self, x: &mut [f32], weight: &[f32], epsilon: f32) {
        let backend = self.engine.backend();
        self.engine.for_rows(x, x.len() / self.tokens, |_, row| {
            backend.rms_norm(&mut row[..weight.len()], weight, epsilon);
        });
    }

    /// Calls `work` on each row of `x` with the same row of `other`.
    pub fn zip_rows(
        &mut self,
        x: &mut [f32],
        other: &[f32],
        work: impl Fn(&mut [f32], &[f32]) + Sync,
    ) {
        let cols = x.len() / self.tokens;
        self.engine.for_rows(x, cols, |row, x| work(x, &other[row * cols..][..cols]));
    }

    /// `x += factor · other`
    pub fn add(&mut self, x: &mut [f32], factor: f32, other: &[f32]) {
        let backend = self.engine.backend();
        self.zip_rows(x, other, |x, other| backend.add_scaled(x, factor, other));
    }
}
