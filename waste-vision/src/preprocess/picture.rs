//! An image that is ready for the tower.

use std::fmt;

use super::decode::decode;
use super::resize;
use crate::{Error, Preparation, Result};

/// What shows through a transparent image: squares of 8 pixels in two greys.
const CHESSBOARD: [f32; 2] = [255.0, 180.0];

/// An image that is upright, opaque, within its limit of patches and padded to whole tiles.
#[derive(Clone, PartialEq)]
pub struct Picture {
    size: [usize; 2],
    grid: [usize; 2],
    preparation: Preparation,
    /// The pixel values, ordered by patch, channel, row and column.
    samples: Vec<u8>,
}

impl Picture {
    /// Decodes a PNG, JPEG, GIF, BMP, TGA, PSD or WebP file. An animation gives its first frame.
    ///
    /// It uses at most `memory` bytes, including those of `file`. An image that would need more is
    /// refused from its header, before anything is allocated.
    pub fn decode(file: &[u8], preparation: &Preparation, memory: u64) -> Result<Self> {
        let patch = preparation.patch;
        let samples = |[across, down]: [usize; 2]| 3 * across * down * patch * patch;
        let pixels = decode(file, |size, decoding| {
            let shrinking = resize::bytes(size, preparation.fit(size));
            // Some decoders keep a copy of the file.
            let needed =
                decoding + shrinking + (2 * file.len() + samples(preparation.grid(size))) as u64;
            if needed > memory { Err(Error::Memory { needed, allowed: memory }) } else { Ok(()) }
        })?;
        let size = pixels.size();
        let (fitted, grid) = (preparation.fit(size), preparation.grid(size));
        let mut samples = vec![0; samples(grid)];
        for (y, row) in resize::resize(&pixels, fitted).chunks(fitted[0]).enumerate() {
            for (x, [colours @ .., alpha]) in row.iter().enumerate() {
                let (share, behind) = (f32::from(*alpha) / 255.0, CHESSBOARD[(x / 8 + y / 8) % 2]);
                let first = 3 * (y / patch * grid[0] + x / patch);
                for (plane, &colour) in (first..).zip(colours) {
                    let mixed = share * f32::from(colour) + (1.0 - share) * behind;
                    samples[(plane * patch + y % patch) * patch + x % patch] = mixed as u8;
                }
            }
        }
        Ok(Self { size, grid, preparation: preparation.clone(), samples })
    }

    /// The width and height of the upright image before it was shrunk.
    pub fn size(&self) -> [usize; 2] {
        self.size
    }

    /// The number of patches across and down.
    pub fn grid(&self) -> [usize; 2] {
        self.grid
    }

    /// The number of embeddings that it gives, each of which takes one position of the prompt.
    pub fn positions(&self) -> usize {
        self.grid[0] * self.grid[1] / 4
    }

    /// How it was prepared.
    pub fn preparation(&self) -> &Preparation {
        &self.preparation
    }

    /// Its values from 0 to 255: patches row by row, and in each its channels, rows and columns.
    pub fn samples(&self) -> &[u8] {
        &self.samples
    }

    /// The same values, normalised as the tower takes them.
    pub fn patches(&self) -> Vec<f32> {
        let mut patches = vec![0.0; self.samples.len()];
        self.normalize(0, &mut patches);
        patches
    }

    /// Fills `out` with patches from number `first` on.
    pub(crate) fn normalize(&self, first: usize, out: &mut [f32]) {
        let Preparation { patch, mean, deviation, .. } = self.preparation;
        let planes = self.samples[3 * first * patch * patch..].chunks(patch * patch);
        for (number, (out, plane)) in out.chunks_mut(patch * patch).zip(planes).enumerate() {
            for (out, &sample) in out.iter_mut().zip(plane) {
                *out = (f32::from(sample) / 255.0 - mean[number % 3]) / deviation[number % 3];
            }
        }
    }
}

impl fmt::Debug for Picture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Picture")
            .field("size", &self.size)
            .field("grid", &self.grid)
            .finish_non_exhaustive()
    }
}
