//! A conversion from start to finish.
//!
//! [`plan`] binds every tensor and lays out the container. [`output`] takes the output folder, and
//! [`work`] lists what that still lacks. [`trunk`], [`table`] and [`bank`] then write the files,
//! under the control of [`calibration`] if there is a text, while [`reclaim`] deletes the finished
//! shards.

mod bank;
mod calibration;
mod estimate;
mod output;
mod plan;
mod reclaim;
mod resuming;
mod space;
mod stored_head;
mod table;
mod trunk;
mod work;

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use waste_format::{Container, GenerationConfig, MANIFEST_FILE, Manifest, NgramHash};

use self::bank::BankWriter;
use self::calibration::Calibration;
pub use self::estimate::{Estimate, estimate};
pub(crate) use self::output::JOURNAL_FILE;
use self::output::Output;
use self::plan::{Plan, TableWork};
use self::reclaim::Reclaimer;
pub(crate) use self::resuming::resuming_options;
use self::work::RemainingWork;
use crate::disk::check_free_space;
use crate::encode::ConversionContext;
use crate::progress::Reporter;
use crate::source::{
    Checkpoint, MissingShards, Prefetch, SourceFiles, Span, side_files, total_bytes,
};
use crate::{Error, Experts, Options, Progress, Reclaim, Result, Source, Stage};

/// Converts `source` into the folder `out`, which does not open as a container until it is whole.
///
/// Work that the same conversion left in `out` is kept, so a second call resumes, or redoes the
/// files of a finished container that
/// [`Manifest::damaged_files`](waste_format::Manifest::damaged_files) names. A call that does its
/// part and leaves parts to others ends in [`Error::Unfinished`].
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
    // A branch may have moved since an earlier run, so a resumed run reads the same commit.
    let earlier = output::earlier(out).map(|recipe| recipe.origin).filter(|origin| {
        !options.replace && matches!(source, Source::Hub(id) if id.is(origin.hub_id.as_deref()))
    });
    let commit = earlier.and_then(|origin| origin.commit);
    let files = Arc::new(SourceFiles::open(source, &options.hub, commit.as_deref())?);
    let mut attempt = |options: &Options| run(&files, out, options, Reporter::new(&mut progress));
    let in_earlier_format = earlier_default(out, options);
    if in_earlier_format.is_some() && options.replace {
        tracing::warn!(
            "{} holds unfinished work in vq3r, which is kept if this conversion began it; name an \
             expert format to give it up",
            out.display()
        );
    }
    let result = match in_earlier_format.map(|earlier| attempt(&earlier)) {
        Some(Err(Error::Occupied { .. })) if options.replace => attempt(options),
        Some(result) => result,
        None => attempt(options),
    };
    files.abandon();
    result
}

/// If no format was chosen and `out` holds work in the default format of earlier releases, the options
/// that go on with that work and replace nothing. Only a finished container is given up on request.
fn earlier_default(out: &Path, options: &Options) -> Option<Options> {
    let is_given_up = options.replace && out.join(MANIFEST_FILE).exists();
    let is_vq3r =
        || output::earlier_settings(out).is_some_and(|text| text.starts_with("experts VQ3R,"));
    (options.experts == Experts::Auto && options.fit.is_none() && !is_given_up && is_vq3r())
        .then(|| Options { experts: Experts::Vq3r, replace: false, ..options.clone() })
}

/// Refuses options that contradict each other or the source.
fn check_usage(source: &Source, out: &Path, options: &Options) -> Result<()> {
    options.check_fit()?;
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
    files: &Arc<SourceFiles>,
    out: &Path,
    options: &Options,
    mut reporter: Reporter,
) -> Result<Container> {
    reporter.report()?;
    let (_, model) = Prefetch::one(files, SourceFiles::read_config, &mut reporter)?;
    // Whether a finished container is from this source can be told only with all shards present.
    let is_finished = out.join(MANIFEST_FILE).exists();
    let missing = match options.layers {
        _ if is_finished || options.reclaim != Reclaim::Off => MissingShards::Refuse,
        _ if options.calibration.is_some() => MissingShards::Refuse,
        Some(_) => MissingShards::AllowAny,
        None => MissingShards::AllowDownloading,
    };
    let checkpoint = Checkpoint::open(files, &model, missing, &mut reporter)?;
    let plan = Plan::new(files, &model, checkpoint, out, options, &mut reporter)?;
    let gather = move |files: &SourceFiles| side_files::gather(files, &model);
    let mut side_files = Prefetch::one(files, gather, &mut reporter)?;
    // Checking or repairing a container that was made without sampling defaults adds none.
    let stored = Manifest::load(out).ok().filter(|_| !options.replace);
    if stored.as_ref().is_some_and(|stored| !stored.has_side_file(GenerationConfig::FILE_NAME)) {
        side_files.retain(|(name, _)| *name != GenerationConfig::FILE_NAME);
    }

    let check_can_redo =
        || plan.shards.check_not_reclaimed(files, plan.shards.digests.keys().map(|n| &**n));
    let text = options.calibration.as_deref();
    let calibration =
        text.map(|text| Calibration::new(&plan.manifest, &side_files, text)).transpose()?;
    let mut identity =
        plan.identity(options, calibration.as_ref().map(ToString::to_string), files.origin()?);
    plan.adopt_fingerprint(&mut identity.recipe, files, out, &mut reporter)?;
    // A conversion that was begun without some tensors goes on without them.
    let is_resumed = output::holds_unfinished(out, &identity);
    if !is_resumed {
        plan.unbound.check()?;
    }
    match side_files::check(&side_files, files, plan.manifest.model().vocab) {
        // Side files can be mended afterwards, so they never hold up work that has been begun.
        Err(fault) if is_resumed || stored.is_some() => tracing::warn!("{fault}"),
        checked => checked?,
    }
    let hashes = plan.table_hashes(files, &side_files, &mut reporter)?;
    plan.unbound.warn();
    plan.warn_of_excess(options, &side_files);
    let check_can_replace = |freed: u64| {
        if options.skip_trunk && out.join(waste_format::TRUNK_FILE).exists() {
            let reason = "replacing would delete the trunk, and skipping it would write no other";
            return Err(Error::Usage(format!("{}: {reason}", out.display())));
        }
        // The space for a run that writes only a part, or that reclaims shards, is checked later.
        let is_whole = options.reclaim != Reclaim::On && !options.is_partial();
        let needed =
            options.min_free.saturating_add(u64::from(is_whole) * plan.manifest.disk_bytes());
        check_can_redo().and_then(|()| check_free_space(out, needed.saturating_sub(freed)))
    };
    let mut output = Output::claim(out, identity, options.replace, check_can_replace)?;
    let finished = output.finished(&plan.manifest, &side_files, check_can_redo, &mut reporter)?;
    let total = plan.spans().map(Span::bytes).sum();
    reporter.progress = Progress { stage: Stage::Trunk, done: total, resumed: total, total };
    let mut reclaimer = Reclaimer::new(files, &plan, options.reclaim);
    let container = match finished {
        Some(finished) => {
            if let Some(reclaimer) = &mut reclaimer {
                reclaimer.delete_unneeded(
                    files,
                    &output,
                    &RemainingWork::default(),
                    &mut reporter,
                )?;
            }
            finished
        }
        None => {
            output.begin(&side_files)?;
            let mut job = Job { files, plan: &plan, options, hashes, calibration, reclaimer };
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

/// One run of a conversion, once it is planned.
struct Job<'a> {
    files: &'a Arc<SourceFiles>,
    plan: &'a Plan,
    options: &'a Options,
    /// The constants of each n-gram table whose shards are there.
    hashes: Vec<Option<NgramHash>>,
    calibration: Option<Calibration<'a>>,
    reclaimer: Option<Reclaimer<'a>>,
}

impl Job<'_> {
    /// Writes this run's part of what `output` lacks, and fails unless the container is then whole.
    fn complete<'r>(
        &mut self,
        output: &mut Output,
        mut reporter: Reporter<'r>,
    ) -> Result<Reporter<'r>> {
        let (plan, options) = (self.plan, self.options);
        let remaining = RemainingWork::remaining(plan, output, self.calibration.as_ref());
        let (work, rest) = remaining.split(plan, options);
        plan.shards.check_not_reclaimed(self.files, work.shards(plan).into_iter().flatten())?;
        let reads = work.reads(plan);
        // Chunks that share a block of scales each read it, so the reads may exceed the source.
        let unread = total_bytes(&reads);
        let total = reporter.progress.total.saturating_sub(total_bytes(&rest.reads(plan)));
        let (total, resumed) = (total.max(unread), total.saturating_sub(unread));
        reporter.progress = Progress { stage: Stage::Trunk, done: resumed, resumed, total };

        self.reclaim(output, &mut reporter)?;
        let freed = self.reclaimer.as_ref().map(|r| r.freed_bytes(&work, &rest, output.dir()));
        let calibration = self.calibration.as_ref();
        let needed = space::needed(plan, &work, output, calibration, &freed.unwrap_or_default());
        check_free_space(output.dir(), needed.saturating_add(options.min_free))?;

        output.remove(MANIFEST_FILE)?;
        let mut cx = ConversionContext::start(self.files, reads, options, reporter)?;
        self.write(&mut cx, output, &work)?;
        if rest.is_empty() {
            plan.shards.check_none_pending(self.files)?;
            return Ok(cx.reporter);
        }
        Err(Error::Unfinished {
            dir: output.dir().to_owned(),
            trunk: !rest.trunk.is_empty(),
            layers: rest.layers.iter().map(|work| work.layer).collect(),
            absent_shards: plan.shards.pending.len(),
        })
    }

    fn write(
        &mut self,
        cx: &mut ConversionContext,
        output: &mut Output,
        work: &RemainingWork,
    ) -> Result<()> {
        let manifest = &self.plan.manifest;
        if !work.trunk.is_empty() {
            output.remove_activations(manifest)?;
            trunk::write(cx, output, manifest, &work.trunk)?;
            if work.layers.iter().all(|layer| layer.trunk.is_empty()) {
                output.record_trunk_checksum(&mut cx.reporter)?;
            }
            self.reclaim(output, &mut cx.reporter)?;
        }
        let layers = manifest.model().layers.len();
        let mut banks = BankWriter::new(manifest, 0)?;
        for work in &work.layers {
            // The table comes first, because calibration runs the layer.
            if let Some(TableWork { number, written }) = work.table {
                cx.reporter.progress.stage = Stage::Table { layer: work.layer, layers };
                let hash = self.hashes[number].as_ref().expect("the table's shards are there");
                table::write(cx, output, &manifest.tables()[number], hash, written)?;
            }
            // An encoder does some work only once, such as RVQ's first fit, so it is kept if it can be.
            if banks.layout != manifest.layout_of(work.layer) {
                banks = BankWriter::new(manifest, work.layer)?;
            }
            cx.reporter.progress.stage = Stage::Experts { layer: work.layer, layers };
            if let Some(calibration) = &self.calibration {
                calibration.write_layer(cx, output, &mut banks, work)?;
            } else if let Some(bank) = work.bank {
                banks.write(cx, output, &manifest.banks()[bank], None)?;
            }
            self.reclaim(output, &mut cx.reporter)?;
        }
        Ok(())
    }

    /// Reclaims the shards that a run which started now would not read.
    fn reclaim(&mut self, output: &Output, reporter: &mut Reporter) -> Result<()> {
        let Some(reclaimer) = &mut self.reclaimer else { return Ok(()) };
        let remaining = RemainingWork::remaining(self.plan, output, self.calibration.as_ref());
        reclaimer.delete_unneeded(self.files, output, &remaining, reporter)
    }
}
