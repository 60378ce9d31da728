//! Following a compiled grammar, token by token.

use std::fmt;
use std::panic::AssertUnwindSafe;

use llguidance::TokenParser;
use llguidance::panic_utils::catch_unwind;
use llguidance::toktrie::SimpleVob;

use super::budget::{Budget, MemoryLimit};
use super::failure::failure;
use crate::{Error, Result, Sampler};

/// The memory for one item of the parser, with room for its list to grow.
const ITEM_BYTES: u64 = 12;

/// Where one reply stands in its grammar. The reply ends with an end-of-text token.
///
/// Each method gives [`Error::Grammar`] if the grammar proves too complex to follow. A clone goes its
/// own way from the same place, and costs far less than compiling the grammar again.
pub struct Constraint {
    parser: TokenParser,
    limit: u64,
    /// The estimated memory of the compiled grammar.
    grammar_bytes: u64,
    /// The estimated memory of the lexer, after the last step.
    lexer_bytes: u64,
    /// The parser keeps the items that it makes for the reply, but not those that it makes for a mask.
    items: u64,
    /// After an error the parser is in no state to go on, so each later call repeats the error.
    fault: Option<String>,
    is_over: bool,
}

impl Constraint {
    /// Fails unless a first token can be chosen.
    pub(super) fn start(parser: TokenParser, budget: &Budget) -> Result<Self> {
        // Most of what compiling takes is freed when it ends.
        let (limit, grammar_bytes) = (budget.limit(), budget.spent() / 4);
        let mut constraint = Self {
            parser,
            limit,
            grammar_bytes,
            lexer_bytes: 0,
            items: 0,
            fault: None,
            is_over: false,
        };
        constraint.step(|parser| {
            parser.start_without_prompt();
            // The lexer learns its limits from its first mask, and forced bytes would come before that.
            parser.parser.compute_bias(&*parser.bias_computer, &[]);
            Ok(())
        })?;
        constraint.mask().map(|_| constraint)
    }

    /// About the RAM that it holds now.
    pub fn memory_estimate(&self) -> u64 {
        self.grammar_bytes + self.lexer_bytes + ITEM_BYTES * self.items
    }

    /// Has `sampler` choose among the tokens that may come next, and goes past that token.
    pub fn sample(&mut self, sampler: &mut Sampler, logits: &[f32]) -> Result<u32> {
        let token = sampler.sample_among(logits, Some(self.mask()?.as_slice()));
        self.accept(token).map(|()| token)
    }

    /// Goes past the tokens that must come next, up to `most`, and gives them. They need no logits, so
    /// a model can take them all in one pass. The sampler should [accept](Sampler::accept) them.
    pub fn forced(&mut self, most: usize) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        while !self.is_over && tokens.len() < most {
            let mut more = self.advance(|parser| match parser.stopped() {
                true => Ok(vec![parser.token_env.tok_trie().eos_token()]),
                false => Ok(parser.compute_ff_tokens()),
            })?;
            if more.is_empty() {
                break;
            }
            more.truncate(most - tokens.len());
            more.iter().try_for_each(|&token| self.accept(token))?;
            tokens.extend(more);
        }
        Ok(tokens)
    }

    /// Goes past a token that was settled otherwise, or fails if the grammar forbids it.
    pub fn accept(&mut self, token: u32) -> Result<()> {
        let is_eos = self.parser.token_env.tok_trie().eos_tokens().contains(&token);
        self.is_over |= is_eos;
        self.advance(|parser| {
            if !(is_eos && parser.stopped()) {
                parser.consume_token(token).map_err(failure)?;
                parser.check_stop().map_err(failure)?;
            }
            Ok(())
        })
    }

    fn mask(&mut self) -> Result<SimpleVob> {
        if self.advance(|parser| Ok(parser.stopped()))? {
            return Ok(self.parser.token_env.tok_trie().eos_token_set());
        }
        // The mask reuses this result. Apart from the mask, the items of forced bytes can be counted.
        self.advance(|parser| Ok(parser.compute_ff_tokens()))?;
        self.step(|parser| parser.compute_mask().map_err(failure))
    }

    /// As [`step`](Self::step), for work whose items the parser keeps.
    fn advance<T>(&mut self, work: impl FnOnce(&mut TokenParser) -> Result<T>) -> Result<T> {
        let before = self.parser.parser_stats().all_items;
        let result = self.step(work);
        self.items += self.parser.parser_stats().all_items.saturating_sub(before) as u64;
        result
    }

    /// Runs the parser, and fails for good if it panics, fails or goes over a limit.
    fn step<T>(&mut self, work: impl FnOnce(&mut TokenParser) -> Result<T>) -> Result<T> {
        if let Some(reason) = &self.fault {
            return Err(Error::Grammar { reason: reason.clone() });
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| Ok(work(&mut self.parser))));
        let result = outcome.map_err(failure).flatten().and_then(|value| {
            let lexer = self.parser.parser.lexer_stats();
            // Each state also has a bit for each terminal.
            self.lexer_bytes = (lexer.num_bytes + lexer.num_states * lexer.num_regexps / 8) as u64;
            if let Some(error) = self.parser.parser.get_error() {
                Err(failure(error.message()))
            } else if self.memory_estimate() > self.limit {
                Err(failure(format_args!("following it is over {}", MemoryLimit(self.limit))))
            } else {
                Ok(value)
            }
        });
        if let Err(Error::Grammar { reason }) = &result {
            self.fault = Some(reason.clone());
        }
        result
    }
}

impl Clone for Constraint {
    fn clone(&self) -> Self {
        // A plain clone would share the lexer, whose states and errors belong to one reply.
        // After a fault nothing touches the lexer, and a panic may have lost it.
        let parser = match self.fault {
            None => self.parser.deep_clone(),
            Some(_) => self.parser.clone(),
        };
        Self { parser, fault: self.fault.clone(), ..*self }
    }
}

impl fmt::Debug for Constraint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Constraint").field("is_over", &self.is_over).finish_non_exhaustive()
    }
}
