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

#[cfg(test)]
mod tests {
    use waste_format::Storage;
    use waste_format::synth::{self, Shape};
    use waste_kernels::{Backend, Layout, Sizes};

    use super::*;

    #[test]
    fn a_matrix_in_pieces_gives_the_bits_of_the_whole() {
        let mut engine = Engine::new(Backend::best(), 1, Sizes::for_columns(128), |_| {}).unwrap();
        let (mut config, tokens) = (Shape::Tiny.config(), PIECE_TOKENS + 3);
        config["intermediate_size"] = 600.into();
        let x = Vec::from_iter((0..tokens * 128).map(|i| (i as f32).sin()));
        for storage in [Storage::T4, Storage::Q3G, Storage::Bf16] {
            let (dir, settings) =
                (tempfile::tempdir().unwrap(), Shape::Tiny.settings().with_trunk(storage));
            let container = synth::write(&dir, &config, &settings, 1).unwrap();
            let entry =
                container.manifest().trunk().iter().find(|entry| entry.rows == 600).unwrap();
            let file = DirectFile::open(container.trunk_path(), Access::Buffered).unwrap();
            let [whole, pieced] = [entry.rows, Layout::BAND_ROWS].map(|height| {
                let mut out = vec![f32::NAN; tokens * entry.rows];
                let multiply =
                    |piece| multiply_piece(&mut engine, Method::Tile, &piece, &x, &mut out);
                pieces::read_by_height(&file, entry, height, multiply).unwrap();
                out
            });
            assert!(entry.storage == storage && whole == pieced, "{storage:?}");
        }
    }
}
