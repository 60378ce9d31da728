//! Constrained decoding: replies that follow a grammar.
//!
//! llguidance compiles and follows grammars. It recurses and multiplies freely while it compiles, and
//! cannot be stopped, so each grammar is first measured against a memory budget.

mod budget;
mod constraint;
mod error;
mod gbnf;
mod lark;
mod pattern;
mod schema;

use std::sync::Arc;
use std::{fmt, thread};

use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use waste_tokenizer::{Mode, Tokenizer, has_large_stack, spawn_with_large_stack};

use self::budget::Budget;
pub use self::constraint::Constraint;
pub use self::error::GrammarError;
use self::error::{Result, explain};

/// Compiles grammars against one vocabulary, which it indexes once.
///
/// ```no_run
/// use waste_sample::{Grammars, Sampler, Sampling};
/// use waste_tokenizer::Tokenizer;
///
/// # let logits = vec![0.0; 49_155];
/// let tokenizer = Tokenizer::open("granite.waste")?;
/// let eos_ids = Vec::from_iter(tokenizer.eos_id());
/// let grammars = Grammars::new(tokenizer.into(), logits.len(), &eos_ids)?;
/// let mut constraint = grammars.lark(r#"start: "yes" | "no""#)?;
/// let mut sampler = Sampler::new(&Sampling::new(), logits.len())?;
/// let token = constraint.sample(&mut sampler, &logits)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Grammars {
    factory: ParserFactory,
    limit: u64,
}

/// The tokenizer, in the form that llguidance needs.
struct Vocabulary {
    trie: TokTrie,
    tokenizer: Arc<Tokenizer>,
}

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        self.trie.tokenize_with_greedy_fallback(bytes, |text| {
            // A tokenizer may rewrite the text, or have added words that the model has no rows for.
            let is_faithful = |ids: &Vec<u32>| {
                ids.iter().all(|&id| (id as usize) < self.trie.vocab_size())
                    && self.tokenizer.decode_bytes(ids) == text.as_bytes()
            };
            let ids = self.tokenizer.encode(text, Mode::Text).ok().filter(is_faithful);
            ids.unwrap_or_else(|| self.trie.greedy_tokenize(text.as_bytes()))
        })
    }
}

impl Grammars {
    /// Indexes the vocabulary of a model that has `vocab` logits and ends a text with any of `eos_ids`.
    /// This takes up to a second.
    pub fn new(tokenizer: Arc<Tokenizer>, vocab: usize, eos_ids: &[u32]) -> Result<Self> {
        let vocab = vocab as u32;
        let ends: Vec<_> = eos_ids.iter().copied().filter(|&id| id < vocab).collect();
        let &eos = ends.first().ok_or_else(|| explain("the model has no end-of-text token"))?;
        // The marker, which is never part of UTF-8, keeps a token from counting as text.
        let marker = TokTrie::SPECIAL_TOKEN_MARKER;
        let spell = |id| match tokenizer.token_bytes(id) {
            Some(bytes) if !tokenizer.is_control(id) && !bytes.contains(&marker) => bytes.to_vec(),
            _ => [&[marker], format!("[{id}]").as_bytes()].concat(),
        };
        let words: Vec<_> = (0..vocab).map(spell).collect();
        let trie = TokTrie::from(&TokRxInfo::new(vocab, eos), &words).with_eos_tokens(&ends);
        drop(words);

        let vocabulary: TokEnv = Arc::new(Vocabulary { trie, tokenizer });
        let mut factory = ParserFactory::new_simple(&vocabulary).map_err(explain)?;
        factory.quiet();
        Ok(Self { factory, limit: 0 }.limit(96 << 20))
    }

    /// Sets about the most RAM that compiling or following a grammar may take. The default is 96 MiB.
    #[must_use]
    pub fn limit(mut self, bytes: u64) -> Self {
        *self.factory.limits_mut() = budget::parser_limits(bytes);
        self.limit = bytes;
        self
    }

    /// The most RAM that indexing a vocabulary of this size takes.
    pub fn memory_estimate(vocab: usize) -> u64 {
        (1 << 20) + 400 * vocab as u64
    }

    /// The constraint for one reply, from a grammar in llguidance's dialect of Lark, such as
    /// [`Tokenizer::reply_grammar`] gives. `%json` embeds a JSON schema, and `<[7]>` is token 7.
    ///
    /// With the line `%llguidance {"best_effort": true}`, a reply for which the grammar proves too
    /// complex to follow goes on without it, instead of failing.
    ///
    /// The grammar is compiled on a thread of its own, so the caller's stack may be small.
    ///
    /// # Errors
    ///
    /// If the grammar is malformed, allows nothing, or is over a limit,
    /// which the error names.
    pub fn lark(&self, grammar: &str) -> Result<Constraint> {
        on_large_stack(|| self.compile(grammar, Budget::new(self.limit)))
    }

    /// As [`lark`](Self::lark), from a grammar in llama.cpp's GBNF, of up to 512 rules and 1 MiB.
    ///
    /// The parts between recursive rules are matched greedily. A text that the grammar allows is
    /// therefore out of reach if one such part could run on into what follows it. A text that the
    /// grammar forbids is never written.
    pub fn gbnf(&self, grammar: &str) -> Result<Constraint> {
        self.gbnf_within(grammar, None)
    }

    /// As [`gbnf`](Self::gbnf), for the answer in a reply that may also have thoughts and markup.
    ///
    /// `frame` is what [`Tokenizer::reply_grammar`] gives for a request without tools whose
    /// `response_format` is `json_object`. The text of `grammar` takes the place of that object. Without
    /// a frame it is the whole reply.
    pub fn gbnf_within(&self, grammar: &str, frame: Option<&str>) -> Result<Constraint> {
        on_large_stack(|| {
            let mut budget = Budget::new(self.limit);
            self.compile(&gbnf::to_lark(grammar, frame, &mut budget).map_err(explain)?, budget)
        })
    }

    fn compile(&self, grammar: &str, mut budget: Budget) -> Result<Constraint> {
        let lark::Options { can_force, is_best_effort } =
            lark::check(grammar, &mut budget).map_err(explain)?;
        let options = if can_force { "" } else { "\n%llguidance {\"no_forcing\": true}\n" };
        let grammar = TopLevelGrammar::from_lark(format!("{grammar}{options}"));
        let parser = self.factory.create_parser(grammar);
        Constraint::start(parser.map_err(explain)?, &budget, is_best_effort)
    }
}

/// Runs `compile` on a thread with a large stack. The grammar's budget covers the part that it uses.
fn on_large_stack(compile: impl FnOnce() -> Result<Constraint> + Send) -> Result<Constraint> {
    if has_large_stack() {
        return compile();
    }
    thread::scope(|scope| {
        let refusal = |cause| explain(format_args!("no thread can be started for it: {cause}"));
        let thread = spawn_with_large_stack(scope, "grammar", compile).map_err(refusal)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

impl fmt::Debug for Grammars {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Grammars").finish_non_exhaustive()
    }
}
