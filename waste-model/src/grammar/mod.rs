//! Constrained decoding: replies that follow a grammar.

mod gbnf;

use std::fmt::{self, Display};
use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use llguidance::{Matcher, ParserFactory};
use waste_tokenizer::{Mode, Tokenizer};

use crate::{Error, Model, Result, Sampler};

/// About the memory of one state of the lexer. A string of bounded length needs a few for each
/// character.
const STATE_BYTES: u64 = 1600;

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
    eos: u32,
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

fn failure(cause: impl Display) -> Error {
    let reason = cause.to_string();
    // The lines between these quote the grammar.
    let lines =
        reason.lines().enumerate().filter(|(n, line)| *n == 0 || line.starts_with("error: "));
    let lines: Vec<_> = lines.map(|(_, line)| line.trim_start_matches("error: ")).collect();
    Error::Grammar { reason: lines.join(" ").chars().take(500).collect() }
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
        factory.limits_mut().verbose_errors = false;
        Ok(Self { factory, eos }.limit(96 << 20))
    }

    /// About the most RAM that a [`Constraint`] takes before it gives up; 96 MiB by default.
    #[must_use]
    pub fn limit(mut self, bytes: u64) -> Self {
        self.factory.limits_mut().max_lexer_states = (bytes / STATE_BYTES) as usize;
        self
    }

    /// The most RAM that indexing a vocabulary of this size takes.
    pub fn memory_estimate(vocab: usize) -> u64 {
        (1 << 20) + 400 * vocab as u64
    }

    /// The constraint for one reply, from a grammar in llguidance's dialect of Lark, such as
    /// [`Tokenizer::reply_grammar`] gives. `%json` embeds a JSON schema, and `<[7]>` is token 7.
    ///
    /// # Errors
    ///
    /// [`Error::Grammar`] if it is malformed or too large, or allows nothing.
    pub fn lark(&self, grammar: &str) -> Result<Constraint> {
        let parser = self.factory.create_parser(TopLevelGrammar::from_lark(grammar.into()));
        let mut matcher = Matcher::new(Ok(parser.map_err(failure)?));
        matcher.compute_mask_or_eos().map_err(failure)?;
        Ok(Constraint { matcher, eos: self.eos, is_over: false })
    }

    /// As [`lark`](Self::lark), from a grammar in llama.cpp's GBNF, of up to 512 rules and 1 MiB.
    ///
    /// The parts between recursive rules are matched greedily. So a text cannot be written if one
    /// of them could run on into what follows it. None that the grammar forbids ever is.
    pub fn gbnf(&self, grammar: &str) -> Result<Constraint> {
        self.lark(&gbnf::to_lark(grammar).map_err(failure)?)
    }
}

impl fmt::Debug for Grammars {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Grammars").finish_non_exhaustive()
    }
}

/// Where one reply stands in its grammar. The reply ends with an end-of-text token.
///
/// Each method gives [`Error::Grammar`] if the grammar proves too complex to follow.
pub struct Constraint {
    matcher: Matcher,
    eos: u32,
    is_over: bool,
}

impl Constraint {
    /// Has `sampler` choose among the tokens that may come next, and goes past that token.
    pub fn sample(&mut self, sampler: &mut Sampler, logits: &[f32]) -> Result<u32> {
        let allowed = self.matcher.compute_mask_or_eos().map_err(failure)?;
        let token = sampler.sample_among(logits, Some(allowed.as_slice()));
        self.accept(token).map(|()| token)
    }

    /// Goes past the tokens that must come next, up to `most`, and gives them. They need no logits, so
    /// a model can take them all in one pass. The sampler should [accept](Sampler::accept) them.
    pub fn forced(&mut self, most: usize) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        while !self.is_over && tokens.len() < most {
            let mut more = match self.matcher.is_stopped() {
                true => vec![self.eos],
                false => self.matcher.compute_ff_tokens(),
            };
            if let Some(cause) = self.matcher.get_error() {
                return Err(failure(cause));
            } else if more.is_empty() {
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
        let is_eos =
            self.matcher.tok_env().map_err(failure)?.tok_trie().eos_tokens().contains(&token);
        self.is_over |= is_eos;
        match is_eos && self.matcher.is_stopped() {
            true => Ok(()),
            false => self.matcher.consume_token(token).map_err(failure),
        }
    }
}

impl fmt::Debug for Constraint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Constraint").field("is_over", &self.is_over).finish_non_exhaustive()
    }
}
