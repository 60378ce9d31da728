//! Spending the part of a budget that lies above the floor.

use crate::trunk::{Split, Splits};

/// While the trunk is resident, larger batches may take one part in this many, and drafts too.
const BATCH_SHARE: u64 = 5;
const DRAFT_SHARE: u64 = 8;
/// More memory for decoding images may take one part in this many.
const DECODING_SHARE: u64 = 16;
/// Either way, the two may take one part in this many of what a token reads, which costs it little.
const READ_SHARE: u64 = 20;

/// A number of tokens that costs memory.
pub(super) struct Knob<'a> {
    pub least: usize,
    pub most: usize,
    /// The bytes for so many, beyond those for the least.
    pub cost: &'a dyn Fn(usize) -> u64,
}

impl Knob<'_> {
    fn full_cost(&self) -> u64 {
        (self.cost)(self.most)
    }

    /// The most tokens within `limit`, whose cost it takes from `spare`.
    fn buy(&self, limit: u64, spare: &mut u64) -> usize {
        let (mut low, mut high) = (self.least, self.most);
        while low < high {
            let middle = (low + high).div_ceil(2);
            let fits = (self.cost)(middle) <= limit.min(*spare);
            (low, high) = if fits { (middle, high) } else { (low, middle - 1) };
        }
        *spare -= (self.cost)(low);
        low
    }
}

/// What a model could use beyond its floor.
pub(super) struct Wants<'a> {
    pub batch: Knob<'a>,
    /// Whether the size of a batch was asked for, so that it goes before all else.
    pub batch_first: bool,
    pub draft: Knob<'a>,
    /// The bytes of the experts that the smallest cache does not hold.
    pub cache: u64,
    pub decoding: u64,
    /// The bytes of the experts that a token uses.
    pub working_set: u64,
}

/// What it gets beyond its floor.
pub(super) struct Shares {
    pub batch_tokens: usize,
    pub draft_tokens: usize,
    pub cache: u64,
    pub decoding: u64,
}

impl Wants<'_> {
    pub fn bytes(&self) -> u64 {
        super::sum([self.cache, self.batch.full_cost(), self.draft.full_cost(), self.decoding])
    }

    /// Each gets its share of `spare`, or what the others have no use for.
    pub fn resident(&self, mut spare: u64) -> Shares {
        let unused = spare.saturating_sub(self.bytes() - self.decoding);
        let decoding = self.decoding.min((spare / DECODING_SHARE).max(unused));
        spare -= decoding;
        let (whole, unused) = (spare, spare.saturating_sub(self.cache));
        let cheap = whole.min(self.working_set / READ_SHARE);
        let draft_limit = (whole / DRAFT_SHARE).max(cheap / 2);
        let for_drafts = draft_limit.min(self.draft.full_cost());
        let limit = (whole / BATCH_SHARE).max(unused.max(cheap).saturating_sub(for_drafts));
        let batch_tokens = self.batch.buy(if self.batch_first { whole } else { limit }, &mut spare);
        let draft_tokens = self.draft.buy(draft_limit.max(unused), &mut spare);
        Shares { batch_tokens, draft_tokens, cache: spare.min(self.cache), decoding }
    }

    /// The trunk goes before the cache, since each of its bytes saves a read on every token.
    pub fn streaming(&self, mut spare: u64, splits: &Splits) -> (Shares, Split) {
        let (least, whole) = (splits.least_memory(), spare);
        let limit =
            splits.within(least + spare).streamed.saturating_add(self.working_set) / READ_SHARE;
        let early = self.batch_first.then(|| self.batch.buy(whole, &mut spare));
        let draft_tokens = self.draft.buy(limit.min(whole) / 2, &mut spare);
        let left = limit.saturating_sub(whole - spare);
        let batch_tokens = early.unwrap_or_else(|| self.batch.buy(left, &mut spare));
        let split = splits.within(least + spare);
        let cache = (least + spare - split.memory).min(self.cache);
        (Shares { batch_tokens, draft_tokens, cache, decoding: 0 }, split)
    }
}
