//! The chance that a token chooses each expert, estimated from the tokens before it.

use crate::Shape;

/// One moving average of the share of tokens that chose an expert.
struct Scale {
    /// The number of tokens after which a choice counts half.
    half_life: f32,
    /// Its part of the estimate.
    weight: f32,
}

/// A router tends to repeat its last few choices, and also has favourites for a whole passage. No
/// single half-life follows both. `docs/performance.md` says how these were chosen.
const SCALES: [Scale; 2] =
    [Scale { half_life: 1.0, weight: 0.25 }, Scale { half_life: 32.0, weight: 0.75 }];
/// The most tokens that a batch counts as. At its true length, one long prompt would erase all that
/// the conversation has shown.
const LONGEST_SPAN: usize = 8;
/// Averages stop decaying here, short of the subnormal numbers, with which arithmetic is slow.
const FLOOR: f32 = 1e-30;

/// An estimate for every expert, whether or not it is in a slot.
///
/// A layer ages when a batch reaches it, not when the batch starts. Otherwise the layers that are
/// about to be used would look colder than those that have just been.
pub(super) struct Chances {
    /// For each scale, every expert's average times the scale's weight.
    averages: [Vec<f32>; 2],
    layers: Vec<Layer>,
    experts: usize,
    /// What this batch leaves of each average.
    decays: [f32; 2],
    /// What each token of this batch adds to the averages of an expert that it chooses.
    gains: [f32; 2],
    /// The averages of an expert that every token so far has chosen.
    most: [f32; 2],
}

#[derive(Clone, Copy, Default)]
struct Layer {
    /// For each scale, the sum over its experts.
    sums: [f64; 2],
    /// Whether it has yet to age for this batch.
    is_behind: bool,
}

/// What the averages gain from this many tokens in a row that all choose an expert.
fn gains(tokens: usize) -> [f32; 2] {
    SCALES.map(|scale| scale.weight * (1.0 - (-(tokens as f32) / scale.half_life).exp2()))
}

impl Chances {
    pub const BYTES_PER_EXPERT: usize = size_of::<[f32; 2]>();
    pub const BYTES_PER_LAYER: usize = size_of::<Layer>();

    pub fn new(shape: &Shape) -> Self {
        Self {
            averages: SCALES.map(|_| vec![0.0; shape.layers * shape.experts]),
            layers: vec![Layer::default(); shape.layers],
            experts: shape.experts,
            decays: [1.0; 2],
            gains: gains(1),
            most: [0.0; 2],
        }
    }

    /// Starts a batch. Every layer must have [aged](Self::age) for the one before.
    pub fn advance(&mut self, tokens: usize) {
        let span = tokens.min(LONGEST_SPAN);
        self.decays = SCALES.map(|scale| (-(span as f32) / scale.half_life).exp2());
        self.gains = gains(span.max(1)).map(|gain| gain / tokens.max(1) as f32);
        self.most = [0, 1].map(|scale| self.most[scale] * self.decays[scale] + gains(span)[scale]);
        self.layers.iter_mut().for_each(|layer| layer.is_behind = layer.sums != [0.0; 2]);
    }

    /// Ages a layer unless it has aged for this batch, and says whether it did.
    pub fn age(&mut self, layer: usize) -> bool {
        if !std::mem::take(&mut self.layers[layer].is_behind) {
            return false;
        }
        for (scale, decay) in self.decays.into_iter().enumerate() {
            self.layers[layer].sums[scale] *= f64::from(decay);
            for average in &mut self.averages[scale][layer * self.experts..][..self.experts] {
                let aged = *average * decay;
                *average = if aged > FLOOR { aged } else { FLOOR };
            }
        }
        true
    }

    /// Records that this many tokens of the batch chose an expert.
    pub fn choose(&mut self, layer: usize, key: usize, tokens: u32) {
        self.add(layer, key, self.gains.map(|gain| gain * tokens as f32));
    }

    /// Acts as if a share of the last `tokens` tokens had chosen an expert.
    pub fn credit(&mut self, layer: usize, key: usize, share: f32, tokens: usize) {
        self.add(layer, key, gains(tokens).map(|gain| gain * share));
    }

    fn add(&mut self, layer: usize, key: usize, gains: [f32; 2]) {
        for (scale, gain) in gains.into_iter().enumerate() {
            self.averages[scale][key] += gain;
            self.layers[layer].sums[scale] += f64::from(gain);
        }
    }

    pub fn of(&self, key: usize) -> f32 {
        self.averages[0][key] + self.averages[1][key]
    }

    /// The averages start from 0, so at first they are all too low by this factor. It is at least a
    /// half, so that a few tokens make no expert look certain.
    pub fn shortfall(&self) -> f32 {
        (self.most[0] + self.most[1]).max(0.5)
    }

    pub fn of_layer(&self, layer: usize) -> impl Iterator<Item = f32> {
        let row = |scale: usize| &self.averages[scale][layer * self.experts..][..self.experts];
        row(0).iter().zip(row(1)).map(|(fast, slow)| fast + slow)
    }

    pub fn layer_mean(&self, layer: usize) -> f64 {
        self.layers[layer].sums.iter().sum::<f64>() / self.experts as f64
    }
}
