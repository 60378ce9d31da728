//! The blocks of a model, and the one forward pass over them.
//!
//! Each block has a module of the same name in `waste-format`, which describes it. Here it says how
//! much memory it needs, binds its tensors, and runs.

mod architecture;
mod attention;
mod batch;
mod carried;
mod embedding;
mod feed_forward;
mod layer;
mod lookahead;
mod mlp;
mod moe;
mod ngram;
mod norm;
mod pause;
mod preference;
pub mod probe;
mod residual;
mod router;
mod scratch;

use std::iter::repeat_with;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use waste_attn::{RowWindow, WindowCache};
use waste_cache::ExpertCache;
use waste_format::Container;
use waste_io::DirectFile;
use waste_kernels::{Engine, KvBits, Method};

pub(crate) use self::architecture::Architecture;
pub(crate) use self::attention::DraftOutcome;
use self::batch::{Batch, BatchSpan, next_batch};
use self::embedding::Embedding;
use self::layer::Layer;
use self::residual::HeadInput;
use self::scratch::MAX_HEAD_ROWS;
pub(crate) use self::scratch::Scratch;
use crate::compute::{Arithmetic, Context, MAX_DECODE_TOKENS, Phase, Profiler};
use crate::gpu::Offload;
use crate::observer::{Stage, report};
use crate::options::CheckPolicy;
use crate::state::{LayerShape, LayerState, Logits, Segment, Session};
use crate::weights::banks::Banks;
use crate::weights::formats::ExpertViewer;
use crate::weights::trunk::{StreamedLayer, Trunk, TrunkLoader, TrunkStream, Weight};
use crate::{Error, Observer, Precision, Result};

/// Everything that a pass changes, other than sessions.
pub(crate) struct Runtime {
    pub engine: Engine,
    pub gpu: Option<Offload>,
    pub cache: ExpertCache<Banks>,
    pub trunk_stream: TrunkStream,
    pub scratch: Scratch,
    pub spans: Vec<BatchSpan>,
    pub profiler: Profiler,
    pub precision: Precision,
    /// The most tokens that the scratch memory holds.
    pub batch_tokens: usize,
}

impl Runtime {
    /// The open banks and n-gram tables.
    pub fn files(&self) -> impl Iterator<Item = &DirectFile> {
        let tables = self.scratch.tables.iter().flat_map(|tables| tables.files());
        self.cache.source().all_files().chain(tables)
    }
}

/// The layers of a model with their weights.
pub(crate) struct Network {
    dir: PathBuf,
    pub trunk: Trunk,
    embedding: Embedding,
    layers: Vec<Layer>,
    states: Vec<LayerShape>,
    head_input: HeadInput,
    head: Weight,
    logit_multiplier: f32,
}

impl Network {
    /// Reads the trunk from `file`, except for the matrices that each layer has `streamed`, and those
    /// that are `on_gpu`.
    pub fn load(
        container: &Container,
        architecture: &Architecture,
        file: &DirectFile,
        streamed: &[StreamedLayer],
        on_gpu: &[String],
        policy: CheckPolicy,
        observer: &mut dyn Observer,
    ) -> Result<Self> {
        let model = container.model();
        let mut loader = TrunkLoader::new(container.manifest(), file)?;
        loader.on_gpu = on_gpu;
        let layers = streamed.iter().enumerate().map(|(layer, streamed)| {
            loader.streamed = Some(streamed);
            let layout = container.manifest().layout_of(layer);
            let codebooks = |part| container.codebooks().stages(layout.codebook_base(layer), part);
            let viewer = || ExpertViewer::new(layout, codebooks);
            Layer::bind(architecture, layer, &mut loader, viewer)
        });
        let layers = layers.collect::<Result<_>>()?;
        let head = loader.matrix(model.head.as_ref().unwrap_or(&model.embedding));
        Ok(Self {
            dir: container.dir().to_owned(),
            embedding: match model.head {
                None => Embedding::resident(model, &head),
                Some(_) => {
                    Embedding::on_disk(container.manifest(), container.dir(), policy, observer)?
                }
            },
            layers,
            states: architecture.states.clone(),
            head_input: HeadInput::bind(model, &mut loader)?,
            head,
            logit_multiplier: model.logit_multiplier,
            trunk: loader.read(observer)?,
        })
    }

    pub fn states(&self, context: usize, bits: KvBits) -> Option<Vec<LayerState>> {
        self.states.iter().map(|shape| LayerState::new(shape, context, bits)).collect()
    }

    /// Runs every token of `segments`, and leaves the results in their sessions uncommitted. A pass
    /// that was paused goes on where it stopped.
    pub fn forward(
        &self,
        runtime: &mut Runtime,
        segments: &mut [Segment],
        observer: &mut dyn Observer,
    ) -> Result<()> {
        let Runtime {
            engine,
            gpu,
            cache,
            trunk_stream,
            scratch,
            spans,
            profiler,
            precision,
            batch_tokens,
        } = runtime;
        let total: usize = segments.iter().map(|segment| segment.tokens.len()).sum();
        let all_wanted: usize = segments.iter().map(|segment| segment.wanted().len()).sum();
        let wanted = all_wanted.min(*batch_tokens);
        let is_draft = segments[0].replay_log.is_some();
        let choose = |tokens| match precision {
            Precision::Fast if is_draft => Arithmetic::Draft,
            _ => Arithmetic::new(*precision, tokens),
        };
        let whole = total.max(segments[0].prompt_tokens);
        let (head_method, arithmetic) =
            (choose(wanted).method(wanted), choose(whole.min(*batch_tokens)));
        let start_on_gpu = |gpu: &mut Option<Offload>, tokens: usize| {
            let is_prompt = tokens.min(*batch_tokens) > MAX_DECODE_TOKENS;
            gpu.iter_mut().for_each(|gpu| gpu.start_pass(if is_prompt { tokens } else { 0 }));
        };
        // Every batch reads its experts anew, so none should be much smaller than the others.
        let limit = total.div_ceil(total.div_ceil(*batch_tokens));
        let can_pause = total <= *batch_tokens && segments.iter().all(|segment| segment.pausable);
        let first = pause::resume(segments, can_pause, self.head.cols(), scratch);
        let (mut done, work) = (total * first, total * self.layers.len());

        spans.clear();
        profiler.restart();
        while next_batch(spans, segments, limit) {
            // Memory is borrowed batch by batch, so that the first ones still have a large cache.
            for span in spans.iter() {
                let session = &mut *segments[span.segment].session;
                session.make_room(session.tokens().len() + span.tokens.end)?;
            }
            let mut batch = Batch { segments, spans, texts: None };
            let parallel_time = engine.parallel_time();
            let tokens = batch.tokens();
            let resident = self.trunk.with(&[]);
            let size = tokens * self.head.cols();
            ngram::request(&batch, first, scratch, profiler);
            if first == 0 {
                cache.advance(tokens);
            }
            scratch.moe.start_batch(tokens);
            start_on_gpu(gpu, whole);
            lookahead::announce_hashed(&self.layers[first..], &batch, scratch.moe.top_k, cache);
            if first == 0 {
                let ids =
                    batch.rows().map(|(segment, token)| batch.segments[segment].tokens[token]);
                let cx = &mut Context::new(engine, profiler, resident, arithmetic, tokens);
                self.embedding.forward(cx, ids, &mut scratch.x[..size])?;
                batch.place_images(&mut scratch.x[..size]);
            }
            for (number, layer) in self.layers.iter().enumerate().skip(first) {
                report(observer, Stage::Forward, done, work).inspect_err(|_| {
                    if can_pause && number > 0 {
                        pause::keep(batch.segments, number, self.head.cols(), scratch);
                    }
                })?;
                profiler.lap(Phase::Other);
                let weights = self.trunk.with(trunk_stream.get(number)?);
                profiler.lap(Phase::Waiting);
                let cx =
                    &mut Context::new(engine, profiler, weights, arithmetic, tokens).with_gpu(gpu);
                layer.forward(
                    self.layers.get(number + 1),
                    cx,
                    &mut batch,
                    cache,
                    scratch,
                    observer,
                )?;
                cx.check_products()?;
                trunk_stream.release();
                check_finite(&self.dir, scratch.residual(tokens, self.head.cols()), number)?;
                done += tokens;
            }
            start_on_gpu(gpu, all_wanted);
            let cx =
                &mut Context::new(engine, profiler, resident, arithmetic, tokens).with_gpu(gpu);
            self.head(cx, head_method, &mut batch, scratch, observer)?;
            profiler.lap(Phase::Other);
            profiler.profile.parallel_time += engine.parallel_time() - parallel_time;
        }
        // The work is done, so a request to stop comes too late to save any.
        let _ = report(observer, Stage::Forward, work, work);
        Ok(())
    }

    /// Takes the tokens of a draft that do not stand out of the tentative state of `session`.
    pub fn rewind_draft(
        &self,
        Runtime { engine, scratch, profiler, .. }: &mut Runtime,
        session: &mut Session,
        mut replay_log: &[f32],
        outcome: DraftOutcome,
    ) {
        const { assert!(MAX_DECODE_TOKENS <= WindowCache::SLACK) };
        const { assert!(MAX_DECODE_TOKENS <= RowWindow::SLACK) };
        profiler.restart();
        let (rejected, len) = (outcome.run - outcome.kept, session.tokens().len() + outcome.kept);
        for (layer, state) in self.layers.iter().zip(&mut session.states) {
            for recurrent in state.parts_mut().filter_map(|part| part.reject(rejected, len)) {
                let arena = &mut scratch.arena;
                layer.attention.replay(engine, recurrent, &mut replay_log, outcome, arena);
            }
        }
        profiler.lap(Phase::Attention);
    }

    /// Computes the logits that the batch's segments want, a few positions at a time.
    fn head(
        &self,
        cx: &mut Context,
        method: Method,
        batch: &mut Batch,
        s: &mut Scratch,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        let (width, vocab) = (self.head.cols(), self.head.rows());
        let mut rows = batch.rows().enumerate().peekable();
        while rows.peek().is_some() {
            let (mut picked, mut places) = ([0; MAX_HEAD_ROWS], [(0, 0); MAX_HEAD_ROWS]);
            let mut count = 0;
            let wanted = |(_, (segment, token)): &(usize, (usize, usize))| {
                batch.segments[*segment].wanted().contains(token)
            };
            for (row, place) in rows.by_ref().filter(wanted).take(s.head_rows(vocab)) {
                (picked[count], places[count]) = (row, place);
                count += 1;
            }
            if count == 0 {
                break;
            }
            self.head_input.read(cx, method, &picked[..count], s);
            let [logits] = s.arena.take([count * vocab]);
            cx.multiply(Phase::Head, method, &s.input[..count * width], [(&self.head, logits)]);
            cx.check_products()?;

            for (logits, (number, token)) in logits.chunks_mut(vocab).zip(places) {
                let position = batch.position(number, token);
                let segment = &mut batch.segments[number];
                let is_last = token + 1 == segment.tokens.len();
                let copy = if is_last { &mut segment.session.next_logits[..] } else { &mut [] };
                self.finish_logits(cx.engine, logits, copy)?;
                if segment.logits == Logits::All {
                    observer.logits(number, position, logits);
                }
            }
        }
        Ok(())
    }

    /// Scales and checks the `logits` of one position, and writes them to `copy` unless that is empty.
    /// A large vocabulary makes this worth sharing between the threads.
    fn finish_logits(
        &self,
        engine: &mut Engine,
        logits: &mut [f32],
        copy: &mut [f32],
    ) -> Result<()> {
        const PART: usize = 8192;
        let (backend, is_sound) = (engine.backend(), AtomicBool::new(true));
        let copies = copy.chunks_mut(PART).map(Some).chain(repeat_with(|| None));
        engine.for_each(logits.chunks_mut(PART).zip(copies), |_, (logits, copy)| {
            backend.scale(logits, self.logit_multiplier);
            is_sound.fetch_and(all_finite(logits), Relaxed);
            copy.into_iter().for_each(|copy| copy.copy_from_slice(logits));
        });
        match is_sound.into_inner() {
            true => Ok(()),
            false => Err(Error::NotFinite { path: self.dir.clone(), layer: self.layers.len() }),
        }
    }
}

/// Fails unless the `values` that `layer` of the container in `dir` gave are all finite.
fn check_finite(dir: &Path, values: &[f32], layer: usize) -> Result<()> {
    all_finite(values).then_some(()).ok_or_else(|| Error::NotFinite { path: dir.to_owned(), layer })
}

fn all_finite(values: &[f32]) -> bool {
    // Without an early exit, the loop compiles to vector code.
    values.iter().fold(true, |all, value| all & value.is_finite())
}
