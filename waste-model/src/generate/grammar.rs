//! Constrained decoding: the grammars of `waste-sample`, bound to a model and to this crate's error.

use crate::{Model, Result, Sampler};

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
#[derive(Debug)]
pub struct Grammars(waste_sample::Grammars);

impl Grammars {
    /// Indexes the model's vocabulary, which takes up to a second.
    pub fn new(model: &Model) -> Result<Self> {
        model.tokenizer()?;
        let tokenizer = model.tokenizer.clone().expect("the model has a tokenizer");
        Ok(Self(waste_sample::Grammars::new(
            tokenizer,
            model.manifest().model().vocab,
            &model.eos_ids,
        )?))
    }

    /// Sets about the most RAM that compiling or following a grammar may take. The default is 96 MiB.
    #[must_use]
    pub fn limit(self, bytes: u64) -> Self {
        Self(self.0.limit(bytes))
    }

    /// The most RAM that indexing a vocabulary of this size takes.
    pub fn memory_estimate(vocab: usize) -> u64 {
        waste_sample::Grammars::memory_estimate(vocab)
    }

    /// Compiles a grammar in llguidance's dialect of Lark, as [`waste_sample::Grammars::lark`] does.
    ///
    /// # Errors
    ///
    /// [`Error::Grammar`](crate::Error::Grammar) if it is malformed, allows nothing, or is over a limit,
    /// which the error names.
    pub fn lark(&self, grammar: &str) -> Result<Constraint> {
        Ok(Constraint(self.0.lark(grammar)?))
    }

    /// Compiles a grammar in llama.cpp's GBNF, as [`waste_sample::Grammars::gbnf`] does. It fails as
    /// [`lark`](Self::lark) does.
    pub fn gbnf(&self, grammar: &str) -> Result<Constraint> {
        Ok(Constraint(self.0.gbnf(grammar)?))
    }

    /// Compiles a grammar in GBNF for the answer in a reply that may also have thoughts and markup, as
    /// [`waste_sample::Grammars::gbnf_within`] does. It fails as [`lark`](Self::lark) does.
    pub fn gbnf_within(&self, grammar: &str, frame: Option<&str>) -> Result<Constraint> {
        Ok(Constraint(self.0.gbnf_within(grammar, frame)?))
    }
}

/// A compiled grammar, and the place that one reply has reached in it. The reply ends with an
/// end-of-text token.
///
/// Each method gives [`Error::Grammar`](crate::Error::Grammar) if the grammar proves too complex to
/// follow. A clone continues independently from the same place, and costs far less than compiling the
/// grammar again.
#[derive(Clone, Debug)]
pub struct Constraint(waste_sample::Constraint);

impl Constraint {
    /// An estimate of the RAM that the constraint holds now.
    pub fn memory_estimate(&self) -> u64 {
        self.0.memory_estimate()
    }

    /// Has `sampler` choose among the tokens that may come next, and advances past that token.
    pub fn sample(&mut self, sampler: &mut Sampler, logits: &[f32]) -> Result<u32> {
        Ok(self.0.sample(sampler, logits)?)
    }

    /// Advances past the tokens that must come next, up to `most`, and returns them. They need no
    /// logits, so a model can take them all in one pass. The sampler should [accept](Sampler::accept)
    /// them.
    pub fn forced(&mut self, most: usize) -> Result<Vec<u32>> {
        Ok(self.0.forced(most)?)
    }

    /// Advances past a token that was chosen elsewhere, or fails if the grammar forbids it.
    pub fn accept(&mut self, token: u32) -> Result<()> {
        Ok(self.0.accept(token)?)
    }
}
