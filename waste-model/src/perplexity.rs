//! How well a model predicts a text, alone or against another.

use std::ops::{ControlFlow, Range};
use std::path::Path;

use waste_io::Ram;
use waste_tokenizer::Mode;

use crate::{
    Distribution, Error, Logits, Model, Observer, Options, Plan, Precision, Progress, Result,
    Route, Segment, Session,
};

/// The most memory for a base model's logits. A longer window takes turns between the models.
const HELD_BYTES: usize = 256 << 20;

/// A measurement of perplexity, as `llama-perplexity` makes it.
///
/// The text is cut into consecutive windows, each run from an empty state, and a shorter rest is
/// dropped. In a window of `n` tokens, the logits at positions `n / 2` to `n − 2` are scored
/// against the token that follows. No BOS token is added, since no supported model expects one.
#[derive(Clone, Debug)]
#[must_use]
pub struct Perplexity {
    window: usize,
    max_windows: usize,
}

/// The result of a [`Perplexity`] measurement, or of its windows so far.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Score {
    /// The windows scored.
    pub windows: usize,
    /// The windows in the whole measurement.
    pub total_windows: usize,
    /// The tokens scored.
    pub tokens: usize,
    /// `exp` of their mean negative log-likelihood.
    pub perplexity: f64,
    /// The comparison with the base model, if there is one.
    pub base: Option<Comparison>,
}

/// How far a model is from a base model.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Comparison {
    /// The perplexity of the base model.
    pub perplexity: f64,
    /// The mean of KL(base ‖ model), in nats.
    pub kl: f64,
    /// The share of positions where both have the same likeliest token.
    pub top1: f64,
}

impl Default for Perplexity {
    fn default() -> Self {
        Self { window: 512, max_windows: usize::MAX }
    }
}

impl Perplexity {
    /// All windows of 512 tokens.
    pub fn new() -> Self {
        Self::default()
    }

    /// The tokens in a window, from 3. A model needs a context of that size.
    pub fn window(self, tokens: usize) -> Self {
        Self { window: tokens, ..self }
    }

    /// The most windows to score, from 1.
    pub fn max_windows(self, windows: usize) -> Self {
        Self { max_windows: windows, ..self }
    }

    /// Options for opening the container `model` beside the container `base`, in that order.
    ///
    /// Both have the context of a window, and the base model is [exact](Precision::Exact). The
    /// budget of `options`, given or automatic, covers the two models and the logits that
    /// [`measure`](Self::measure) holds.
    pub fn share(&self, model: &Path, base: &Path, options: &Options) -> Result<[Options; 2]> {
        self.validate()?;
        let ours = options.clone().context(self.window).budget(0);
        let theirs = ours.clone().precision(Precision::Exact);
        let plans = [Plan::for_container(model, &ours)?, Plan::for_container(base, &theirs)?];
        let vocab = waste_format::Manifest::load(base)?.model().vocab;
        let held = (self.held_rows(vocab) * vocab * size_of::<f32>()) as u64;
        let floor = held + plans[0].floor_bytes + plans[1].floor_bytes;
        let wants = plans.each_ref().map(|plan| plan.budget_bytes - plan.floor_bytes);

        let context = self.window;
        let spare = match options.budget {
            0 => {
                let ram = Ram::detect();
                if let Some(available) = ram.available.filter(|&free| free < floor) {
                    return Err(Error::NotEnoughRam { available, floor, context });
                }
                // The limits of one automatic budget hold for the two together.
                let limit = crate::plan::automatic_limit(ram).unwrap_or(u64::MAX);
                limit.saturating_sub(floor).min(wants[0] + wants[1])
            }
            budget => budget.checked_sub(floor).ok_or(Error::Budget { budget, floor, context })?,
        };
        let first = u128::from(spare) * u128::from(wants[0]);
        let first = (first / u128::from(wants[0] + wants[1]).max(1)) as u64;
        let budgets = [plans[0].floor_bytes + first, plans[1].floor_bytes + (spare - first)];
        Ok([ours.budget(budgets[0]), theirs.budget(budgets[1])])
    }

    /// Scores `text`, in which markers stay text. `on_window` receives the score so far.
    ///
    /// # Errors
    ///
    /// [`Error::TextTooShort`] if the text does not fill a window, [`Error::OtherVocabulary`] if
    /// the models read it differently, and those of [`Model::forward`].
    pub fn measure(
        &self,
        model: &Model,
        base: Option<&Model>,
        text: &str,
        observer: &mut dyn Observer,
        mut on_window: impl FnMut(&Score),
    ) -> Result<Score> {
        self.validate()?;
        let ids = model.tokenizer()?.encode(text, Mode::Text)?;
        base.map_or(Ok(()), |base| same_vocabulary(model, base, text, &ids))?;
        let total_windows = (ids.len() / self.window).min(self.max_windows);
        let vocab = model.manifest().model().vocab;
        // The last token of a window is only predicted, so no pass checks it.
        if let Some(&id) = ids.iter().find(|&&id| id as usize >= vocab) {
            return Err(Error::UnknownToken { id, vocab });
        }

        let rows = if base.is_some() { self.held_rows(vocab) } else { self.window };
        let mut held = vec![0.0; if base.is_some() { rows * vocab } else { 0 }];
        let (mut session, mut base) = (model.session(), base.map(|base| (base, base.session())));
        let (mut sums, mut score) = (Sums::default(), None);
        for (index, window) in ids.chunks_exact(self.window).take(total_windows).enumerate() {
            session.reset();
            base.iter_mut().for_each(|(_, session)| session.reset());
            for start in self.scored().step_by(rows) {
                let block = start..self.scored().end.min(start + rows);
                if let Some((base, session)) = &mut base {
                    pass(base, session, window, block.clone(), observer, |row, logits| {
                        held[row * vocab..][..vocab].copy_from_slice(logits);
                    })?;
                }
                pass(model, &mut session, window, block, observer, |row, logits| {
                    let base = held.get(row * vocab..(row + 1) * vocab);
                    sums.add(logits, base, window[start + row + 1] as usize);
                })?;
            }
            on_window(score.insert(sums.score(index + 1, total_windows, base.is_some())));
        }
        score.ok_or(Error::TextTooShort { tokens: ids.len(), window: self.window })
    }

    fn validate(&self) -> Result<()> {
        let refuse = |name, reason: &str| Err(Error::Option { name, reason: reason.into() });
        match (self.window, self.max_windows) {
            (..3, _) => refuse("window", "needs at least 3 tokens, or none is scored"),
            (_, 0) => refuse("max_windows", "must be above 0"),
            _ => Ok(()),
        }
    }

    /// The positions of a window whose logits count.
    fn scored(&self) -> Range<usize> {
        self.window / 2..self.window - 1
    }

    fn held_rows(&self, vocab: usize) -> usize {
        (HELD_BYTES / (vocab * size_of::<f32>())).clamp(1, self.scored().len())
    }
}

fn same_vocabulary(model: &Model, base: &Model, text: &str, ids: &[u32]) -> Result<()> {
    let theirs = base.tokenizer().ok().map(|tokenizer| tokenizer.encode(text, Mode::Text));
    if base.manifest().model().vocab != model.manifest().model().vocab
        || theirs.transpose()?.is_some_and(|theirs| theirs != ids)
    {
        return Err(Error::OtherVocabulary { model: model.dir().into(), base: base.dir().into() });
    }
    Ok(())
}

/// Runs `window` up to the end of `block`, and hands over the logits in it, numbered from 0.
///
/// The unscored half goes in the same pass: its logits cost less than reading each expert again.
fn pass(
    model: &Model,
    session: &mut Session,
    window: &[u32],
    block: Range<usize>,
    observer: &mut dyn Observer,
    take: impl FnMut(usize, &[f32]),
) -> Result<()> {
    let tokens = &window[session.tokens().len()..block.end];
    let mut rows = Rows { observer, first: block.start, take };
    model.forward(&mut [Segment::new(session, tokens).logits(Logits::All)], &mut rows)
}

struct Rows<'a, F> {
    observer: &'a mut dyn Observer,
    first: usize,
    take: F,
}

impl<F: FnMut(usize, &[f32])> Observer for Rows<'_, F> {
    fn progress(&mut self, progress: Progress) -> ControlFlow<()> {
        self.observer.progress(progress)
    }

    fn logits(&mut self, _: usize, position: usize, logits: &[f32]) {
        if let Some(row) = position.checked_sub(self.first) {
            (self.take)(row, logits);
        }
    }

    fn route(&mut self, route: &Route) {
        self.observer.route(route);
    }
}

#[derive(Default)]
struct Sums {
    tokens: usize,
    surprise: f64,
    base_surprise: f64,
    kl: f64,
    agreed: usize,
}

impl Sums {
    fn add(&mut self, logits: &[f32], base: Option<&[f32]>, next: usize) {
        let ours = Distribution::new(logits);
        self.tokens += 1;
        self.surprise -= ours.log_probability(next);
        if let Some(base) = base.map(Distribution::new) {
            self.base_surprise -= base.log_probability(next);
            self.kl += base.divergence(&ours);
            self.agreed += usize::from(base.best() == ours.best());
        }
    }

    fn score(&self, windows: usize, total_windows: usize, has_base: bool) -> Score {
        let mean = |sum: f64| sum / self.tokens as f64;
        let base = has_base.then(|| Comparison {
            perplexity: mean(self.base_surprise).exp(),
            kl: mean(self.kl),
            top1: mean(self.agreed as f64),
        });
        let perplexity = mean(self.surprise).exp();
        Score { windows, total_windows, tokens: self.tokens, perplexity, base }
    }
}
