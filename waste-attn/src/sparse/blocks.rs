//! Which positions a token attends to, once an indexer has chosen blocks for it.

use waste_kernels::KvBits;

use super::gather::RowLists;
use super::search::Choices;
use crate::state::KvCache;

/// The pattern of sparse attention. Positions are cut into blocks, and a token attends to some of
/// the complete blocks and to all positions after the last complete one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sparsity {
    pub(super) block: usize,
    pub(super) top_k: usize,
}

impl Sparsity {
    /// A token chooses at most `top_k` blocks, of `block` positions each.
    ///
    /// # Panics
    /// If either is 0.
    pub fn new(block: usize, top_k: usize) -> Self {
        assert!(block > 0 && top_k > 0, "a token chooses some positions");
        Self { block, top_k }
    }

    /// The numbers that hold one token's choice: how many blocks it has, and then those in ascending
    /// order.
    pub fn choice_width(self) -> usize {
        Choices::width(self.top_k)
    }

    /// How many positions the token at `position` attends to.
    pub fn positions_seen(self, position: usize) -> usize {
        ((position + 1) / self.block).min(self.top_k) * self.block + (position + 1) % self.block
    }

    /// Views what [`Indexer::choose`](crate::Indexer::choose) has written for some tokens.
    pub fn chosen(self, choices: &[u32]) -> Chosen<'_> {
        Chosen { block: self.block, choices: Choices::new(choices, self.top_k) }
    }
}

/// The blocks that some consecutive tokens have chosen.
#[derive(Clone, Copy, Debug)]
pub struct Chosen<'a> {
    block: usize,
    choices: Choices<'a>,
}

impl<'a> Chosen<'a> {
    /// The blocks of one token, in ascending order.
    #[inline]
    pub(crate) fn blocks(self, token: usize) -> &'a [u32] {
        self.choices.of(token)
    }
}

/// The chosen rows of a KV cache that has a plane of rows for each group of heads.
pub(crate) struct ChosenRows<'a> {
    pub cache: &'a KvCache,
    pub chosen: Chosen<'a>,
    /// How many tokens of `chosen` come before the first of these lists.
    pub skipped: usize,
    /// The position of the first list's token.
    pub first: usize,
}

impl RowLists for ChosenRows<'_> {
    fn len(&self, token: usize) -> usize {
        let Chosen { block, choices } = self.chosen;
        choices.of(self.skipped + token).len() * block + (self.first + token + 1) % block
    }

    fn bits(&self) -> KvBits {
        self.cache.shape().bits
    }

    #[inline]
    fn row(&self, token: usize, group: usize, index: usize) -> &[u8] {
        let Chosen { block, choices } = self.chosen;
        let number = match choices.of(self.skipped + token).get(index / block) {
            Some(&chosen) => chosen as usize,
            None => (self.first + token + 1) / block,
        };
        self.cache.row(group, number * block + index % block)
    }
}
