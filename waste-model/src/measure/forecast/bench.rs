//! Timing the engine on a stand-in.

use std::path::Path;
use std::time::{Duration, Instant};

use crate::observer::{Stage, report};
use crate::{Model, Observer, Options, Phase, Plan, Profile, Result};

const DECODE_TIME: Duration = Duration::from_millis(1200);
/// The two batches whose difference separates the fixed cost of an expert from the cost of each token.
pub(super) const BATCHES: [usize; 2] = [24, 128];

/// The seconds of one pass.
#[derive(Clone, Copy)]
pub(super) struct Times {
    pub matrices: f64,
    pub experts: f64,
    pub rest: f64,
    pub waiting: f64,
}

impl Times {
    fn of(profile: &Profile, passes: usize) -> Self {
        let sum = |phases: &[Phase]| {
            phases.iter().map(|&phase| profile.get(phase).time.as_secs_f64()).sum::<f64>()
                / passes as f64
        };
        Self {
            matrices: sum(&[Phase::Trunk, Phase::Hyper, Phase::Routing, Phase::Head]),
            experts: sum(&[Phase::Experts]),
            rest: sum(&[
                Phase::Embedding,
                Phase::Rows,
                Phase::Attention,
                Phase::Indexer,
                Phase::Other,
            ]),
            waiting: sum(&[Phase::Waiting]),
        }
    }

    pub fn busy(&self) -> f64 {
        self.matrices + self.experts + self.rest
    }
}

/// Runs the stand-in.
pub(super) struct Bench<'a> {
    pub dir: &'a Path,
    pub observer: &'a mut dyn Observer,
    pub steps: usize,
}

impl Bench<'_> {
    /// Writing the stand-in is the first half of the progress.
    fn report(&mut self) -> Result<()> {
        const STEPS: usize = 5;
        report(self.observer, Stage::Measuring, STEPS + self.steps, 2 * STEPS)
    }

    /// Times one token and each of the two batches, with every expert in RAM.
    pub fn cached(&mut self, options: &Options, bytes: u64) -> Result<(Times, [Times; 2])> {
        let options = options.clone().chunk(BATCHES[1]);
        let floor = Plan::for_container(self.dir, &options)?.floor_bytes;
        let model = Model::open(self.dir, &options.budget(floor + bytes + (256 << 20)))?;
        let mut batch = |tokens: usize| {
            let (mut session, before) = (model.session()?, model.profile());
            model.eval(&mut session, &Vec::from_iter(ids(&model).take(tokens)), &mut ())?;
            self.steps += 1;
            self.report().map(|()| Times::of(&model.profile().since(&before), 1))
        };
        batch(BATCHES[0])?;
        let batches = [batch(BATCHES[0])?, batch(BATCHES[1])?];
        Ok((self.decode(&model)?.0, batches))
    }

    /// Times one token with the smallest cache, and counts the bytes that it reads.
    pub fn streamed(&mut self, options: &Options) -> Result<(Times, f64)> {
        let floor = Plan::for_container(self.dir, options)?.floor_bytes;
        self.steps += 1;
        self.decode(&Model::open(self.dir, &options.clone().budget(floor))?)
    }

    fn decode(&mut self, model: &Model) -> Result<(Times, f64)> {
        let (mut session, mut ids) = (model.session()?, ids(model));
        let mut step = || {
            if session.room() == 0 {
                session.reset();
            }
            model.eval(&mut session, &[ids.next().unwrap_or(0)], &mut ())?;
            self.report()
        };
        // These make the cache's slots resident.
        (0..3).try_for_each(|_| step())?;
        let (started, profile, stats, mut passes) =
            (Instant::now(), model.profile(), model.stats(), 0);
        while passes < 4 || started.elapsed() < DECODE_TIME {
            step()?;
            passes += 1;
        }
        let bytes = model.stats().since(&stats).bytes_read as f64 / passes as f64;
        Ok((Times::of(&model.profile().since(&profile), passes), bytes))
    }
}

fn ids(model: &Model) -> impl Iterator<Item = u32> + use<> {
    (0..model.manifest().model().vocab as u32).cycle()
}
