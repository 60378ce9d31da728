//! The hashes by which every prefix of a sequence is looked up.

use sha2::{Digest, Sha256};
use waste_vision::{Picture, Preparation};

/// A hash of the weights, the precision and every input up to one position.
pub(super) type PrefixHash = [u8; 16];

pub(super) fn hash(parts: &[&[u8]]) -> PrefixHash {
    let digest = parts.iter().fold(Sha256::new(), Sha256::chain_update).finalize();
    *digest.first_chunk().expect("a digest has 32 bytes")
}

/// A sequence of tokens as [`Prefixes`](crate::Prefixes) looks it up.
#[derive(Clone, Debug)]
pub struct PrefixKey {
    seed: PrefixHash,
    tower: [u32; 4],
    tokens: Vec<u32>,
    /// For each token, the hash of that token and of the previous token's hash.
    pub(super) hashes: Vec<PrefixHash>,
}

impl PrefixKey {
    pub(super) fn new(seed: PrefixHash, tower: [u32; 4]) -> Self {
        Self { seed, tower, tokens: Vec::new(), hashes: Vec::new() }
    }

    /// Appends tokens.
    pub fn extend(&mut self, tokens: &[u32]) {
        self.extend_with(tokens, &[]);
    }

    /// Appends the placeholders of an image, which match only those of the same image.
    pub fn extend_image(&mut self, placeholders: &[u32], picture: &Picture) {
        let Preparation { mean, deviation, .. } = *picture.preparation();
        let grid = picture.grid().map(|patches| patches as u32);
        let digest = Sha256::new_with_prefix(bytemuck::bytes_of(&grid))
            .chain_update(bytemuck::bytes_of(&[mean, deviation]))
            .chain_update(bytemuck::bytes_of(&self.tower))
            .chain_update(picture.samples());
        self.extend_with(placeholders, &digest.finalize());
    }

    fn extend_with(&mut self, tokens: &[u32], content: &[u8]) {
        for token in tokens {
            let before = self.digest(self.hashes.len());
            self.hashes.push(hash(&[&before, &token.to_le_bytes(), content]));
        }
        self.tokens.extend_from_slice(tokens);
    }

    /// Every token so far.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The key of the first `len` tokens.
    ///
    /// # Panics
    ///
    /// If there are fewer.
    #[must_use]
    pub fn prefix(&self, len: usize) -> Self {
        Self { tokens: self.tokens[..len].into(), hashes: self.hashes[..len].into(), ..*self }
    }

    /// A hash that stands for the first `len` tokens.
    ///
    /// # Panics
    ///
    /// If there are fewer.
    pub fn digest(&self, len: usize) -> [u8; 16] {
        *self.hashes[..len].last().unwrap_or(&self.seed)
    }

    /// The length of the prefix that this shares with `other`.
    pub fn common(&self, other: &Self) -> usize {
        self.matching(0, &other.hashes)
    }

    /// How many of `hashes`, which begin at position `start`, are this key's.
    pub(super) fn matching(&self, start: usize, hashes: &[PrefixHash]) -> usize {
        let own = self.hashes.get(start..).unwrap_or_default();
        own.iter().zip(hashes).take_while(|(own, other)| own == other).count()
    }
}
