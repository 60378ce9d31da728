//! Byte-pair merging of one piece of text, in `O(n log n)` time and 12 bytes of memory per byte.

use hashbrown::HashMap;

use crate::text::vocab::Vocab;
use crate::{Error, Result};

/// The longest piece in bytes, which bounds the memory of a merge.
pub(crate) const MAX_PIECE: usize = 1 << 20;

/// The rank of a pair that does not merge.
const NEVER: u32 = u32::MAX;

/// The rule for which neighbouring tokens merge. The pair with the lowest rank merges first.
pub(crate) enum Merges {
    /// In tiktoken, two tokens merge if their concatenation is a token, whose id is the rank.
    ById,
    /// In Hugging Face's format, only listed pairs merge. `results` has the merged token for each
    /// rank. With `whole_first`, a piece that is itself a token is not merged at all.
    Listed { ranks: HashMap<(u32, u32), u32>, results: Vec<u32>, whole_first: bool },
}

/// A vocabulary with its rules for merging pairs of tokens.
pub(crate) struct Bpe {
    pub vocab: Vocab,
    merges: Merges,
    byte_ids: [Option<u32>; 256],
}

impl Bpe {
    pub fn new(vocab: Vocab, merges: Merges) -> Self {
        let byte_ids = std::array::from_fn(|byte| vocab.find(&[byte as u8]));
        Self { vocab, merges, byte_ids }
    }

    pub fn encode(&self, piece: &str, scratch: &mut Scratch, out: &mut Vec<u32>) -> Result<()> {
        if piece.len() > MAX_PIECE {
            return Err(Error::RunTooLong { len: piece.len(), limit: MAX_PIECE });
        }
        if matches!(self.merges, Merges::ById | Merges::Listed { whole_first: true, .. })
            && let Some(id) = self.vocab.find(piece.as_bytes())
        {
            out.push(id);
            return Ok(());
        }
        scratch.ids.clear();
        for (at, byte) in piece.bytes().enumerate() {
            let character = || piece[piece.floor_char_boundary(at)..].chars().next();
            let unspellable = || Error::Unspellable(character().unwrap_or_default());
            scratch.ids.push(self.byte_ids[usize::from(byte)].ok_or_else(unspellable)?);
        }
        self.merge(piece.as_bytes(), scratch);
        let mut at = 0;
        while let Some(&id) = scratch.ids.get(at) {
            out.push(id);
            at += self.width(id);
        }
        Ok(())
    }

    fn merge(&self, piece: &[u8], Scratch { ids, ranks }: &mut Scratch) {
        ranks.fill(piece.len(), |at| self.rank(piece, ids, at));
        while let Some((start, rank)) = ranks.lowest() {
            let id = match &self.merges {
                Merges::ById => rank,
                Merges::Listed { results, .. } => results[rank as usize],
            };
            ranks.set(start + self.width(ids[start]), NEVER);
            ids[start] = id;
            ids[start + self.width(id) - 1] = id;
            ranks.set(start, self.rank(piece, ids, start));
            if start > 0 {
                let before = start - self.width(ids[start - 1]);
                ranks.set(before, self.rank(piece, ids, before));
            }
        }
    }

    /// The rank of merging the token at `start` with the next.
    fn rank(&self, piece: &[u8], ids: &[u32], start: usize) -> u32 {
        let next = start + self.width(ids[start]);
        let rank = ids.get(next).and_then(|&right| match &self.merges {
            Merges::ById => self.vocab.find(&piece[start..next + self.width(right)]),
            Merges::Listed { ranks, .. } => ranks.get(&(ids[start], right)).copied(),
        });
        rank.unwrap_or(NEVER)
    }

    fn width(&self, id: u32) -> usize {
        self.vocab.bytes(id).len()
    }
}

/// Working memory, reused from piece to piece.
#[derive(Default)]
pub(crate) struct Scratch {
    /// Each token's id, at both its first and its last byte, which links it to its neighbours.
    ids: Vec<u32>,
    ranks: MinTree,
}

impl Scratch {
    /// The memory that a piece of `len` bytes takes.
    pub const fn bytes(len: usize) -> u64 {
        12 * len.next_power_of_two() as u64
    }
}

/// A binary tree in heap order whose leaves are ranks and whose nodes hold the least below them.
#[derive(Default)]
struct MinTree(Vec<u32>);

impl MinTree {
    fn fill(&mut self, len: usize, rank: impl Fn(usize) -> u32) {
        let leaves = len.next_power_of_two();
        self.0.clear();
        self.0.resize(2 * leaves, NEVER);
        for at in 0..len {
            self.0[leaves + at] = rank(at);
        }
        for node in (1..leaves).rev() {
            self.0[node] = self.0[2 * node].min(self.0[2 * node + 1]);
        }
    }

    fn set(&mut self, at: usize, mut rank: u32) {
        let mut node = self.0.len() / 2 + at;
        while node > 0 && self.0[node] != rank {
            self.0[node] = rank;
            rank = rank.min(self.0[node ^ 1]);
            node /= 2;
        }
    }

    /// The leftmost position of the lowest rank, and that rank.
    fn lowest(&self) -> Option<(usize, u32)> {
        let (leaves, rank) = (self.0.len() / 2, self.0[1]);
        (rank != NEVER).then(|| {
            let mut node = 1;
            while node < leaves {
                node = 2 * node + usize::from(self.0[2 * node] != rank);
            }
            (node - leaves, rank)
        })
    }
}
