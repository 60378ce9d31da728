//! The random numbers behind a sampled token.

use std::hash::{BuildHasher, RandomState};

/// The C engine's linear congruential generator, so that a seed gives the same tokens in both engines.
#[derive(Clone, Debug)]
pub(super) struct Random(u64);

impl Random {
    pub fn new(seed: Option<u64>) -> Self {
        match seed.unwrap_or_else(|| RandomState::new().hash_one(0)) {
            0 => Self(0x853c_49e6_748f_ea9b),
            seed => Self(seed),
        }
    }

    /// The next number in `[0, 1)`.
    pub fn fraction(&mut self) -> f64 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 11) as f64 / (1u64 << 53) as f64
    }
}
