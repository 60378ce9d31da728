//! The calibration text's activations between two layers.
//!
//! They are kept in the output folder, so that memory holds only one batch of them. Their file also
//! shows that all layers before it are finished.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use crate::{Error, Result};

/// The name of the file with the activations that enter `layer`.
pub(crate) fn activations_file(layer: usize) -> String {
    format!("activations-L{layer}.bin")
}

/// Reads such a file batch by batch.
pub(crate) struct ActivationReader {
    path: PathBuf,
    file: File,
}

impl ActivationReader {
    pub fn open(path: PathBuf) -> Result<Self> {
        Ok(Self { file: File::open(&path).map_err(Error::io(&path))?, path })
    }

    pub fn next(&mut self, floats: usize) -> Result<Vec<f32>> {
        let mut stream = vec![0.0; floats];
        let read = self.file.read_exact(bytemuck::cast_slice_mut(&mut stream));
        read.map_err(Error::io(&self.path)).map(|()| stream)
    }
}
