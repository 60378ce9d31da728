//! Following a compiled grammar, token by token.

use std::fmt;
use std::panic::AssertUnwindSafe;

use llguidance::TokenParser;
use llguidance::panic_utils::catch_unwind;
use llguidance::toktrie::SimpleVob;

use super::budget::{Budget, MemoryLimit};
use super::error::{GrammarError, Result, explain};
use crate::Sampler;

/// The memory for one item of the parser, with room for its list to grow.
const ITEM_BYTES: u64 = 12;

/// A compiled grammar, and the place that one reply has reached in it. The reply ends with an
/// end-of-text token.
///
/// Each method gives a [`GrammarError`] if the grammar proves too complex to follow. A clone continues
/// independently from the same place, and costs far less than compiling the grammar again.
pub struct Constraint {
    parser: TokenParser,
    limit: u64,
    /// The estimated memory of the compiled grammar.
    grammar_bytes: u64,
    /// The estimated memory of the lexer, after the last step.
    lexer_bytes: u64,
    /// The number of Earley items that the parser keeps for the reply. Those made for a mask are freed.
    items: u64,
    /// After an error the parser is in no state to go on, so each later call repeats the error.
    fault: Option<GrammarError>,
    is_over: bool,
    /// Whether the reply goes on freely once the grammar proves too complex to follow.
    is_best_effort: bool,
}

impl Constraint {
    /// Fails unless a first token can be chosen.
    pub(super) fn start(
        parser: TokenParser,
        budget: &Budget,
        is_best_effort: bool,
    ) -> Result<Self> {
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
            is_best_effort,
        };
        constraint.step(|parser| {
            parser.start_without_prompt();
            // The lexer learns its limits from its first mask, and forced bytes would come before that.
            parser.parser.compute_bias(&*parser.bias_computer, &[]);
            Ok(())
        })?;
        constraint.mask().map(|_| constraint)
    }

    /// An estimate of the RAM that the constraint holds now.
    pub fn memory_estimate(&self) -> u64 {
        self.grammar_bytes + self.lexer_bytes + ITEM_BYTES * self.items
    }

    /// Has `sampler` choose among the tokens that may come next, and advances past that token.
    pub fn sample(&mut self, sampler: &mut Sampler, logits: &[f32]) -> Result<u32> {
        let token = match self.mask() {
            Ok(mask) => sampler.sample_among(logits, Some(mask.as_slice())),
            Err(_) if self.has_let_go() => sampler.sample(logits),
            Err(error) => return Err(error),
        };
        self.accept(token).map(|()| token)
    }

    /// Whether the grammar has been given up, so that any token may come.
    fn has_let_go(&self) -> bool {
        self.is_best_effort && self.fault.as_ref().is_some_and(GrammarError::is_over_limit)
    }

    /// Advances past the tokens that must come next, up to `most`, and returns them. They need no
    /// logits, so a model can take them all in one pass. The sampler should [accept](Sampler::accept)
    /// them.
    pub fn forced(&mut self, most: usize) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        while !self.is_over && tokens.len() < most {
            let more = self.advance(|parser| match parser.stopped() {
                true => Ok(vec![parser.token_env.tok_trie().eos_token()]),
                false => Ok(parser.compute_ff_tokens()),
            });
            let mut more = if self.has_let_go() { Vec::new() } else { more? };
            if more.is_empty() {
                break;
            }
            more.truncate(most - tokens.len());
            more.iter().try_for_each(|&token| self.accept(token))?;
            tokens.extend(more);
        }
        Ok(tokens)
    }

    /// Advances past a token that was chosen elsewhere, or fails if the grammar forbids it.
    pub fn accept(&mut self, token: u32) -> Result<()> {
        let is_eos = self.parser.token_env.tok_trie().eos_tokens().contains(&token);
        self.is_over |= is_eos;
        let outcome = self.advance(|parser| {
            if !(is_eos && parser.stopped()) {
                parser.consume_token(token).map_err(explain)?;
                parser.check_stop().map_err(explain)?;
            }
            Ok(())
        });
        if self.has_let_go() { Ok(()) } else { outcome }
    }

    /// The set of tokens that may come next.
    fn mask(&mut self) -> Result<SimpleVob> {
        if self.advance(|parser| Ok(parser.stopped()))? {
            return Ok(self.parser.token_env.tok_trie().eos_token_set());
        }
        // The mask reuses this result. Computing it separately lets the items of forced bytes be counted.
        self.advance(|parser| Ok(parser.compute_ff_tokens()))?;
        self.step(|parser| parser.compute_mask().map_err(explain))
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
        if let Some(error) = &self.fault {
            return Err(error.clone());
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| Ok(work(&mut self.parser))));
        let result = outcome.map_err(explain).flatten().and_then(|value| {
            let lexer = self.parser.parser.lexer_stats();
            // Each state also has a bit for each terminal.
            self.lexer_bytes = (lexer.num_bytes + lexer.num_states * lexer.num_regexps / 8) as u64;
            if let Some(error) = self.parser.parser.get_error() {
                Err(explain(error.message()))
            } else if self.memory_estimate() > self.limit {
                Err(explain(format_args!("following it is over {}", MemoryLimit(self.limit))))
            } else {
                Ok(value)
            }
        });
        result.inspect_err(|error| self.fault = Some(error.clone()))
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
