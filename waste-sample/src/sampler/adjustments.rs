//! What changes the logits before a token is picked: biases, penalties and a grammar's mask.

use super::repetition::Repetition;
use super::settings::{Sampling, SamplingError};

/// The biases of one reply, and the penalties that its tokens have earned so far.
#[derive(Debug, Default)]
pub(super) struct Adjustments {
    presence: f32,
    frequency: f32,
    /// Each token's bias minus its penalties so far. It is empty if nothing is adjusted.
    offsets: Vec<f32>,
    seen: Vec<bool>,
    repetition: Option<Repetition>,
    /// Each biased token with its whole bias. It is empty unless there is a repeat penalty.
    biases: Vec<(usize, f32)>,
    adjusted: Vec<f32>,
}

fn has_offsets(sampling: &Sampling) -> bool {
    let Sampling { presence_penalty, frequency_penalty, logit_bias, .. } = sampling;
    *presence_penalty != 0.0 || *frequency_penalty != 0.0 || !logit_bias.is_empty()
}

impl Adjustments {
    pub fn new(sampling: &Sampling, vocab: usize) -> Result<Self, SamplingError> {
        let (presence, frequency) = (sampling.presence_penalty, sampling.frequency_penalty);
        let repetition = Repetition::new(sampling.repeat_penalty, sampling.repeat_last_n, vocab);
        if !has_offsets(sampling) && repetition.is_none() {
            return Ok(Self::default());
        }
        let mut offsets = vec![0.0; vocab];
        for &(id, bias) in &sampling.logit_bias {
            *offsets.get_mut(id as usize).ok_or(SamplingError::BiasedToken(id))? += bias;
        }
        let (seen, adjusted) = (vec![false; vocab], Vec::with_capacity(vocab));
        let biased = sampling.logit_bias.iter().filter(|_| repetition.is_some());
        let biases = biased.map(|&(id, _)| (id as usize, offsets[id as usize])).collect();
        Ok(Self { presence, frequency, offsets, seen, repetition, biases, adjusted })
    }

    pub fn bytes(vocab: usize) -> usize {
        13 * vocab
    }

    /// The part of [`bytes`](Self::bytes) that these settings use.
    pub fn bytes_for(sampling: &Sampling, vocab: usize, is_masked: bool) -> usize {
        match (sampling.repeat_penalty != 1.0, has_offsets(sampling)) {
            (true, _) => Self::bytes(vocab),
            (false, true) => 9 * vocab,
            (false, false) => usize::from(is_masked) * 4 * vocab,
        }
    }

    pub fn set_prompt(&mut self, prompt: &[u32]) {
        if let Some(repetition) = &mut self.repetition {
            repetition.restart(prompt);
        }
    }

    /// The logits with the biases and penalties, and with −∞ for each token that `allowed` masks.
    pub fn apply<'a>(&'a mut self, logits: &'a [f32], allowed: Option<&[u32]>) -> &'a [f32] {
        if self.offsets.is_empty() && allowed.is_none() {
            return logits;
        }
        self.adjusted.clear();
        self.adjusted.extend_from_slice(logits);
        if let Some(repetition) = &self.repetition {
            repetition.apply(0, &mut self.adjusted);
            // The penalty scales a bias too. The offset then adds that bias again, so it is taken off.
            for &(id, bias) in &self.biases {
                self.adjusted[id] = logits[id] + bias;
                repetition.apply(id, &mut self.adjusted[id..=id]);
                self.adjusted[id] -= bias;
            }
        }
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
        if let Some(repetition) = &mut self.repetition {
            repetition.push(token);
        }
        if let Some(offset) = self.offsets.get_mut(token as usize) {
            let is_new = !std::mem::replace(&mut self.seen[token as usize], true);
            *offset -= self.frequency + if is_new { self.presence } else { 0.0 };
        }
    }
}
