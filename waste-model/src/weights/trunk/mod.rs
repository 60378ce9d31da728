//! The trunk: the matrices that every token needs. They are resident in RAM as far as they fit, and
//! the rest are streamed from disk on every pass.

mod check;
mod load;
mod split;
mod stream;

use std::ops::Range;
use std::sync::Arc;

use waste_io::AlignedBuf;
use waste_kernels::Matrix;

pub(crate) use self::check::not_finite;
pub(crate) use self::load::{TrunkLoader, padding_bytes};
pub(crate) use self::split::{Split, Splits, trunk_bytes};
pub(crate) use self::stream::{StreamedLayer, TrunkStream};
use crate::weights::formats::{StoredMatrix, TrunkFormat};

/// A matrix of the trunk, by its place in memory.
#[derive(Clone, Debug)]
pub(crate) struct Weight {
    pub name: Arc<str>,
    format: TrunkFormat,
    rows: usize,
    cols: usize,
    /// Whether `values` and `scales` lie in its layer's streamed window, and not in resident memory.
    is_streamed: bool,
    values: Range<usize>,
    scales: Range<usize>,
}

impl Weight {
    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }
}

/// Every resident matrix, in one allocation.
pub(crate) struct Trunk(AlignedBuf);

impl Trunk {
    /// The resident matrices, together with the streamed ones in the `window` that has just been read.
    pub fn with<'a>(&'a self, window: &'a [u8]) -> TrunkView<'a> {
        TrunkView { resident: &self.0, window }
    }

    pub fn matrix(&self, weight: &Weight) -> Matrix<'_> {
        self.with(&[]).matrix(weight)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn lock(&self) -> Result<(), waste_io::Error> {
        self.0.lock()
    }
}

/// The trunk's matrices that a layer can reach: the resident ones, and its own streamed ones.
#[derive(Clone, Copy)]
pub(crate) struct TrunkView<'a> {
    resident: &'a [u8],
    window: &'a [u8],
}

impl<'a> TrunkView<'a> {
    pub fn matrix(self, weight: &Weight) -> Matrix<'a> {
        let bytes = if weight.is_streamed { self.window } else { self.resident };
        let (values, scales) = (&bytes[weight.values.clone()], &bytes[weight.scales.clone()]);
        weight.format.view(StoredMatrix { rows: weight.rows, cols: weight.cols, values, scales })
    }
}
