//! The matrices that every token needs, in RAM or on their way from disk.

mod check;
mod load;
mod split;
mod stream;

use std::ops::Range;
use std::sync::Arc;

use waste_format::Storage;
use waste_io::AlignedBuf;
use waste_kernels::Matrix;

pub(crate) use self::check::not_finite;
pub(crate) use self::load::Binder;
pub(crate) use self::split::{Split, Splits, trunk_bytes};
pub(crate) use self::stream::{Feed, Streamed};
use crate::supported::refused;

/// A matrix of the trunk, by its place in memory.
#[derive(Clone, Debug)]
pub(crate) struct Weight {
    pub name: Arc<str>,
    storage: Storage,
    shape: [usize; 2],
    group: usize,
    /// Whether these are places in its layer's window instead.
    is_streamed: bool,
    values: Range<usize>,
    scales: Range<usize>,
}

impl Weight {
    pub fn rows(&self) -> usize {
        self.shape[0]
    }

    pub fn cols(&self) -> usize {
        self.shape[1]
    }
}

/// Views stored bytes as a matrix. F32 values must be aligned.
pub(crate) fn view<'a>(
    storage: Storage,
    [rows, cols]: [usize; 2],
    group: usize,
    values: &'a [u8],
    scales: &'a [u8],
) -> Matrix<'a> {
    match storage {
        Storage::F32 => Matrix::f32(rows, cols, bytemuck::cast_slice(values)),
        Storage::Bf16 => Matrix::bf16(rows, cols, values),
        Storage::Q3G | Storage::Q4G | Storage::Q8G => {
            Matrix::grouped([rows, cols], storage.bits() as u32, group, values, scales)
        }
        other => refused(&other),
    }
}

/// Every resident matrix, in one allocation.
pub(crate) struct Trunk(AlignedBuf);

impl Trunk {
    /// These matrices, and those of the layer whose `window` has just been read.
    pub fn with<'a>(&'a self, window: &'a [u8]) -> Weights<'a> {
        Weights { resident: &self.0, window }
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

/// The matrices that a layer can reach.
#[derive(Clone, Copy)]
pub(crate) struct Weights<'a> {
    resident: &'a [u8],
    window: &'a [u8],
}

impl<'a> Weights<'a> {
    pub fn matrix(self, weight: &Weight) -> Matrix<'a> {
        let bytes = if weight.is_streamed { self.window } else { self.resident };
        let (values, scales) = (&bytes[weight.values.clone()], &bytes[weight.scales.clone()]);
        view(weight.storage, weight.shape, weight.group, values, scales)
    }
}
