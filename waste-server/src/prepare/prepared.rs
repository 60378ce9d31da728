//! A request in the form in which the scheduler runs it.

use serde_json::Value;
use waste_model::vision::Picture;
use waste_model::{PrefixKey, Sampling};

use super::grammar::Grammar;
use crate::replay::Origin;

/// A request that has been checked and tokenized.
pub(crate) struct PreparedRequest {
    pub prompt: Vec<u32>,
    /// The decoded images, each with its first position in the prompt.
    pub images: Vec<(usize, Picture)>,
    /// The number of replies.
    pub choices: usize,
    pub sampling: Sampling,
    /// The most tokens in each reply. It is at least 1, and fits the context.
    pub max_tokens: usize,
    pub stops: Vec<String>,
    /// Whether to give each token's log probability, and if so with how many alternatives.
    pub logprobs: Option<usize>,
    pub grammar: Option<Grammar>,
    /// For a chat, as much of the request as the parser of its reply needs.
    pub chat: Option<Value>,
    /// For a chat, what its replies are remembered by.
    pub origin: Option<Origin>,
    /// The number of the prompt's tokens that the user's next question will leave as they are, if that
    /// is not all of them and the model's state cannot rewind.
    pub lasting: Option<usize>,
    /// The text of the prompt if the response is to repeat it, and else nothing.
    pub echo: String,
    /// The memory that the response's encoder keeps of the request.
    pub encoder_bytes: usize,
}

impl PreparedRequest {
    /// An estimate of the memory that it holds. Its grammar is counted in a pool of its own.
    pub fn bytes(&self) -> usize {
        let stops: usize = self.stops.iter().map(|stop| 64 + stop.len()).sum();
        let chat = self.chat.as_ref().map_or(0, |chat| 16 * chat.to_string().len());
        let chat = chat + self.origin.as_ref().map_or(0, Origin::bytes);
        let images: usize = self.images.iter().map(|(_, picture)| picture.samples().len()).sum();
        let numbers = 4 * self.prompt.len() + 8 * self.sampling.logit_bias.len();
        numbers + images + stops + chat + self.echo.len() + self.encoder_bytes
    }

    /// The memory that its response may hold until it is sent. A single reply without log
    /// probabilities counts as nothing, since the request's slot in the queue covers it.
    pub fn response_bytes(&self) -> usize {
        let token = self.logprobs.map_or(64, |others| 192 + 8 * others);
        let is_plain = self.choices == 1 && self.logprobs.is_none();
        if is_plain { 0 } else { self.choices * self.max_tokens * token }
    }

    /// The position after this many `tokens` of the prompt, counted with one for each image.
    pub fn position_of(&self, tokens: usize) -> usize {
        self.images.iter().fold(tokens, |position, (start, picture)| {
            position + if *start < position { picture.positions() - 1 } else { 0 }
        })
    }

    /// Appends the prompt to an empty `key` of the prefix cache.
    pub fn key(&self, mut key: PrefixKey) -> PrefixKey {
        for (start, picture) in &self.images {
            key.extend(&self.prompt[key.tokens().len()..*start]);
            key.extend_image(&self.prompt[*start..][..picture.positions()], picture);
        }
        key.extend(&self.prompt[key.tokens().len()..]);
        key
    }
}
