//! A conversion from start to finish.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use rayon::{ThreadPool, ThreadPoolBuilder};
use waste_format::{Container, MANIFEST_FILE};
use waste_kernels::encode::{Beam, Isa};

use crate::calibrate::{Calibration, Traffic};
use crate::checkpoint::{Checkpoint, Patience, Span, Weights};
use crate::codebooks::Fitter;
use crate::output::{self, Output};
use crate::plan::{Plan, read_config};
use crate::prefetch::Prefetch;
use crate::progress::Reporter;
use crate::reclaim::{self, Reclaimer};
use crate::source::Files;
use crate::work::{LayerWork, Work, batch, bytes};
use crate::{
    Effort, Error, Options, Progress, Reclaim, Result, Source, Stage, experts, side_files, space,
    trunk,
};

/// How far reading runs ahead of encoding.
const READ_AHEAD_BYTES: u64 = 256 << 20;
const MAX_THREADS: usize = 1024;

/// Converts `source` into the folder `out`, which does not open as a container until it is whole.
///
/// Work that the same conversion left in `out` is kept, so a second call resumes, or redoes the
/// files of a finished container that
/// [`Manifest::damaged_files`](waste_format::Manifest::damaged_files) names. A call that does its
/// share and leaves parts to others ends in [`Error::Unfinished`].
///
/// `progress` is called on this thread, several times a second even while the network is silent,
/// and may cancel.
pub fn convert(
    source: &Source,
    out: impl AsRef<Path>,
    options: &Options,
    mut progress: impl FnMut(&Progress) -> ControlFlow<()>,
) -> Result<Container> {
    let out = out.as_ref();
    check_usage(source, out, options)?;
    // A branch may have moved since the earlier run.
    let earlier = output::earlier(out).map(|recipe| recipe.origin).filter(|origin| {
        !options.replace && matches!(source, Source::Hub(id) if id.is(origin.hub_id.as_deref()))
    });
    let commit = earlier.and_then(|origin| origin.commit);
    let files = Arc::new(Files::open(source, &options.hub, commit.as_deref())?);
    let result = run(&files, out, options, Reporter::new(&mut progress));
    files.abandon();
    result
}

fn check_usage(source: &Source, out: &Path, options: &Options) -> Result<()> {
    let refuse = |reason: &str| Err(Error::Usage(reason.into()));
    let reclaims = options.reclaim != Reclaim::Off;
    match source {
        _ if options.calibration.is_some() && options.is_partial() => refuse(
            "calibration passes its text through the trunk and every layer in turn, so it cannot \
             skip the trunk or choose layers",
        ),
        Source::Hub(_) if reclaims => {
            refuse("there is nothing to reclaim: a conversion from the hub keeps no shards")
        }
        Source::Folder(dir)
            if dir.canonicalize().is_ok_and(|dir| out.canonicalize().is_ok_and(|o| o == dir)) =>
        {
            let reason = "is the checkpoint itself; choose another output folder";
            refuse(&format!("{}: {reason}", out.display()))
        }
        Source::Folder(dir) if reclaims => reclaim::check_apart(dir, out),
        _ => Ok(()),
    }
}

fn run(
    files: &Arc<Files>,
    out: &Path,
    options: &Options,
    mut reporter: Reporter,
) -> Result<Container> {
    reporter.report()?;
    let (_, model) = Prefetch::one(files, read_config, &mut reporter)?;
    // Only the fingerprint of all shards can tell whether a finished container is this one.
    let is_finished = out.join(MANIFEST_FILE).exists();
    let patience = match options.layers {
        _ if is_finished || options.reclaim != Reclaim::Off => Patience::None,
        _ if options.calibration.is_some() => Patience::None,
        Some(_) => Patience::Any,
        None => Patience::Downloads,
    };
    let checkpoint = Checkpoint::open_part(files, patience, &mut reporter)?;
    let plan = Plan::new(files, &model, checkpoint, options)?;
    let gather = move |files: &Files| side_files::gather(files, model.config());
    let side_files = Prefetch::one(files, gather, &mut reporter)?;

    let redoable = || plan.shards.check_present(files, plan.shards.digests.keys().map(|n| &**n));
    let text = options.calibration.as_deref();
    let calibration =
        text.map(|text| Calibration::new(&plan.manifest, &side_files, text)).transpose()?;
    let recipe = plan.recipe(options, calibration.as_ref(), files.origin()?);
    let replaceable = |freed: u64| {
        if options.skip_trunk && out.join(waste_format::TRUNK_FILE).exists() {
            let reason = "replacing would delete the trunk, and skipping it would write no other";
            return Err(Error::Usage(format!("{}: {reason}", out.display())));
        }
        // A run that writes only a part, or deletes as it goes, is checked exactly later on.
        let is_whole = options.reclaim != Reclaim::On && !options.is_partial();
        let needed =
            options.min_free.saturating_add(u64::from(is_whole) * plan.manifest.disk_bytes());
        redoable().and_then(|()| space::check(out, needed.saturating_sub(freed)))
    };
    let mut output = Output::claim(out, recipe, options.replace, replaceable)?;
    let finished = output.finished(&side_files, redoable, &mut reporter)?;
    let total = plan.inputs().map(|input| bytes(&input.spans)).sum();
    reporter.progress = Progress { stage: Stage::Trunk, done: total, resumed: total, total };
    let mut reclaimer = Reclaimer::new(files, &plan, options.reclaim);
    let container = match finished {
        Some(finished) => {
            if let Some(reclaimer) = &mut reclaimer {
                reclaimer.sweep(files, &output, &Work::default(), &mut reporter)?;
            }
            finished
        }
        None => {
            output.begin(&side_files)?;
            let mut job = Job { files, plan: &plan, options, calibration, reclaimer };
            reporter = job.complete(&mut output, reporter)?;
            output.publish(plan.manifest.clone(), &mut reporter)?
        }
    };
    output.tidy(container.manifest())?;
    reporter.progress.stage = Stage::Done;
    // Nothing is left to cancel.
    let _ = reporter.report();
    Ok(container)
}

/// What the writers of the trunk and the banks work with.
pub(crate) struct Workshop<'a> {
    pub pool: ThreadPool,
    pub isa: Isa,
    pub beam: Beam,
    pub reporter: Reporter<'a>,
    reads: Prefetch<Vec<Weights>>,
    batch: std::vec::IntoIter<Weights>,
}

impl<'a> Workshop<'a> {
    fn open(
        files: &Arc<Files>,
        reads: Vec<Span>,
        options: &Options,
        reporter: Reporter<'a>,
    ) -> Result<Self> {
        let batches = batch(reads);
        let ahead = READ_AHEAD_BYTES / batches.iter().map(|batch| bytes(batch)).max().unwrap_or(1);
        let threads = match options.threads {
            0 => std::thread::available_parallelism().map_or(1, usize::from),
            threads => threads.min(MAX_THREADS),
        };
        let pool = ThreadPoolBuilder::new().num_threads(threads).build();
        Ok(Self {
            pool: pool.map_err(|cause| Error::Thread(cause.to_string()))?,
            isa: Isa::detect(),
            beam: if options.effort == Effort::Fast { Beam::Greedy } else { Beam::Wide },
            reporter,
            reads: Prefetch::start(files, batches, ahead.min(1024) as usize, |files, batch| {
                Span::read_all(files, batch)
            })?,
            batch: Vec::new().into_iter(),
        })
    }

    /// The next piece of the trunk, or the next matrix of an expert.
    pub fn next(&mut self) -> Result<Weights> {
        loop {
            match self.batch.next() {
                Some(weights) => return Ok(weights),
                None => self.batch = self.reads.next(&mut self.reporter)?.into_iter(),
            }
        }
    }
}

struct Job<'a> {
    files: &'a Arc<Files>,
    plan: &'a Plan,
    options: &'a Options,
    calibration: Option<Calibration<'a>>,
    reclaimer: Option<Reclaimer<'a>>,
}

impl Job<'_> {
    /// Writes this run's share of what `output` lacks, and fails unless that makes it whole.
    fn complete<'r>(
        &mut self,
        output: &mut Output,
        mut reporter: Reporter<'r>,
    ) -> Result<Reporter<'r>> {
        let (plan, options) = (self.plan, self.options);
        let lacking = Work::lacking(plan, output, self.calibration.as_ref());
        let (work, rest) = lacking.split(plan, options);
        plan.shards.check_present(self.files, work.shards(plan).into_iter().flatten())?;
        let reads = work.reads(plan);
        let total = reporter.progress.total - bytes(&rest.reads(plan));
        let resumed = total - bytes(&reads);
        reporter.progress = Progress { stage: Stage::Trunk, done: resumed, resumed, total };

        self.sweep(output, &mut reporter)?;
        let gains = self.reclaimer.as_ref().map(|r| r.gains(&work, &rest, output.dir()));
        let calibration = self.calibration.as_ref();
        let needed = space::needed(plan, &work, output, calibration, &gains.unwrap_or_default());
        space::check(output.dir(), needed.saturating_add(options.min_free))?;

        output.remove(MANIFEST_FILE)?;
        let mut shop = Workshop::open(self.files, reads, options, reporter)?;
        self.write(&mut shop, output, &work)?;
        if rest.is_empty() {
            plan.shards.check_none_awaited(self.files)?;
            return Ok(shop.reporter);
        }
        Err(Error::Unfinished {
            dir: output.dir().to_owned(),
            trunk: !rest.trunk.is_empty(),
            layers: rest.layers.iter().map(|work| work.layer).collect(),
            absent_shards: plan.shards.awaited.len(),
        })
    }

    fn write(&mut self, shop: &mut Workshop, output: &mut Output, work: &Work) -> Result<()> {
        let manifest = &self.plan.manifest;
        if !work.trunk.is_empty() {
            output.forget_streams(manifest)?;
            trunk::write(shop, output, manifest, &work.trunk)?;
            if work.layers.iter().all(|layer| layer.trunk.is_empty()) {
                output.seal_trunk(&mut shop.reporter)?;
            }
            self.sweep(output, &mut shop.reporter)?;
        }
        let (layout, layers) = (manifest.record_layout(), manifest.model().layers.len());
        let (output, mut fitter) = (&*output, layout.format().vq().map(Fitter::new));
        for &LayerWork { layer, bank, ref trunk } in &work.layers {
            shop.reporter.progress.stage = Stage::Experts { layer, layers };
            let fitter = fitter.as_mut();
            let experts = bank.map(|bank| {
                move |shop: &mut Workshop, traffic: Option<&Traffic>| {
                    experts::write(shop, output, layout, &manifest.banks()[bank], fitter, traffic)
                }
            });
            match &self.calibration {
                Some(calibration) => calibration.layer(shop, output, layer, trunk, experts)?,
                None => experts.map_or(Ok(()), |write| write(shop, None))?,
            }
            self.sweep(output, &mut shop.reporter)?;
        }
        Ok(())
    }

    /// Reclaims the shards that a run which started now would not read.
    fn sweep(&mut self, output: &Output, reporter: &mut Reporter) -> Result<()> {
        let Some(reclaimer) = &mut self.reclaimer else { return Ok(()) };
        let lacking = Work::lacking(self.plan, output, self.calibration.as_ref());
        reclaimer.sweep(self.files, output, &lacking, reporter)
    }
}
