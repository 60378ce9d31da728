//! The trunk: the matrices that every token needs. They are resident in RAM or on a GPU as far as they
//! fit, and the rest are streamed from disk on every pass.

mod check;
mod load;
#[cfg(feature = "gpu")]
pub(crate) mod pieces;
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
    pub home: Home,
    values: Range<usize>,
    scales: Range<usize>,
}

/// Where the bytes of a [`Weight`] are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Home {
    Resident,
    /// In its layer's streamed window.
    Window,
    /// On the GPU, by its number among the matrices there.
    Gpu(usize),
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
    /// # Panics
    /// If the matrix is on the GPU. One that a block views for itself has to be among its
    /// [`viewed_matrices`](crate::network::Architecture::viewed_matrices).
    pub fn matrix(self, weight: &Weight) -> Matrix<'a> {
        let bytes = match weight.home {
            Home::Resident => self.resident,
            Home::Window => self.window,
            Home::Gpu(_) => panic!("{} is on the GPU", weight.name),
        };
        let (values, scales) = (&bytes[weight.values.clone()], &bytes[weight.scales.clone()]);
        weight.format.view(StoredMatrix { rows: weight.rows, cols: weight.cols, values, scales })
    }
}
