//! Running one layer of a container that is still being written, to see its activations.
//!
//! This serves `waste-convert`, and is no part of the stable API.
#![doc(hidden)]

use std::path::{Path, PathBuf};

use waste_cache::ExpertCache;
use waste_format::{Manifest, TRUNK_FILE, VECTOR, model as spec};
use waste_io::{Access, DirectFile};
use waste_kernels::{Activation, Backend, Engine};

use super::architecture::Architecture;
use super::batch::{Batch, BatchSpan};
use super::check_finite;
use super::embedding::Embedding;
use super::layer::Layer;
pub use super::moe::Routed;
use super::residual::ResidualKind;
use super::scratch::Scratch;
use crate::compute::{Arithmetic, Context, Profiler};
use crate::options::CheckPolicy;
use crate::state::LayerState;
use crate::weights::banks::Banks;
use crate::weights::formats::ExpertViewer;
use crate::weights::trunk::{Trunk, TrunkLoader};
use crate::{Error, Result};

/// The most tokens of one call.
pub const BATCH_TOKENS: usize = 1024;
/// The experts held at once.
const SLOTS: usize = 16;

/// The floats that one token carries into `layer`: the residual stream and its earlier blocks.
pub fn stream_floats(model: &spec::Model, layer: usize) -> usize {
    (1 + ResidualKind::of(model).blocks_before(layer)) * model.hidden
}

/// What the model's experts apply between their matrices.
///
/// # Panics
///
/// If [`Probe::open`] would refuse the model.
pub fn activation(model: &spec::Model) -> Activation {
    super::mlp::activation(model).expect("a probe has been opened for the model")
}

/// One layer, with the threads and the memory to run it.
pub struct Probe<'a> {
    manifest: &'a Manifest,
    dir: PathBuf,
    number: usize,
    layer: Layer,
    trunk: Trunk,
    state: LayerState,
    cache: ExpertCache<Banks>,
    engine: Engine,
    scratch: Scratch,
    profiler: Profiler,
}

impl<'a> Probe<'a> {
    /// Reads layer `number` from the trunk in `dir`.
    ///
    /// `codebooks` holds the stages of its gate, up and down matrices. Without them no bank is
    /// opened, and a layer with experts can only be [previewed](Self::preview).
    pub fn open(
        manifest: &'a Manifest,
        dir: &Path,
        number: usize,
        codebooks: Option<&[[u16; VECTOR]]>,
        threads: usize,
    ) -> Result<Self> {
        let architecture = &Architecture::of(manifest)?;
        let (model, layout) = (manifest.model(), manifest.layout_of(number));
        let blank =
            vec![[0; VECTOR]; layout.format().vq().map_or(0, |vq| 3 * vq.stages * vq.entries)];
        let entries = codebooks.unwrap_or(&blank);
        let share = entries.len() / 3;
        let viewer =
            || ExpertViewer::new(layout, |part| &entries[part as usize * share..][..share]);

        let file = DirectFile::open(dir.join(TRUNK_FILE), Access::Buffered)?;
        let mut loader = TrunkLoader::new(manifest, &file)?;
        let layer = Layer::bind(architecture, number, &mut loader, viewer)?;
        let bank = manifest.banks().iter().find(|bank| bank.layer == number && codebooks.is_some());
        let banks = Banks::single(dir, bank, manifest)?;
        let (experts, record_bytes) = (model.moe().experts, layout.record_bytes());
        let shape = waste_cache::Shape { layers: number + 1, experts, record_bytes, slots: SLOTS };

        let sizes = Scratch::sizes(architecture, BATCH_TOKENS);
        let refused = || Error::OutOfMemory { what: format!("running layer {number}") };
        Ok(Self {
            manifest,
            dir: dir.to_owned(),
            number,
            state: layer.attention.state(BATCH_TOKENS).ok_or_else(refused)?,
            layer,
            trunk: loader.read(&mut ())?,
            cache: banks.into_cache(shape, waste_cache::Options::default().lookahead(0))?,
            engine: Engine::new(Backend::best(), threads, sizes.engine, |_| {})
                .map_err(|cause| waste_io::Error::Spawn { cause })?,
            scratch: Scratch::new(architecture, &sizes).ok_or_else(refused)?,
            profiler: Profiler::new(),
        })
    }

    /// The stream that enters layer 0.
    pub fn embed(&mut self, ids: &[u32]) -> Result<Vec<f32>> {
        let table = Embedding::on_disk(self.manifest, &self.dir, CheckPolicy::Never, &mut ())?;
        let mut stream = vec![0.0; ids.len() * self.manifest.model().hidden];
        let Self { engine, profiler, trunk, .. } = self;
        let cx =
            &mut Context::new(engine, profiler, trunk.with(&[]), Arithmetic::Prefill, ids.len());
        table.forward(cx, ids.iter().copied(), &mut stream)?;
        Ok(stream)
    }

    /// Runs as far as the routed experts, and adds what they would be given to `routed`.
    ///
    /// `windows` are the lengths of texts that each start from an empty state. `stream` has
    /// [`stream_floats`] for each of their tokens, one block after another.
    pub fn preview(
        &mut self,
        windows: &[usize],
        stream: &[f32],
        routed: &mut Routed,
    ) -> Result<()> {
        let (spans, tokens) = self.load(windows, stream);
        let Self { engine, profiler, trunk, state, scratch, .. } = self;
        let cx = &mut Context::new(engine, profiler, trunk.with(&[]), Arithmetic::Prefill, tokens);
        let batch = &mut Batch { segments: &mut [], spans: &spans, fresh_state: Some(state) };
        let seen = routed.inputs.len();
        self.layer.preview(cx, batch, scratch, routed);
        check_finite(&self.dir, &routed.inputs[seen..], self.number)
    }

    /// Runs the whole layer, and returns the stream that enters the next one. `watch` is shown the
    /// names of trunk matrices with the rows that they multiply.
    pub fn advance(
        &mut self,
        windows: &[usize],
        stream: &[f32],
        mut watch: impl FnMut(&[&str], &[f32]),
    ) -> Result<Vec<f32>> {
        let (spans, tokens) = self.load(windows, stream);
        let Self { engine, profiler, trunk, state, scratch, cache, .. } = self;
        let cx = &mut Context::new(engine, profiler, trunk.with(&[]), Arithmetic::Prefill, tokens);
        cx.hook = Some(&mut watch);
        let batch = &mut Batch { segments: &mut [], spans: &spans, fresh_state: Some(state) };
        cache.advance(tokens);
        self.layer.forward(None, cx, batch, cache, scratch, &mut ())?;

        let model = self.manifest.model();
        let mut next = vec![0.0; tokens * stream_floats(model, self.number + 1)];
        for (out, block) in next.chunks_mut(tokens * model.hidden).zip(scratch.streams()) {
            out.copy_from_slice(&block[..out.len()]);
        }
        check_finite(&self.dir, &next, self.number).map(|()| next)
    }

    /// Puts `stream` into the scratch memory. Returns a span for each window, and their tokens.
    fn load(&mut self, windows: &[usize], stream: &[f32]) -> (Vec<BatchSpan>, usize) {
        let (model, mut tokens) = (self.manifest.model(), 0);
        let span = |(segment, &length): (usize, &usize)| {
            tokens += length;
            BatchSpan { segment, tokens: 0..length, rows: tokens - length..tokens }
        };
        let spans = windows.iter().enumerate().map(span).collect();
        assert_eq!(stream.len(), tokens * stream_floats(model, self.number));
        for (floats, block) in stream.chunks(tokens * model.hidden).zip(self.scratch.streams()) {
            block[..floats.len()].copy_from_slice(floats);
        }
        (spans, tokens)
    }
}
