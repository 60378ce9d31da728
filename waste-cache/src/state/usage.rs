//! How often and how lately each expert was chosen, whether or not it is in a slot.

use crate::{Policy, Shape};

/// An expert's position among all of them: `layer * experts + expert`.
pub(crate) type Key = u32;

/// The number of tokens after which a choice of an expert counts half.
const HALF_LIFE: f64 = 8.0;
/// The heat of an expert that every token chooses: 1 / (1 − 2^(−1/8)).
const FULL_HEAT: f64 = 12.05;
/// When a choice weighs this much, all weights are scaled back.
const RESCALE: f64 = (1u128 << 100) as f64;

/// How one expert has been used.
#[derive(Clone, Copy, Default)]
pub(crate) struct ExpertUsage {
    /// Its heat: the number of times that it was chosen, with recent choices weighing more.
    heat: f64,
    /// The clock at its last look-up.
    pub seen: u64,
    /// How many tokens have ever chosen it.
    pub count: u32,
    /// The slot that holds or is receiving it. It sits here so that a hit touches one entry.
    pub slot: Option<u32>,
    /// Whether it has been announced for a request that is still to come.
    pub announced: bool,
}

/// The usage of every expert, which decides what is evicted.
///
/// Instead of old choices decaying, new ones weigh more. The order of two experts therefore changes
/// only when one of them is chosen, and the passing of time touches no entry.
pub(crate) struct Usage {
    pub entries: Vec<ExpertUsage>,
    /// The number of look-ups so far.
    pub clock: u64,
    layer_heat: Vec<f64>,
    experts: usize,
    policy: Policy,
    /// The weight of a choice made now.
    choice_weight: f64,
    /// The part of `choice_weight` that each token of this batch gets.
    share: f64,
}

impl Usage {
    pub fn new(shape: &Shape, policy: Policy) -> Self {
        Self {
            entries: vec![ExpertUsage::default(); shape.layers * shape.experts],
            clock: 0,
            layer_heat: vec![0.0; shape.layers],
            experts: shape.experts,
            policy,
            choice_weight: 1.0,
            share: 1.0,
        }
    }

    pub fn key(&self, layer: usize, expert: u32) -> Key {
        let known = layer < self.layer_heat.len() && (expert as usize) < self.experts;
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

    /// Starts a batch, and says whether every priority was scaled down.
    ///
    /// A long batch counts as one half-life, shared among its tokens. At its true length it would
    /// erase the heat of the later layers before it has shown what it needs of them.
    pub fn advance(&mut self, tokens: usize) -> bool {
        let span = (tokens as f64).min(HALF_LIFE);
        self.share = if tokens == 0 { 1.0 } else { span / tokens as f64 };
        self.choice_weight *= (span / HALF_LIFE).exp2();
        let rescale = self.choice_weight >= RESCALE;
        if rescale {
            self.choice_weight /= RESCALE;
            self.entries.iter_mut().for_each(|entry| entry.heat /= RESCALE);
            self.layer_heat.iter_mut().for_each(|heat| *heat /= RESCALE);
        }
        rescale
    }

    pub fn choose(&mut self, layer: usize, key: Key, tokens: u32) {
        self.credit(layer, key, f64::from(tokens) * self.share, tokens);
    }

    /// Records `count` choices that together weigh as much as `choices` made now.
    pub fn credit(&mut self, layer: usize, key: Key, choices: f64, count: u32) {
        self.clock += 1;
        let entry = &mut self.entries[key as usize];
        entry.heat += choices * self.choice_weight;
        entry.seen = self.clock;
        entry.count = entry.count.saturating_add(count);
        self.layer_heat[layer] += choices * self.choice_weight;
    }

    /// The expert with the lowest priority is evicted first. A priority never falls, except when
    /// [`Self::advance`] says that all were scaled down.
    pub fn priority(&self, key: Key) -> u64 {
        let entry = &self.entries[key as usize];
        match self.policy {
            // The bits of non-negative floats sort as the floats do.
            Policy::Frequency => entry.heat.to_bits(),
            Policy::Lru => entry.seen,
        }
    }

    /// An estimate of the chance that a token chooses this expert.
    pub fn rate(&self, key: Key) -> f64 {
        self.entries[key as usize].heat / (self.choice_weight * FULL_HEAT)
    }

    /// Its heat as a multiple of the average in its layer.
    pub fn relative_heat(&self, key: Key) -> f64 {
        let layer_heat = self.layer_heat[self.layer_and_expert(key).0].max(f64::MIN_POSITIVE);
        self.entries[key as usize].heat * self.experts as f64 / layer_heat
    }
}
