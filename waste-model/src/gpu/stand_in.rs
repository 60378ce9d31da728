//! The CPU in place of a GPU that has failed.

use std::path::Path;

use waste_format::TrunkEntry;
use waste_io::{Access, DirectFile};
use waste_kernels::{Engine, Method};

use crate::Result;
use crate::weights::trunk::pieces::{self, Piece};

/// The tokens that the CPU multiplies by a piece of a matrix at a time.
const PIECE_TOKENS: usize = 128;

/// Multiplies the matrices that a failed GPU held, which it reads from the container again.
pub(super) struct StandIn {
    /// It is read through the page cache, where the system keeps whatever the budget has no room for.
    file: DirectFile,
    /// Each matrix, with its pieces if they have been read and kept.
    matrices: Vec<(TrunkEntry, Vec<Piece>)>,
    /// The part of the budget that may still hold matrices.
    pub spare_bytes: u64,
    /// The error of a read that has failed in the present pass.
    pub outcome: Result<()>,
}

impl StandIn {
    pub fn new(trunk: &Path, entries: Vec<&TrunkEntry>, spare_bytes: u64) -> Result<Self> {
        let matrices = entries.into_iter().map(|entry| (entry.clone(), Vec::new())).collect();
        Ok(Self {
            file: DirectFile::open(trunk, Access::Buffered)?,
            matrices,
            spare_bytes,
            outcome: Ok(()),
        })
    }

    /// Multiplies every row of `x` by the matrix of that number.
    pub fn multiply(
        &mut self,
        engine: &mut Engine,
        number: usize,
        method: Method,
        x: &[f32],
        out: &mut [f32],
    ) {
        let (entry, kept) = &mut self.matrices[number];
        let mut multiply = |piece: &Piece| multiply_piece(engine, method, piece, x, out);
        if !kept.is_empty() {
            return kept.iter().for_each(multiply);
        }
        let (keeps, mut read) = (entry.bytes() <= self.spare_bytes, Vec::new());
        let outcome = pieces::read(&self.file, entry, |piece| {
            multiply(&piece);
            read.extend(keeps.then_some(piece));
        });
        match outcome {
            Ok(()) if keeps => (*kept, self.spare_bytes) = (read, self.spare_bytes - entry.bytes()),
            Ok(()) => {}
            Err(error) => {
                out.fill(0.0);
                self.outcome = Err(error);
            }
        }
    }
}

/// Writes the outputs of one piece of a matrix to their columns of `out`.
fn multiply_piece(engine: &mut Engine, method: Method, piece: &Piece, x: &[f32], out: &mut [f32]) {
    let matrix = piece.matrix();
    let (rows, width) = (matrix.rows(), out.len() / (x.len() / matrix.cols()));
    for (x, out) in x.chunks(PIECE_TOKENS * matrix.cols()).zip(out.chunks_mut(PIECE_TOKENS * width))
    {
        let mut part = vec![0.0; out.len() / width * rows];
        engine.matmul(method, x, [(matrix, &mut part)]);
        for (out, part) in out.chunks_mut(width).zip(part.chunks(rows)) {
            out[piece.first_row..][..rows].copy_from_slice(part);
        }
    }
}
