//! Putting other tokens in the place of a sequence.

use std::sync::Arc;

use super::Generator;
use super::sequence::Predictor;
use crate::{Image, Result};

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

    /// Makes the sequence these `tokens`, without a pass. A state that can rewind keeps what the two have
    /// in common, and any other is rebuilt by the next call. A failure changes nothing.
    pub(in crate::generate) fn replace(
        &mut self,
        tokens: &[u32],
        images: Vec<(usize, Image)>,
    ) -> Result<()> {
        let shared = self.shared_len(tokens, &images);
        if shared == tokens.len() && shared == self.tokens().len() {
            return Ok(());
        }
        self.0.tokens.replace(tokens)?;
        // The last token may have to give its logits.
        let (kept, predictor) = (shared.min(tokens.len().saturating_sub(1)), &mut self.0.predictor);
        if predictor.seen().len() > kept
            && !(predictor.session.can_rewind()
                && predictor.settle().is_ok()
                && predictor.session.rewind(kept))
        {
            predictor.clear();
        }
        predictor.session.images = images;
        Ok(())
    }
}

/// The length of the prefix that two lists of tokens have in common.
pub(in crate::generate) fn common_len(one: &[u32], other: &[u32]) -> usize {
    one.iter().zip(other).take_while(|(a, b)| a == b).count()
}
