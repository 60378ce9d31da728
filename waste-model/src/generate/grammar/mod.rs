//! Constrained decoding: replies that follow a grammar.
//!
//! llguidance compiles and follows grammars. It recurses and multiplies freely while it compiles, and
//! cannot be stopped, so each grammar is first measured against a memory budget.

mod budget;
mod constraint;
mod failure;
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
use self::failure::failure;
use crate::{Model, Result};

/// A model's vocabulary, indexed so that grammars can be matched against it.
///
/// ```
/// use waste_model::{Grammars, Model, Options, Sampler, Sampling, format::synth};
///
/// # let dir = tempfile::tempdir()?;
/// # let (dir, shape) = (dir.path(), synth::Shape::Tiny);
/// # synth::write(dir, &shape.config(), &shape.settings(), 1)?;
/// let model = Model::open(dir, &Options::default())?;
/// let mut constraint = Grammars::new(&model)?.lark(r#"start: "yes" | "no""#)?;
/// let mut sampler = Sampler::new(&Sampling::new(), model.manifest().model().vocab)?;
/// let mut session = model.session()?;
/// let mut reply = vec![constraint.sample(&mut sampler, model.eval(&mut session, &[63], &mut ())?)?];
/// reply.extend(constraint.forced(usize::MAX)?);
/// assert!(model.is_eos(reply.pop().unwrap()));
/// assert!(["yes", "no"].contains(&&*model.tokenizer()?.decode(&reply)));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Grammars {
    factory: ParserFactory,
    limit: u64,
}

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
            let ids = self.tokenizer.encode(text, Mode::Text);
            ids.unwrap_or_else(|_| self.trie.greedy_tokenize(text.as_bytes()))
        })
    }
}

impl Grammars {
    /// Indexes the model's vocabulary, which takes up to a second.
    pub fn new(model: &Model) -> Result<Self> {
        model.tokenizer()?;
        let tokenizer = model.tokenizer.clone().expect("the model has a tokenizer");
        let vocab = model.manifest().model().vocab as u32;
        let ends: Vec<_> = model.eos_ids().filter(|&id| id < vocab).collect();
        let &eos = ends.first().ok_or_else(|| failure("the model has no end-of-text token"))?;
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
        let mut factory = ParserFactory::new_simple(&vocabulary).map_err(failure)?;
        factory.quiet();
        Ok(Self { factory, limit: 0 }.limit(96 << 20))
    }

    /// About the most RAM that compiling a grammar, or following it, may take; 96 MiB by default.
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
    /// The grammar is compiled on a thread of its own, so the caller's stack may be small.
    ///
    /// # Errors
    ///
    /// [`Error::Grammar`](crate::Error::Grammar) if it is malformed, allows nothing, or is over a limit,
    /// which the error names.
    pub fn lark(&self, grammar: &str) -> Result<Constraint> {
        on_large_stack(|| self.compile(grammar, Budget::new(self.limit)))
    }

    /// As [`lark`](Self::lark), from a grammar in llama.cpp's GBNF, of up to 512 rules and 1 MiB.
    ///
    /// The parts between recursive rules are matched greedily. So a text cannot be written if one
    /// of them could run on into what follows it. None that the grammar forbids ever is.
    pub fn gbnf(&self, grammar: &str) -> Result<Constraint> {
        on_large_stack(|| {
            let mut budget = Budget::new(self.limit);
            self.compile(&gbnf::to_lark(grammar, &mut budget).map_err(failure)?, budget)
        })
    }

    fn compile(&self, grammar: &str, mut budget: Budget) -> Result<Constraint> {
        let can_force = lark::check(grammar, &mut budget).map_err(failure)?.can_force;
        let options = if can_force { "" } else { "\n%llguidance {\"no_forcing\": true}\n" };
        let grammar = TopLevelGrammar::from_lark(format!("{grammar}{options}"));
        let parser = self.factory.create_parser(grammar);
        Constraint::start(parser.map_err(failure)?, &budget)
    }
}

/// The part of the stack that compiling uses is paid for by the grammar's budget.
fn on_large_stack(compile: impl FnOnce() -> Result<Constraint> + Send) -> Result<Constraint> {
    if has_large_stack() {
        return compile();
    }
    thread::scope(|scope| {
        let refusal = |cause| failure(format_args!("no thread can be started for it: {cause}"));
        let thread = spawn_with_large_stack(scope, "grammar", compile).map_err(refusal)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

impl fmt::Debug for Grammars {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Grammars").finish_non_exhaustive()
    }
}
