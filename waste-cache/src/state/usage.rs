//! How often and how lately each expert was chosen, whether or not it is in a slot.

use super::chances::Chances;
use super::ranking::Priority;
use crate::{Policy, Shape};

/// An expert's position among all of them: `layer * experts + expert`.
pub(crate) type Key = u32;

/// LRU tells apart at least this many of the latest look-ups. Earlier ones may count as equally old.
const LRU_MEMORY: u64 = 1 << 29;

/// How one expert has been used.
#[derive(Clone, Copy, Default)]
pub(crate) struct ExpertUsage {
    /// The clock at its last look-up.
    pub seen: u64,
    /// How many tokens have ever chosen it.
    pub count: u32,
    /// The slot that holds or is receiving it. It sits here so that a hit touches one entry.
    pub slot: Option<u32>,
    /// Whether it has been announced for a request that is still to come.
    pub announced: bool,
}

/// The usage of every expert, which decides what is evicted. An expert's heat is the estimated
/// chance that a token chooses it.
pub(crate) struct Usage {
    pub entries: Vec<ExpertUsage>,
    /// The number of look-ups so far.
    pub clock: u64,
    pub(super) chances: Chances,
    pub(super) policy: Policy,
    layers: usize,
    experts: usize,
    /// The clock from which LRU's priorities count, so that they fit their type.
    epoch: u64,
}

/// The bits of non-negative floats sort as the floats do.
pub(super) fn priority_of(chance: f32) -> Priority {
    chance.to_bits().cast_signed()
}

impl Usage {
    pub fn new(shape: &Shape, policy: Policy) -> Self {
        Self {
            entries: vec![ExpertUsage::default(); shape.layers * shape.experts],
            clock: 0,
            chances: Chances::new(shape),
            policy,
            layers: shape.layers,
            experts: shape.experts,
            epoch: 0,
        }
    }

    pub fn key(&self, layer: usize, expert: u32) -> Key {
        let known = layer < self.layers && (expert as usize) < self.experts;
        assert!(known, "the cache has no expert {expert} of layer {layer}");
        (layer * self.experts) as Key + expert
    }

    /// Splits a key into its layer and its expert.
    pub fn layer_and_expert(&self, key: Key) -> (usize, u32) {
        (key as usize / self.experts, key % self.experts as u32)
    }

    pub fn slot(&self, key: Key) -> Option<u32> {
        self.entries[key as usize].slot
    }

    /// Moves LRU's epoch on if it is due, and says whether that has lowered the priorities.
    pub(super) fn renew_epoch(&mut self) -> bool {
        let is_due = self.policy == Policy::Lru && self.clock - self.epoch >= 2 * LRU_MEMORY;
        if is_due {
            self.epoch = self.clock - LRU_MEMORY;
        }
        is_due
    }

    #[inline]
    pub fn choose(&mut self, layer: usize, key: Key, tokens: u32) {
        self.chances.choose(layer, key as usize, tokens);
        self.look_up(key, tokens);
    }

    /// Records `count` choices that weigh as much as a share of the last `tokens` tokens.
    pub fn credit(&mut self, key: Key, share: f32, tokens: usize, count: u32) {
        self.chances.credit(self.layer_and_expert(key).0, key as usize, share, tokens);
        self.look_up(key, count);
    }

    fn look_up(&mut self, key: Key, count: u32) {
        self.clock += 1;
        let entry = &mut self.entries[key as usize];
        entry.seen = self.clock;
        entry.count = entry.count.saturating_add(count);
    }

    /// Of one layer's experts, that with the lowest priority is evicted first. A priority falls only
    /// when its layer ages or the epoch is renewed.
    #[inline]
    pub fn priority(&self, key: Key) -> i32 {
        match self.policy {
            Policy::Frequency => priority_of(self.chances.of(key as usize)),
            Policy::Lru => {
                let since = self.entries[key as usize].seen.saturating_sub(self.epoch);
                since.min(3 * LRU_MEMORY) as Priority
            }
        }
    }

    /// An estimate of the chance that a token chooses this expert.
    pub fn rate(&self, key: Key) -> f64 {
        (self.chances.of(key as usize) / self.chances.shortfall()).into()
    }

    /// Its heat as a multiple of the average in its layer.
    pub fn relative_heat(&self, key: Key) -> f64 {
        let mean = self.chances.layer_mean(self.layer_and_expert(key).0);
        f64::from(self.chances.of(key as usize)) / mean.max(f64::MIN_POSITIVE)
    }
}
