//! A conversion from start to finish.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use rayon::{ThreadPool, ThreadPoolBuilder};
use serde_json::Value;
use sha2::{Digest, Sha256};
use waste_format::{Bank, Container, ExpertFormat, Manifest, Model, Part, Storage, Tensor, Vq};
use waste_kernels::encode::{Beam, Isa};

use crate::calibrate::{Calibration, Traffic, deferred};
use crate::checkpoint::{Checkpoint, Encoding, Span, Weights};
use crate::codebooks::Fitter;
use crate::output::{self, Output, Recipe};
use crate::prefetch::Prefetch;
use crate::progress::Reporter;
use crate::source::Files;
use crate::{Effort, Error, Options, Progress, Result, Source, Stage, experts, side_files, trunk};

const CONFIG_FILE: &str = "config.json";
/// How far reading runs ahead of encoding.
const READ_AHEAD_BYTES: u64 = 256 << 20;
/// Spans are fetched together up to this size, or less so that a small model has `MIN_BATCHES`.
const BATCH_BYTES: u64 = 24 << 20;
const MIN_BATCHES: u64 = 64;
const MAX_THREADS: usize = 1024;

/// What a conversion would read and write.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Estimate {
    /// The source's `config.json`.
    pub config: Value,
    /// The container to be. [`Manifest::disk_bytes`] is its size.
    pub manifest: Manifest,
    /// The size of the source's weights, to within its headers.
    pub download_bytes: u64,
}

/// Predicts a conversion from the source's config, which is all that it reads.
pub fn estimate(source: &Source, options: &Options) -> Result<Estimate> {
    let files = Files::open(source, &options.hub, None)?;
    let (config, model) = read_config(&files)?;
    let manifest = Manifest::predict(&model, &options.settings(model.released_experts()))
        .map_err(|fault| fault.in_file(files.locate(CONFIG_FILE)))?;
    Ok(Estimate { config, manifest, download_bytes: model.source_bytes() })
}

/// Converts `source` into the folder `out`, which does not open as a container until it is whole.
///
/// Work that the same conversion left in `out` is kept, so a second call resumes, or redoes the
/// files of a finished container that [`Manifest::damaged_files`] names.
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
    let hub_id = match source {
        Source::Hub(id) => Some(id.to_string()),
        Source::Folder(dir) => {
            if dir.canonicalize().is_ok_and(|dir| out.canonicalize().is_ok_and(|out| out == dir)) {
                let reason = "is the checkpoint itself; choose another output folder";
                return Err(Error::Usage(format!("{}: {reason}", out.display())));
            }
            None
        }
    };
    // A branch may have moved since the interrupted run.
    let earlier = output::unfinished(out).filter(|r| r.hub_id == hub_id && !options.replace);
    let commit = earlier.and_then(|recipe| recipe.commit);
    let files = Arc::new(Files::open(source, &options.hub, commit.as_deref())?);
    let result = run(&files, hub_id, out, options, Reporter::new(&mut progress));
    files.abandon();
    result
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

impl Workshop<'_> {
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

/// A container's layout, with the source of every tensor.
struct Plan {
    manifest: Manifest,
    /// One for each trunk entry.
    trunk: Vec<Span>,
    /// For each bank, the three matrices of each expert.
    banks: Vec<Vec<Span>>,
    digest: Sha256,
}

fn run(
    files: &Arc<Files>,
    hub_id: Option<String>,
    out: &Path,
    options: &Options,
    mut reporter: Reporter,
) -> Result<Container> {
    reporter.report()?;
    let (_, model) = Prefetch::one(files, read_config, &mut reporter)?;
    let plan = Plan::new(files, &model, Checkpoint::open(files, &mut reporter)?, options)?;
    let gather = move |files: &Files| side_files::gather(files, model.config());
    let side_files = Prefetch::one(files, gather, &mut reporter)?;

    let recipe = plan.recipe(options, hub_id, files.commit());
    let mut output = Output::claim(out, recipe, options.replace)?;
    let total = plan.trunk.iter().chain(plan.banks.iter().flatten()).map(Span::bytes).sum();
    let finished = output.finished(&side_files, &mut reporter)?;
    reporter.progress = Progress { stage: Stage::Trunk, done: total, resumed: total, total };
    let container = match finished {
        Some(finished) => finished,
        None => {
            output.begin(&side_files)?;
            reporter = plan.write(files, &mut output, options, reporter)?;
            output.publish(plan.manifest, &mut reporter)?
        }
    };
    output.tidy(container.manifest())?;
    reporter.progress.stage = Stage::Done;
    // Nothing is left to cancel.
    let _ = reporter.report();
    Ok(container)
}

fn read_config(files: &Files) -> Result<(Value, Model)> {
    let at = files.locate(CONFIG_FILE);
    let missing = || match files {
        Files::Folder(_) => Error::checkpoint(&at, "missing, so this is not a checkpoint folder"),
        Files::Hub(_) => Error::checkpoint(&at, "not found; check the model's name and revision"),
    };
    let config = files.read_json(CONFIG_FILE)?.ok_or_else(missing)?;
    let model = Model::from_config(&config).map_err(|fault| fault.in_file(at))?;
    Ok((config, model))
}

impl Plan {
    /// Binds every tensor, so that a missing or misshapen one fails before hours of work.
    fn new(
        files: &Files,
        model: &Model,
        mut source: Checkpoint,
        options: &Options,
    ) -> Result<Self> {
        let tensors = model.tensors().into_iter().chain(&model.vision);
        let trunk: Vec<_> = tensors.map(|tensor| source.bind(tensor)).collect::<Result<_>>()?;
        let mut banks = Vec::new();
        for (_, moe) in model.moe_layers() {
            let matrices = (0..moe.experts).flat_map(|expert| Part::ALL.map(|part| (expert, part)));
            let spans = matrices.map(|(expert, part)| source.bind_expert(moe, expert, part));
            banks.push(spans.collect::<Result<Vec<_>>>()?);
        }
        source.check_leftovers(model)?;

        let packed = banks[0][0].encoding == Encoding::Mxfp4;
        let settings =
            options.settings(if packed { ExpertFormat::Mxfp4 } else { ExpertFormat::Bf16 });
        let manifest = Manifest::predict(model, &settings).and_then(|predicted| {
            // Only F32 keeps a tensor exactly that the release does not have in bfloat16.
            let mut spans = trunk.iter();
            let storage = |tensor: &Tensor| match spans.next().map(|span| span.encoding) {
                Some(encoding) if options.lossless && encoding != Encoding::Bf16 => Storage::F32,
                _ => predicted.entry(tensor).storage,
            };
            Manifest::lay_out(model, settings.experts, storage)
        });
        let manifest = manifest.map_err(|fault| fault.in_file(files.locate(CONFIG_FILE)))?;
        if settings.experts == ExpertFormat::Vq(Vq::VQ2R) {
            tracing::warn!("2-bit experts have nearly twice the error of 3-bit ones");
        }
        if settings.trunk == Some(Storage::Q3G) {
            tracing::warn!("a 3-bit trunk costs much quality and saves little memory");
        }
        let is_narrow = |layer| !deferred(&manifest, layer).is_empty();
        let is_lossy = settings.experts.vq().is_some() || (0..model.layers.len()).any(is_narrow);
        if options.calibration.is_some() && !is_lossy {
            let reason = "calibration needs quantized experts, or a trunk of 3 or 4 bits";
            return Err(Error::Usage(reason.into()));
        }
        Ok(Self { manifest, trunk, banks, digest: source.digest })
    }

    /// The encoder's version is no part of it: layers from two versions make a sound container,
    /// and an upgrade must not cost anyone their hours.
    fn recipe(&self, options: &Options, hub_id: Option<String>, commit: Option<&str>) -> Recipe {
        let mut settings = self.manifest.quantization();
        if self.manifest.record_layout().format().vq().is_some() {
            settings = format!("{settings}, effort {}", options.effort.name());
        }
        let mut digest = self.digest.clone().chain_update(self.manifest.to_json().to_string());
        if let Some(text) = &options.calibration {
            settings += ", calibrated";
            digest.update(text);
        }
        let digest = digest.chain_update(&settings).finalize();
        let fingerprint = digest.iter().map(|byte| format!("{byte:02x}")).collect();
        Recipe { fingerprint, settings, hub_id, commit: commit.map(str::to_owned) }
    }

    /// Writes whatever of the trunk and the banks `output` lacks.
    fn write<'a>(
        &self,
        files: &Arc<Files>,
        output: &mut Output,
        options: &Options,
        mut reporter: Reporter<'a>,
    ) -> Result<Reporter<'a>> {
        let manifest = &self.manifest;
        let calibration = options.calibration.as_deref();
        let calibration = calibration.map(|text| Calibration::new(manifest, output, text));
        let calibration = calibration.transpose()?;
        let work = self.remaining(output, calibration.as_ref());
        let reads = self.reads(&work);

        reporter.progress.resumed -= bytes(&reads);
        reporter.progress.done = reporter.progress.resumed;
        let batches = batch(reads);
        let ahead = READ_AHEAD_BYTES / batches.iter().map(|batch| bytes(batch)).max().unwrap_or(1);
        let threads = match options.threads {
            0 => std::thread::available_parallelism().map_or(1, usize::from),
            threads => threads.min(MAX_THREADS),
        };
        let pool = ThreadPoolBuilder::new().num_threads(threads).build();
        let mut shop = Workshop {
            pool: pool.map_err(|cause| Error::Thread(cause.to_string()))?,
            isa: Isa::detect(),
            beam: if options.effort == Effort::Fast { Beam::Greedy } else { Beam::Wide },
            reporter,
            reads: Prefetch::start(files, batches, ahead.min(1024) as usize, |files, batch| {
                Span::read_all(files, batch)
            })?,
            batch: Vec::new().into_iter(),
        };

        if !work.trunk.is_empty() {
            output.forget_streams(manifest)?;
            trunk::write(&mut shop, output, manifest, &work.trunk)?;
        }
        let (layout, layers) = (manifest.record_layout(), manifest.model().layers.len());
        let (output, mut fitter) = (&*output, layout.format().vq().map(Fitter::new));
        for &LayerWork { layer, bank, .. } in &work.layers {
            shop.reporter.progress.stage = Stage::Experts { layer, layers };
            let fitter = fitter.as_mut();
            let experts = bank.map(|bank| {
                move |shop: &mut Workshop, traffic: Option<&Traffic>| {
                    experts::write(shop, output, layout, &manifest.banks()[bank], fitter, traffic)
                }
            });
            match &calibration {
                Some(calibration) => calibration.layer(&mut shop, output, layer, experts)?,
                None => experts.map_or(Ok(()), |write| write(&mut shop, None))?,
            }
        }
        Ok(shop.reporter)
    }

    fn remaining(&self, output: &Output, calibration: Option<&Calibration>) -> Work {
        let (manifest, layers) = (&self.manifest, 0..self.manifest.model().layers.len());
        let deferred = |layer| calibration.map_or_else(Vec::new, |_| deferred(manifest, layer));
        let later: HashSet<usize> = layers.clone().flat_map(deferred).collect();
        let trunk = output.trunk_tensors(manifest)..manifest.trunk().len();
        let trunk: Vec<_> = trunk.filter(|number| !later.contains(number)).collect();

        let first = calibration.filter(|_| trunk.is_empty()).map_or(0, |c| c.first_layer(output));
        let work = |layer| {
            let lacks = |bank: &Bank| bank.layer == layer && !output.has_layer(manifest, bank);
            LayerWork {
                layer,
                trunk: deferred(layer),
                bank: manifest.banks().iter().position(lacks),
            }
        };
        let layers = layers.skip(first).map(work);
        let layers = layers.filter(|work| calibration.is_some() || work.bank.is_some()).collect();
        Work { trunk, layers }
    }

    /// What `work` takes from the source, in order.
    fn reads(&self, work: &Work) -> Vec<Span> {
        let pieces =
            |&number: &usize| trunk::pieces(&self.manifest.trunk()[number], &self.trunk[number]);
        let mut reads: Vec<_> = work.trunk.iter().flat_map(pieces).collect();
        for layer in &work.layers {
            reads.extend(layer.trunk.iter().flat_map(pieces));
            reads.extend(layer.bank.iter().flat_map(|&bank| self.banks[bank].iter().cloned()));
        }
        reads
    }
}

/// What an output still lacks.
struct Work {
    /// The numbers of the trunk entries that come before any layer.
    trunk: Vec<usize>,
    layers: Vec<LayerWork>,
}

struct LayerWork {
    layer: usize,
    /// The numbers of the trunk entries that calibration writes with this layer.
    trunk: Vec<usize>,
    /// The number of its bank, if that is to be written.
    bank: Option<usize>,
}

fn bytes(spans: &[Span]) -> u64 {
    spans.iter().map(Span::bytes).sum()
}

/// Cuts a list of reads into runs that are fetched together.
fn batch(reads: Vec<Span>) -> Vec<Vec<Span>> {
    let limit = BATCH_BYTES.min(bytes(&reads) / MIN_BATCHES);
    let (mut batches, mut filled) = (Vec::<Vec<Span>>::new(), 0);
    for span in reads {
        filled += span.bytes();
        match batches.last_mut() {
            Some(batch) if filled <= limit => batch.push(span),
            _ => {
                filled = span.bytes();
                batches.push(vec![span]);
            }
        }
    }
    batches
}
