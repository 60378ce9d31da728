//! Timing one prompt and its reply.

use std::ops::ControlFlow;
use std::path::Path;

use crate::observer::{Stage, report};
use crate::{
    Generation, Generator, Model, Observer, Options, Profile, Result, Sampling, Stats, Timing,
};

/// What a prompt took, or what a reply took after its first token.
pub(super) struct Run {
    pub timing: Timing,
    pub profile: Profile,
    pub stats: Stats,
}

/// Counts the runs of a measurement as the second half of its progress.
pub(super) struct Progress<'a> {
    observer: &'a mut dyn Observer,
    done: usize,
    runs: usize,
}

impl<'a> Progress<'a> {
    pub fn new(observer: &'a mut dyn Observer, runs: usize) -> Self {
        Self { observer, done: 0, runs }
    }

    pub fn open(&mut self, dir: &Path, options: &Options) -> Result<Model> {
        Model::open_with(dir, options, self)
    }

    /// Samples a reply of `tokens` from the whole vocabulary, after a `prompt` of so many.
    pub fn run(&mut self, model: &Model, prompt: usize, tokens: usize) -> Result<(Run, Run)> {
        let (vocab, seed) = (model.manifest().model().vocab, self.done);
        let ids = Vec::from_iter((seed..seed + prompt).map(|id| (id % vocab) as u32));
        let sampling = Sampling::new().temperature(1.0).seed(seed as u64);
        let generation = Generation::new().sampling(sampling).max_tokens(tokens).ignore_eos(true);
        let snapshot = || (model.profile(), model.stats());
        let (start, mut middle) = (snapshot(), None);
        let reply = Generator::new(model)?.generate(&ids, &generation, self, |_| {
            middle.get_or_insert_with(snapshot);
            ControlFlow::Continue(())
        })?;
        let (end, middle) = (snapshot(), middle.unwrap_or_else(snapshot));
        self.done += 1;
        self.report()?;
        let between = |timing, from: &(Profile, Stats), to: &(Profile, Stats)| Run {
            timing,
            profile: to.0.since(&from.0),
            stats: to.1.since(&from.1),
        };
        Ok((between(reply.prefill, &start, &middle), between(reply.decode, &middle, &end)))
    }

    fn report(&mut self) -> Result<()> {
        report(self.observer, Stage::Measuring, self.runs + self.done, 2 * self.runs)
    }
}

/// Loading and passes only give the observer a chance to cancel.
impl Observer for Progress<'_> {
    fn progress(&mut self, _: crate::Progress) -> ControlFlow<()> {
        self.report().map_or(ControlFlow::Break(()), ControlFlow::Continue)
    }
}
