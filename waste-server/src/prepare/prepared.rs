//! A request in the form in which the scheduler runs it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, OnceLock};

use serde_json::Value;
use waste_model::vision::Picture;
use waste_model::{PrefixKey, Sampling};

use super::grammar::Grammar;
use super::token_log::TokenLog;
use crate::memory::scored_token_bytes;
use crate::replay::Origin;

/// A request that has been checked and tokenized.
pub(crate) struct PreparedRequest {
    /// There is at least one.
    pub prompts: Vec<PreparedPrompt>,
    /// The number of replies to each prompt.
    pub choices: usize,
    pub sampling: Sampling,
    /// The most tokens in a reply, if the context has room for them.
    pub max_tokens: usize,
    pub stops: Vec<String>,
    /// Tokens that end a reply, besides the model's own.
    pub stop_ids: Vec<u32>,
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
    /// Whether the content of each reply starts with its prompt.
    pub echo: bool,
    /// Where its replies go on from, and where their tokens are kept, if its caller wants that.
    pub token_log: Option<Arc<TokenLog>>,
    /// The memory that the response's encoder keeps of the request.
    pub encoder_bytes: usize,
}

/// One prompt of a [`PreparedRequest`].
pub(crate) struct PreparedPrompt {
    pub tokens: Vec<u32>,
    /// The decoded images, each with its first position.
    pub images: Vec<(usize, Picture)>,
    /// The most tokens in each reply to it. They fit the context.
    pub max_tokens: usize,
    /// The length of its text if the response is to repeat that, and else 0.
    pub echo_bytes: usize,
    /// Its [outline](Self::outline), if it has images and that has been asked for.
    pub(super) outline: OnceLock<Vec<u32>>,
}

impl PreparedRequest {
    /// The number of replies to all prompts.
    pub fn replies(&self) -> usize {
        self.prompts.len() * self.choices
    }

    /// The number of tokens in all prompts.
    pub fn prompt_tokens(&self) -> usize {
        self.prompts.iter().map(|prompt| prompt.tokens.len()).sum()
    }

    /// Whether to score the tokens of the prompts, and if so with how many alternatives.
    pub fn prompt_logprobs(&self) -> Option<usize> {
        self.logprobs.filter(|_| self.echo)
    }

    /// An estimate of the memory that it holds. Its grammar is counted in a pool of its own.
    pub fn bytes(&self) -> usize {
        let stops: usize = self.stops.iter().map(|stop| 64 + stop.len()).sum();
        let chat = self.chat.as_ref().map_or(0, |chat| 16 * chat.to_string().len());
        let chat = chat + self.origin.as_ref().map_or(0, Origin::bytes);
        let prompts: usize = self.prompts.iter().map(PreparedPrompt::bytes).sum();
        prompts + 8 * self.sampling.logit_bias.len() + stops + chat + self.encoder_bytes
    }

    /// The memory that its response may hold until it is sent. A single reply without log
    /// probabilities counts as nothing, since the request's slot in the queue covers it.
    pub fn response_bytes(&self) -> usize {
        let token = self.logprobs.map_or(64, scored_token_bytes);
        let reply = |prompt: &PreparedPrompt| {
            let scored = self.prompt_logprobs().map_or(0, |_| prompt.tokens.len());
            (scored + prompt.max_tokens) * token + prompt.echo_bytes
        };
        let is_plain = self.replies() == 1 && self.logprobs.is_none();
        if is_plain { 0 } else { self.choices * self.prompts.iter().map(reply).sum::<usize>() }
    }
}

impl PreparedPrompt {
    fn bytes(&self) -> usize {
        let images: usize = self.images.iter().map(|(_, picture)| picture.samples().len()).sum();
        4 * self.tokens.len() + images + self.echo_bytes
    }

    /// The position after this many `tokens` of the prompt, counted with one for each image.
    pub fn position_of(&self, tokens: usize) -> usize {
        self.images.iter().fold(tokens, |position, (start, picture)| {
            position + if *start < position { picture.positions() - 1 } else { 0 }
        })
    }

    /// Its tokens, with a hash of each image in place of that image's placeholders. This shows which
    /// prompts are likely to share a prefix. Only their [keys](Self::key) decide what is reused.
    pub fn outline(&self) -> &[u32] {
        if self.images.is_empty() {
            return &self.tokens;
        }
        self.outline.get_or_init(|| {
            let mut outline = self.tokens.clone();
            for (start, picture) in &self.images {
                let mut hasher = DefaultHasher::new();
                (picture.grid(), picture.samples()).hash(&mut hasher);
                outline[*start..][..picture.positions()].fill(hasher.finish() as u32);
            }
            outline
        })
    }

    /// Appends the prompt to an empty `key` of the prefix cache.
    pub fn key(&self, mut key: PrefixKey) -> PrefixKey {
        for (start, picture) in &self.images {
            key.extend(&self.tokens[key.tokens().len()..*start]);
            key.extend_image(&self.tokens[*start..][..picture.positions()], picture);
        }
        key.extend(&self.tokens[key.tokens().len()..]);
        key
    }
}
