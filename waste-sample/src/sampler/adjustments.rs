//! What changes the logits before a token is picked: biases, penalties and a grammar's mask.

use super::settings::{Sampling, SamplingError};

/// The biases of one reply, and the penalties that its tokens have earned so far.
#[derive(Debug, Default)]
pub(super) struct Adjustments {
    presence: f32,
    frequency: f32,
    /// Each token's bias minus its penalties so far. It is empty if the settings have neither.
    offsets: Vec<f32>,
    seen: Vec<bool>,
    adjusted: Vec<f32>,
}

impl Adjustments {
    pub fn new(sampling: &Sampling, vocab: usize) -> Result<Self, SamplingError> {
        let (presence, frequency) = (sampling.presence_penalty, sampling.frequency_penalty);
        if presence == 0.0 && frequency == 0.0 && sampling.logit_bias.is_empty() {
            return Ok(Self::default());
        }
        let mut offsets = vec![0.0; vocab];
        for &(id, bias) in &sampling.logit_bias {
            *offsets.get_mut(id as usize).ok_or(SamplingError::BiasedToken(id))? += bias;
        }
        let (seen, adjusted) = (vec![false; vocab], Vec::with_capacity(vocab));
        Ok(Self { presence, frequency, offsets, seen, adjusted })
    }

    pub fn bytes(vocab: usize) -> usize {
        9 * vocab
    }

    /// The logits with the offsets added, and with −∞ for each token that `allowed` masks.
    pub fn apply<'a>(&'a mut self, logits: &'a [f32], allowed: Option<&[u32]>) -> &'a [f32] {
        if self.offsets.is_empty() && allowed.is_none() {
            return logits;
        }
        self.adjusted.clear();
        self.adjusted.extend_from_slice(logits);
        self.adjusted.iter_mut().zip(&self.offsets).for_each(|(logit, offset)| *logit += offset);
        for (logits, word) in self.adjusted.chunks_mut(32).zip(allowed.unwrap_or_default()) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
        &self.adjusted
    }

    /// Adds the penalties for one more occurrence of `token`.
    pub fn count(&mut self, token: u32) {
        if let Some(offset) = self.offsets.get_mut(token as usize) {
            let is_new = !std::mem::replace(&mut self.seen[token as usize], true);
            *offset -= self.frequency + if is_new { self.presence } else { 0.0 };
        }
    }
}
