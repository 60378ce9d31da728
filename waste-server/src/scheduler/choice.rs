//! Choosing the tokens of one reply.

use waste_model::{Constraint, Distribution, PrefixKey, Result, Sampler};

use super::reader::Reader;
use super::submission::ReplyHandle;
use crate::api::{FinishReason, Logprob, TokenLogprobs};
use crate::prepare::Grammar;
use crate::shared::Shared;

pub(super) struct Choice<'a> {
    pub shared: &'a Shared,
    pub handle: ReplyHandle,
    /// The prompt, and the reply so far.
    pub key: PrefixKey,
    sampler: Sampler,
    constraint: Option<Constraint>,
    reader: Reader<'a>,
    /// Why the reply has ended, once it has.
    pub reason: Option<FinishReason>,
}

impl<'a> Choice<'a> {
    /// A reply that has the tokens of an `earlier` try, and any that its grammar then forces.
    pub fn start(
        shared: &'a Shared,
        handle: ReplyHandle,
        key: PrefixKey,
        earlier: &[u32],
    ) -> Result<Self> {
        let request = handle.request();
        let mut sampling = request.sampling.clone();
        // The odd constant spreads the seeds of one order's replies over all 64 bits.
        let spread = (handle.index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        sampling.seed = sampling.seed.map(|seed| seed.wrapping_add(spread));
        let mut choice = Self {
            shared,
            key,
            sampler: Sampler::new(&sampling, shared.vocab())?,
            constraint: request.grammar.as_ref().map(Grammar::start),
            reader: Reader::new(shared.tokenizer(), request),
            reason: None,
            handle,
        };
        for &token in earlier {
            choice.constraint.iter_mut().try_for_each(|constraint| constraint.accept(token))?;
            choice.take_settled(token);
        }
        choice.take_forced().map(|()| choice)
    }

    pub fn prompt_len(&self) -> usize {
        self.handle.request().prompt.len()
    }

    pub fn reply(&self) -> &[u32] {
        &self.key.tokens()[self.prompt_len()..]
    }

    /// Adds the token that follows from `logits`, and any that the grammar then forces.
    pub fn advance(&mut self, logits: &[f32]) -> Result<()> {
        let token = match &mut self.constraint {
            Some(constraint) => constraint.sample(&mut self.sampler, logits)?,
            None => self.sampler.sample(logits),
        };
        let score = self.handle.request().logprobs.map(|alternatives| {
            let distribution = Distribution::new(logits);
            let score = |id: usize| Logprob {
                id: id as u32,
                logprob: distribution.log_probability(id) as f32,
            };
            let top = distribution.likeliest(alternatives).iter().copied().map(score).collect();
            TokenLogprobs { chosen: score(token as usize), top }
        });
        self.take(token, score);
        self.take_forced()
    }

    /// Forced tokens get no logits, so a reply that is scored takes them one at a time instead.
    fn take_forced(&mut self) -> Result<()> {
        let can_skip = self.handle.request().logprobs.is_none() && self.reason.is_none();
        let room = self.handle.request().max_tokens - self.reply().len();
        if let Some(constraint) = self.constraint.as_mut().filter(|_| can_skip) {
            constraint.forced(room)?.into_iter().for_each(|token| self.take_settled(token));
        }
        Ok(())
    }

    fn take_settled(&mut self, token: u32) {
        if self.reason.is_none() {
            self.sampler.accept(token);
            self.take(token, None);
        }
    }

    fn take(&mut self, token: u32, score: Option<TokenLogprobs>) {
        self.key.extend(&[token]);
        self.shared.metrics.generated_tokens.add(1);
        let is_last = self.reply().len() == self.handle.request().max_tokens;
        self.reason = self.reader.push(token, score, self.shared.model.is_eos(token), is_last);
        self.reader.take_steps().into_iter().for_each(|step| self.handle.send(Ok(step)));
    }
}
