//! The settings for generating one reply.

use crate::Sampling;

/// How a reply is chosen and where it ends. By default it is sampled [as the model
/// asks](crate::Model::sampling), and runs until the model ends it or the context is full.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Generation {
    pub(super) sampling: Option<Sampling>,
    pub(super) max_tokens: Option<usize>,
    pub(super) stop_ids: Vec<u32>,
    pub(super) stop_texts: Vec<String>,
    pub(super) ignore_eos: bool,
}

impl Generation {
    /// The model's own sampling, with no stops but those of the model.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets how tokens are chosen, in place of all the model's defaults. Each reply starts again from
    /// the seed.
    pub fn sampling(self, sampling: Sampling) -> Self {
        Self { sampling: Some(sampling), ..self }
    }

    /// Sets the most tokens in a reply, which must be at least 1.
    pub fn max_tokens(self, tokens: usize) -> Self {
        Self { max_tokens: Some(tokens), ..self }
    }

    /// Adds tokens that end the reply, as the model's own end-of-text tokens do.
    pub fn stop_ids(mut self, ids: &[u32]) -> Self {
        self.stop_ids.extend_from_slice(ids);
        self
    }

    /// Adds a text that ends the reply, even if it spans tokens. An empty text never matches.
    pub fn stop_text(mut self, text: impl Into<String>) -> Self {
        self.stop_texts.extend(Some(text.into()).filter(|text| !text.is_empty()));
        self
    }

    /// Continues past the model's own end-of-text tokens, as a benchmark must.
    pub fn ignore_eos(self, ignore: bool) -> Self {
        Self { ignore_eos: ignore, ..self }
    }
}
