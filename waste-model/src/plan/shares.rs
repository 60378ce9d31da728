//! Spending the part of a budget that lies above the floor.

use crate::weights::trunk::{Split, Splits};

/// While the trunk is resident, larger batches may take a fifth of the spare memory, drafts an eighth,
/// decoding images a sixteenth, and rows of n-gram tables a hundredth.
const BATCH_SHARE: u64 = 5;
const DRAFT_SHARE: u64 = 8;
const DECODING_SHARE: u64 = 16;
const ROW_SHARE: u64 = 100;
/// Batches and drafts together may always take a twentieth of the bytes that a token reads. Taking that
/// from the cache or the trunk slows a token very little.
const READ_SHARE: u64 = 20;
/// While the trunk streams, a context of up to this many positions may take another twentieth.
const STREAMING_CONTEXT: usize = 32_768;

/// The size of a batch, a draft or a context, which may grow as far as there is memory for it.
pub(super) struct TokenCount<'a> {
    pub least: usize,
    pub most: usize,
    /// The bytes that a number of tokens takes, beyond what `least` takes.
    pub cost: &'a dyn Fn(usize) -> u64,
}

impl TokenCount<'_> {
    pub fn full_cost(&self) -> u64 {
        (self.cost)(self.most)
    }

    /// The most tokens that cost at most `limit`.
    pub fn most_within(&self, limit: u64) -> usize {
        let (mut low, mut high) = (self.least, self.most);
        while low < high {
            let middle = (low + high).div_ceil(2);
            let fits = (self.cost)(middle) <= limit;
            (low, high) = if fits { (middle, high) } else { (low, middle - 1) };
        }
        low
    }

    /// Chooses the most tokens that cost at most `limit`, and takes their cost from `spare`.
    fn allocate(&self, limit: u64, spare: &mut u64) -> usize {
        let tokens = self.most_within(limit.min(*spare));
        *spare -= (self.cost)(tokens);
        tokens
    }
}

/// The memory that a model could use beyond its floor.
pub(super) struct MemoryDemand<'a> {
    /// It has no share of its own while the trunk is resident, since it borrows from the cache.
    pub context: TokenCount<'a>,
    /// What the floor's context would take at 32 bits, beyond what it does.
    pub narrowing_saves: u64,
    pub batch: TokenCount<'a>,
    /// Whether the size of a batch was asked for, so that it goes before all else.
    pub batch_first: bool,
    pub draft: TokenCount<'a>,
    /// The bytes of the experts that the smallest cache does not hold.
    pub cache: u64,
    pub decoding: u64,
    /// The bytes by which the cache of rows could grow.
    pub rows: u64,
    /// The bytes of the experts that a token uses.
    pub working_set: u64,
}

/// The memory that a model gets beyond its floor.
pub(super) struct Allocation {
    pub batch_tokens: usize,
    pub draft_tokens: usize,
    /// What is left for the cache and the context together.
    pub rest: u64,
    pub decoding: u64,
    pub rows: u64,
}

impl MemoryDemand<'_> {
    /// All that it could use besides a longer context.
    pub fn bytes(&self) -> u64 {
        super::sum([
            self.cache,
            self.batch.full_cost(),
            self.draft.full_cost(),
            self.decoding,
            self.rows,
        ])
    }

    /// Divides `spare` when the whole trunk is resident. Each use gets its share, and more if the others
    /// have no need of it.
    pub fn resident(&self, mut spare: u64) -> Allocation {
        let others = self.bytes() - self.rows;
        let rows = self.rows.min((spare / ROW_SHARE).max(spare.saturating_sub(others)));
        spare -= rows;
        let unused = spare.saturating_sub(others - self.decoding);
        let decoding = self.decoding.min((spare / DECODING_SHARE).max(unused));
        spare -= decoding;
        let (whole, unused) = (spare, spare.saturating_sub(self.cache));
        let cheap = whole.min(self.working_set / READ_SHARE);
        let draft_limit = (whole / DRAFT_SHARE).max(cheap / 2);
        let for_drafts = draft_limit.min(self.draft.full_cost());
        let limit = (whole / BATCH_SHARE).max(unused.max(cheap).saturating_sub(for_drafts));
        let batch_tokens =
            self.batch.allocate(if self.batch_first { whole } else { limit }, &mut spare);
        let draft_tokens = self.draft.allocate(draft_limit.max(unused), &mut spare);
        Allocation { batch_tokens, draft_tokens, rest: spare, decoding, rows }
    }

    /// Divides `spare` when the trunk does not fit. The trunk goes before the cache, since each of its
    /// bytes saves a read on every token. The cache then has nothing to lend, so a context that grows
    /// gets memory of its own.
    pub fn streaming(&self, mut spare: u64, splits: &Splits) -> (Allocation, Split) {
        let saved = self.narrowing_saves.min(self.context.full_cost()).min(spare);
        spare -= saved;
        let (least, whole) = (splits.least_memory(), spare);
        let limit =
            splits.within(least + spare).streamed.saturating_add(self.working_set) / READ_SHARE;
        let early = self.batch_first.then(|| self.batch.allocate(whole, &mut spare));
        let draft_tokens = self.draft.allocate(limit.min(whole) / 2, &mut spare);
        let left = limit.saturating_sub(whole - spare);
        let batch_tokens = early.unwrap_or_else(|| self.batch.allocate(left, &mut spare));
        let wanted =
            (self.context.cost)(STREAMING_CONTEXT.clamp(self.context.least, self.context.most));
        let more = wanted.saturating_sub(saved).min(limit).min(spare);
        let split = splits.within(least + spare - more);
        let rest = saved + least + spare - split.memory;
        (Allocation { batch_tokens, draft_tokens, rest, decoding: 0, rows: 0 }, split)
    }
}
