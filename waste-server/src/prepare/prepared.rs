//! What passes between the HTTP side and the scheduler.

use serde_json::Value;
use waste_model::vision::Picture;
use waste_model::{PrefixKey, Sampling};

use super::Grammar;

/// A request that has been checked.
pub(crate) struct PreparedRequest {
    pub prompt: Vec<u32>,
    /// Each with its first position in the prompt.
    pub images: Vec<(usize, Picture)>,
    /// The number of replies.
    pub choices: usize,
    pub sampling: Sampling,
    /// From 1, and within the context.
    pub max_tokens: usize,
    pub stops: Vec<String>,
    /// How many alternatives to score beside each token, if tokens are scored at all.
    pub logprobs: Option<usize>,
    pub grammar: Option<Grammar>,
    /// For a chat, as much of the request as the parser of its reply needs.
    pub chat: Option<Value>,
}

impl PreparedRequest {
    /// About the memory that it holds, apart from its grammar, which has a pool of its own.
    pub fn bytes(&self) -> usize {
        let stops: usize = self.stops.iter().map(|stop| 64 + stop.len()).sum();
        let chat = self.chat.as_ref().map_or(0, |chat| 16 * chat.to_string().len());
        let images: usize = self.images.iter().map(|(_, picture)| picture.samples().len()).sum();
        let numbers = 4 * self.prompt.len() + 8 * self.sampling.logit_bias.len();
        numbers + images + stops + chat
    }

    /// What its replies may hold until they are sent, unless it is a single one without scores.
    pub fn reply_bytes(&self) -> usize {
        let token = self.logprobs.map_or(64, |others| 192 + 8 * others);
        let is_plain = self.choices == 1 && self.logprobs.is_none();
        if is_plain { 0 } else { self.choices * self.max_tokens * token }
    }

    /// Appends the prompt to an empty `key`.
    pub fn key(&self, mut key: PrefixKey) -> PrefixKey {
        for (start, picture) in &self.images {
            key.extend(&self.prompt[key.tokens().len()..*start]);
            key.extend_image(&self.prompt[*start..][..picture.positions()], picture);
        }
        key.extend(&self.prompt[key.tokens().len()..]);
        key
    }
}
