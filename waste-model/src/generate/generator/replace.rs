//! Putting other tokens in the place of a sequence.

use std::sync::Arc;

use super::Generator;
use super::sequence::Predictor;
use crate::{Image, Result, Session};

impl Generator<'_> {
    /// The images of the sequence, each with its first position.
    pub(in crate::generate) fn images(&self) -> &[(usize, Image)] {
        &self.0.predictor.session.images
    }

    /// How many of the first `tokens`, with their `images`, the sequence starts with too.
    fn shared_len(&self, tokens: &[u32], images: &[(usize, Image)]) -> usize {
        let pairs = self.images().iter().zip(images);
        let same = pairs.take_while(|(a, b)| a.0 == b.0 && Arc::ptr_eq(&a.1.0, &b.1.0)).count();
        let others = [self.images().get(same), images.get(same)].into_iter().flatten();
        others.fold(common_len(self.tokens(), tokens), |len, (start, _)| len.min(*start))
    }

    /// Whether the next call keeps checkpoints around its prompt, for [`replace`](Self::replace).
    pub(in crate::generate) fn checkpoint_next_prompt(&mut self, are_wanted: bool) {
        self.0.predictor.checkpoints.are_wanted = are_wanted;
    }

    /// How many tokens have not been through the model.
    pub(in crate::generate) fn pending(&self) -> usize {
        self.tokens().len().saturating_sub(self.0.predictor.seen().len())
    }

    /// How much of the state can stay for a sequence of `tokens`, and whether that takes a checkpoint.
    fn kept_for(&self, tokens: &[u32], images: &[(usize, Image)]) -> (usize, bool) {
        let (shared, predictor) = (self.shared_len(tokens, images), &self.0.predictor);
        // The last token may have to give its logits.
        let most = shared.min(tokens.len().saturating_sub(1).max(unknown_len(tokens)));
        let seen = predictor.seen().len();
        let has_logits = predictor.session.tokens().len() == seen && predictor.logits().is_some();
        let is_same = shared == tokens.len() && shared == self.tokens().len();
        if seen <= most || (seen == shared && has_logits) || is_same {
            return (seen, false);
        }
        let rewound = if predictor.session.can_rewind() { most } else { 0 };
        match predictor.checkpoints.last_within(shared.min(seen), most) {
            Some(checkpoint) if checkpoint.positions > rewound => (checkpoint.positions, true),
            _ => (rewound, false),
        }
    }

    /// Whether every token that would have to be computed after [`replace`](Self::replace) is known.
    pub(in crate::generate) fn can_replace(
        &self,
        tokens: &[u32],
        images: &[(usize, Image)],
    ) -> bool {
        self.kept_for(tokens, images).0 >= unknown_len(tokens)
    }

    /// Makes the sequence these `tokens`, without a pass. A state that can rewind keeps what the two have
    /// in common, any other keeps that up to a checkpoint, and the next call computes the rest. A failure
    /// changes nothing.
    pub(in crate::generate) fn replace(
        &mut self,
        tokens: &[u32],
        images: Vec<(usize, Image)>,
    ) -> Result<()> {
        let shared = self.shared_len(tokens, &images);
        if shared == tokens.len() && shared == self.tokens().len() {
            return Ok(());
        }
        let (kept, is_checkpoint) = self.kept_for(tokens, &images);
        self.0.tokens.replace(tokens)?;
        let predictor = &mut self.0.predictor;
        if is_checkpoint || predictor.seen().len() > kept {
            let has_gone_back = kept > 0
                && predictor.settle().is_ok()
                && match predictor.checkpoints.last_within(kept, kept).filter(|_| is_checkpoint) {
                    Some(checkpoint) => checkpoint.restore(&mut predictor.session).is_ok(),
                    None => predictor.session.rewind(kept),
                };
            if !has_gone_back {
                predictor.clear();
            }
        }
        predictor.checkpoints.forget_after(kept);
        predictor.session.images = images;
        Ok(())
    }
}

/// How many of the first `tokens` came from a file of the C engine.
pub(in crate::generate) fn unknown_len(tokens: &[u32]) -> usize {
    tokens.iter().rposition(|&id| id == Session::UNKNOWN_TOKEN).map_or(0, |last| last + 1)
}

/// The length of the prefix that two lists of tokens have in common.
pub(in crate::generate) fn common_len(one: &[u32], other: &[u32]) -> usize {
    one.iter().zip(other).take_while(|(a, b)| a == b).count()
}
