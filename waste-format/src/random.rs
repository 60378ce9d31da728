//! Seeded random numbers for synthetic weights, made at about the speed of a disk.

use half::{bf16, f16};
use rand_xoshiro::SplitMix64;
use rand_xoshiro::rand_core::{Rng, SeedableRng};

/// A seeded generator of weights. It uses no function of the system's maths library, so a seed gives
/// the same bytes everywhere.
pub(crate) struct Random(SplitMix64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(SplitMix64::seed_from_u64(seed))
    }

    pub fn bits(&mut self) -> u64 {
        self.0.next_u64()
    }

    pub fn fill(&mut self, bytes: &mut [u8]) {
        let (words, rest) = bytes.as_chunks_mut();
        words.fill_with(|| self.bits().to_le_bytes());
        rest.copy_from_slice(&self.bits().to_le_bytes()[..rest.len()]);
    }

    /// Bell-shaped, with mean 0 and variance 1: the sum of four uniform numbers.
    pub fn bell(&mut self) -> f32 {
        let bits = self.bits();
        let sum = (bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48);
        (sum as f32 - 131_070.0) / 37_837.0
    }

    pub fn fill_bf16(&mut self, bytes: &mut [u8], mean: f32, std: f32) {
        bytes
            .as_chunks_mut()
            .0
            .fill_with(|| bf16::from_f32(mean + std * self.bell()).to_le_bytes());
    }

    /// Fills `bytes` with f16 values near `size`.
    pub fn fill_scales(&mut self, bytes: &mut [u8], size: f32) {
        let mut scale = || f16::from_f32(size * (1.0 + 0.1 * self.bell())).to_le_bytes();
        bytes.as_chunks_mut().0.fill_with(&mut scale);
    }
}
