//! How well a model predicts a text, alone or against another.

use std::hash::{DefaultHasher, Hasher};
use std::ops::{ControlFlow, Range};
use std::path::Path;

use waste_io::Ram;
use waste_kernels::Floats;
use waste_tokenizer::{Mode, Tokenizer};

use crate::{
    Distribution, Error, KvBits, Logits, Model, Observer, Options, Plan, Precision, Progress,
    Result, Route, Segment, Session,
};

/// The most memory for a base model's logits. A window whose logits need more is run in blocks,
/// by each model in turn. A block goes on from the state of the one before it.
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
    held_bytes: usize,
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
        Self { window: 512, max_windows: usize::MAX, held_bytes: HELD_BYTES }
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
    /// Both have the context of a window. The base model is [exact](Precision::Exact), keeps its
    /// attention caches at 32 bits, and runs all its experts in batches as large as fit, with no
    /// preference for cached ones and no limit of its own on the cache, on the CPU. The budget of
    /// `options`, given or automatic, covers the two models and the logits that
    /// [`measure`](Self::measure) holds.
    pub fn share(&self, model: &Path, base: &Path, options: &Options) -> Result<[Options; 2]> {
        self.validate()?;
        let ours = options.clone().context(self.window).budget(0).drafts(false);
        let exact = ours
            .clone()
            .gpu(crate::GpuChoice::Off)
            .precision(Precision::Exact)
            .kv_bits(KvBits::F32);
        let mut theirs = exact.chunk(0).reserve(0).experts_per_token(0).prefer_cached(0.0);
        theirs.most_cache = None;
        theirs.mirrors.clear();
        let plans = [Plan::for_container(model, &ours)?, Plan::for_container(base, &theirs)?];
        let vocab = waste_format::Manifest::load(base)?.model().vocab;
        let held = (self.held_rows(vocab) * vocab * size_of::<f32>()) as u64;
        // The limits of one automatic budget hold for the two together.
        let ram = Ram::detect();
        let limit = crate::plan::automatic_limit(ram).unwrap_or(u64::MAX);
        let fits = held + plans[0].floor_bytes + plans[1].floor_bytes <= limit;
        let streams = options.stream_trunk || (options.budget == 0 && !fits);
        let floors =
            plans.each_ref().map(|p| if streams { p.streaming_floor_bytes } else { p.floor_bytes });
        let floor = held + floors[0] + floors[1];
        let wants = [0, 1].map(|which| plans[which].budget_bytes.saturating_sub(floors[which]));

        let context = self.window;
        let spare = match options.budget {
            0 => {
                if let Some(available) = ram.available.filter(|&free| free < floor) {
                    return Err(Error::NotEnoughRam { available, floor, context });
                }
                limit.saturating_sub(floor).min(wants[0] + wants[1])
            }
            budget => budget.checked_sub(floor).ok_or(Error::Budget {
                budget,
                floor,
                context,
                may_stream: streams,
            })?,
        };
        let first = u128::from(spare) * u128::from(wants[0]);
        let first = (first / u128::from(wants[0] + wants[1]).max(1)) as u64;
        let budgets = [floors[0] + first, floors[1] + (spare - first)];
        Ok([ours.budget(budgets[0]), theirs.budget(budgets[1])]
            .map(|each| each.stream_trunk(streams)))
    }

    /// Scores `text`, in which markers stay text. `on_window` receives the score so far.
    /// Only the windows that are scored are encoded, and one is held at a time.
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
        let (tokenizer, vocab) = (model.tokenizer()?, model.manifest().model().vocab);
        let summary = self.summarize(tokenizer, text)?;
        if let Some(base) = base {
            let theirs = base.tokenizer().ok().map(|tokenizer| self.summarize(tokenizer, text));
            if base.manifest().model().vocab != vocab
                || theirs.transpose()?.is_some_and(|theirs| theirs != summary)
            {
                let (model, base) = (model.dir().into(), base.dir().into());
                return Err(Error::OtherVocabulary { model, base });
            }
        }
        let total_windows = summary.tokens / self.window;

        let rows = if base.is_some() { self.held_rows(vocab) } else { self.window };
        let mut held = Floats::try_zeros(if base.is_some() { rows * vocab } else { 0 })
            .ok_or_else(|| Error::OutOfMemory { what: "the base model's logits".into() })?;
        let mut session = model.session()?;
        let mut base =
            base.map(|base| base.session().map(|session| (base, session))).transpose()?;
        let (mut sums, mut score) = (Sums::default(), None);
        self.each_window(tokenizer, text, |index, window| {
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
            Ok(())
        })?;
        score.ok_or(Error::TextTooShort { tokens: summary.tokens, window: self.window })
    }

    fn summarize(&self, tokenizer: &Tokenizer, text: &str) -> Result<TokenSummary> {
        let most = self.window.saturating_mul(self.max_windows);
        let (mut tokens, mut hasher) = (0, DefaultHasher::new());
        tokenizer.encode_each(text, Mode::Text, |id| {
            hasher.write_u32(id);
            tokens += 1;
            if tokens == most { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
        Ok(TokenSummary { tokens, digest: hasher.finish() })
    }

    /// Hands over each window with its number, and holds no other ids.
    fn each_window(
        &self,
        tokenizer: &Tokenizer,
        text: &str,
        mut each: impl FnMut(usize, &[u32]) -> Result<()>,
    ) -> Result<()> {
        let (mut window, mut done, mut result) = (Vec::new(), 0, Ok(()));
        tokenizer.encode_each(text, Mode::Text, |id| {
            window.push(id);
            if window.len() == self.window {
                result = each(done, &window);
                window.clear();
                done += 1;
            }
            let ends = result.is_err() || done == self.max_windows;
            if ends { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
        result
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

    /// The scored positions of a block. The blocks are even, since a last one of a few tokens would
    /// be rounded as in decoding.
    fn held_rows(&self, vocab: usize) -> usize {
        let (most, scored) = (self.held_bytes / (vocab * size_of::<f32>()), self.scored().len());
        scored.div_ceil(scored.div_ceil(most.max(1)))
    }
}

/// The count and a hash of the ids that a measurement takes from a text. They show whether two
/// tokenizers agree.
#[derive(PartialEq)]
struct TokenSummary {
    tokens: usize,
    digest: u64,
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
    let mut rows = ScoredLogits { observer, first: block.start, take };
    model.forward(&mut [Segment::new(session, tokens).logits(Logits::All)], &mut rows)
}

/// An observer that hands the logits from position `first` on to `take`.
struct ScoredLogits<'a, F> {
    observer: &'a mut dyn Observer,
    first: usize,
    take: F,
}

impl<F: FnMut(usize, &[f32])> Observer for ScoredLogits<'_, F> {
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

/// Running totals over the scored tokens. NLL is the negative log-likelihood.
#[derive(Default)]
struct Sums {
    tokens: usize,
    nll: f64,
    base_nll: f64,
    kl: f64,
    agreed: usize,
}

impl Sums {
    fn add(&mut self, logits: &[f32], base: Option<&[f32]>, next: usize) {
        let ours = Distribution::new(logits);
        self.tokens += 1;
        self.nll -= ours.log_probability(next);
        if let Some(base) = base.map(Distribution::new) {
            self.base_nll -= base.log_probability(next);
            self.kl += base.divergence(&ours);
            self.agreed += usize::from(base.best() == ours.best());
        }
    }

    fn score(&self, windows: usize, total_windows: usize, has_base: bool) -> Score {
        let mean = |sum: f64| sum / self.tokens as f64;
        let base = has_base.then(|| Comparison {
            perplexity: mean(self.base_nll).exp(),
            kl: mean(self.kl),
            top1: mean(self.agreed as f64),
        });
        let perplexity = mean(self.nll).exp();
        Score { windows, total_windows, tokens: self.tokens, perplexity, base }
    }
}

#[cfg(test)]
mod tests {
    use waste_format::synth::{self, Shape};

    use super::*;

    /// Counts the tokens times layers of all passes, and the passes.
    #[derive(Default)]
    struct Work {
        units: u64,
        passes: usize,
    }

    impl Observer for Work {
        fn progress(&mut self, progress: Progress) -> ControlFlow<()> {
            if progress.done == progress.total {
                self.units += progress.total;
                self.passes += 1;
            }
            ControlFlow::Continue(())
        }
    }

    #[test]
    fn a_window_in_blocks_has_the_same_score_for_the_same_work() {
        let options = Options::default().precision(Precision::Exact).context(32).threads(1);
        let (shape, dirs) = (Shape::Tiny, [(); 2].map(|()| tempfile::tempdir().unwrap()));
        let [model, base] = [0, 1].map(|seed| {
            synth::write(dirs[seed].path(), &shape.config(), &shape.settings(), seed as u64)
                .unwrap();
            Model::open(&dirs[seed], &options).unwrap()
        });
        let row_bytes = model.manifest().model().vocab * size_of::<f32>();
        let [(whole, once), (split, in_blocks)] = [HELD_BYTES, 4 * row_bytes].map(|held_bytes| {
            let (text, mut work) = ("The ferry waits for the tide. ".repeat(3), Work::default());
            let perplexity = Perplexity { held_bytes, ..Perplexity::new().window(32) };
            (perplexity.measure(&model, Some(&base), &text, &mut work, |_| ()).unwrap(), work)
        });
        assert_eq!((in_blocks.units, in_blocks.passes), (once.units, 4 * once.passes));
        assert_eq!((whole.tokens, split.tokens), (30, 30));
        let figures = |score: Score| {
            let Comparison { perplexity, kl, top1 } = score.base.unwrap();
            [score.perplexity.ln(), perplexity.ln(), kl, top1]
        };
        for (whole, split) in figures(whole).into_iter().zip(figures(split)) {
            assert!((whole - split).abs() < 1e-4, "{whole} against {split}");
        }
    }
}
