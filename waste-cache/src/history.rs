//! How often and how lately each expert was chosen, whether or not it is in a slot.

use crate::{Policy, Shape};

/// An expert's position among all of them: `layer * experts + expert`.
pub(crate) type Key = u32;

/// Tokens after which a choice counts half.
const HALF_LIFE: f64 = 8.0;
/// The heat of an expert that every token chooses: 1 / (1 − 2^(−1/8)).
const FULL_HEAT: f64 = 12.05;
/// When a choice weighs this much, all weights are scaled back.
const RESCALE: f64 = (1u128 << 100) as f64;

#[derive(Clone, Copy, Default)]
pub(crate) struct Use {
    /// The sum of the weights of its choices.
    heat: f64,
    /// The clock at its last look-up.
    pub seen: u64,
    /// Tokens that ever chose it.
    pub count: u32,
    /// The slot that holds or is receiving it. It sits here so that a hit touches one entry.
    pub slot: Option<u32>,
}

/// Old choices do not decay; new ones weigh more. The order of two experts therefore changes only
/// when one is chosen, and passing time touches no entry.
pub(crate) struct History {
    pub uses: Vec<Use>,
    /// Counts look-ups.
    pub clock: u64,
    layer_heat: Vec<f64>,
    experts: usize,
    policy: Policy,
    /// The weight of a choice made now.
    unit: f64,
    /// The part of `unit` that each token of this batch gets.
    share: f64,
}

impl History {
    pub fn new(shape: &Shape, policy: Policy) -> Self {
        Self {
            uses: vec![Use::default(); shape.layers * shape.experts],
            clock: 0,
            layer_heat: vec![0.0; shape.layers],
            experts: shape.experts,
            policy,
            unit: 1.0,
            share: 1.0,
        }
    }

    pub fn key(&self, layer: usize, expert: u32) -> Key {
        let known = layer < self.layer_heat.len() && (expert as usize) < self.experts;
        assert!(known, "the cache has no expert {expert} of layer {layer}");
        (layer * self.experts) as Key + expert
    }

    /// The layer and the expert.
    pub fn name(&self, key: Key) -> (usize, u32) {
        (key as usize / self.experts, key % self.experts as u32)
    }

    pub fn slot(&self, key: Key) -> Option<u32> {
        self.uses[key as usize].slot
    }

    /// Starts a batch, and says whether every priority was scaled down.
    ///
    /// A long batch counts as one half-life, shared among its tokens. At its true length it would
    /// erase the heat of the later layers before it has shown what it needs of them.
    pub fn advance(&mut self, tokens: usize) -> bool {
        let span = (tokens as f64).min(HALF_LIFE);
        self.share = if tokens == 0 { 1.0 } else { span / tokens as f64 };
        self.unit *= (span / HALF_LIFE).exp2();
        let rescale = self.unit >= RESCALE;
        if rescale {
            self.unit /= RESCALE;
            self.uses.iter_mut().for_each(|entry| entry.heat /= RESCALE);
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
        let entry = &mut self.uses[key as usize];
        entry.heat += choices * self.unit;
        entry.seen = self.clock;
        entry.count = entry.count.saturating_add(count);
        self.layer_heat[layer] += choices * self.unit;
    }

    /// The lowest is evicted first. It never falls, except when [`Self::advance`] says so.
    pub fn priority(&self, key: Key) -> u64 {
        let entry = &self.uses[key as usize];
        match self.policy {
            // The bits of non-negative floats sort as the floats do.
            Policy::Frequency => entry.heat.to_bits(),
            Policy::Lru => entry.seen,
        }
    }

    /// An estimate of the chance that a token chooses this expert.
    pub fn rate(&self, key: Key) -> f64 {
        self.uses[key as usize].heat / (self.unit * FULL_HEAT)
    }

    /// Its heat as a multiple of the average in its layer.
    pub fn standing(&self, key: Key) -> f64 {
        let layer_heat = self.layer_heat[self.name(key).0].max(f64::MIN_POSITIVE);
        self.uses[key as usize].heat * self.experts as f64 / layer_heat
    }
}
