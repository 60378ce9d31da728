//! Running one layer of a container that is still being written, to see its activations.
//!
//! This serves `waste-convert`, and is no part of the stable API.
#![doc(hidden)]

mod boundary;

use std::path::{Path, PathBuf};

use waste_cache::ExpertCache;
use waste_format::{Manifest, TRUNK_FILE, VECTOR, model as spec};
use waste_io::{Access, DirectFile};
use waste_kernels::{Activation, Backend, Engine};

use self::boundary::Boundary;
use super::architecture::Architecture;
use super::batch::{Batch, BatchSpan};
use super::embedding::Embedding;
use super::layer::Layer;
pub use super::moe::Routed;
use super::scratch::Scratch;
use super::{check_finite, ngram};
use crate::compute::{Arithmetic, Context, Profiler};
use crate::options::CheckPolicy;
use crate::state::texts::{self, Texts};
use crate::state::{LayerShape, LayerState};
use crate::weights::banks::Banks;
use crate::weights::formats::ExpertViewer;
use crate::weights::tables::TableReader;
use crate::weights::trunk::{Trunk, TrunkLoader};
use crate::{Error, Result};

/// The most tokens of one call.
pub const BATCH_TOKENS: usize = 1024;
/// The experts held at once.
const SLOTS: usize = 16;

/// The floats that one token carries into `layer`.
///
/// # Panics
///
/// If [`Probe::open`] would refuse the model.
pub fn stream_floats(model: &spec::Model, layer: usize) -> usize {
    Boundary::before(model, layer).floats()
}

/// What the model's experts apply between their matrices.
///
/// # Panics
///
/// If [`Probe::open`] would refuse the model.
pub fn activation(model: &spec::Model) -> Activation {
    super::mlp::activation(model).expect("a probe has been opened for the model")
}

/// A batch of texts that each start from an empty state, as it enters a layer.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    /// The length of each text.
    pub windows: &'a [usize],
    /// Their tokens, one text after another.
    pub ids: &'a [u32],
    /// It has [`stream_floats`] for each token.
    pub stream: &'a [f32],
}

impl Input<'_> {
    /// A span for each text.
    fn spans(&self) -> Vec<BatchSpan> {
        let mut tokens = 0;
        let span = |(segment, &length): (usize, &usize)| {
            tokens += length;
            BatchSpan {
                segment,
                tokens: 0..length,
                rows: tokens - length..tokens,
                segment_tokens: length,
            }
        };
        let spans = self.windows.iter().enumerate().map(span).collect();
        assert_eq!(tokens, self.ids.len());
        spans
    }
}

fn no_memory(layer: usize) -> Error {
    Error::OutOfMemory { what: format!("running layer {layer}") }
}

/// One layer, with the threads and the memory to run it.
pub struct Probe<'a> {
    manifest: &'a Manifest,
    dir: PathBuf,
    number: usize,
    layer: Layer,
    trunk: Trunk,
    /// The part of the state that each text has for itself, and the part that they share.
    own_state: LayerShape,
    shared_state: LayerState,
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
        let [shared_state, own_state] = texts::divide(&architecture.states[number]);
        let refused = || no_memory(number);
        let mut scratch = Scratch::new(architecture, &sizes).ok_or_else(refused)?;
        scratch.tables = TableReader::single(dir, manifest, number, BATCH_TOKENS)?;
        Ok(Self {
            manifest,
            dir: dir.to_owned(),
            number,
            own_state,
            shared_state: LayerState::new(&shared_state, BATCH_TOKENS, texts::BITS)
                .ok_or_else(refused)?,
            layer,
            trunk: loader.read(&mut ())?,
            cache: banks.into_cache(shape, waste_cache::Options::default().lookahead(0))?,
            engine: Engine::new(Backend::best(), threads, sizes.engine, |_| {})
                .map_err(|cause| waste_io::Error::Spawn { cause })?,
            scratch,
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
    pub fn preview(&mut self, input: Input, routed: &mut Routed) -> Result<()> {
        let (spans, tokens, seen) = (input.spans(), input.ids.len(), routed.inputs.len());
        let Self { engine, profiler, trunk, own_state, shared_state, scratch, .. } = self;
        let entry = Boundary::before(self.manifest.model(), self.number);
        let texts = Texts::new(input.ids, input.windows, [&entry.shared, own_state], shared_state);
        let mut texts = texts.ok_or_else(|| no_memory(self.number))?;
        entry.load(input.stream, &spans, scratch, &mut texts);

        let cx = &mut Context::new(engine, profiler, trunk.with(&[]), Arithmetic::Prefill, tokens);
        let batch = &mut Batch { segments: &mut [], spans: &spans, texts: Some(&mut texts) };
        ngram::request(batch, self.number, scratch, cx.profiler);
        self.layer.preview(cx, batch, scratch, routed)?;
        check_finite(&self.dir, &routed.inputs[seen..], self.number)
    }

    /// Runs the whole layer, and returns the stream that enters the next one. `watch` is shown the
    /// names of trunk matrices with the rows that they multiply.
    pub fn advance(
        &mut self,
        input: Input,
        mut watch: impl FnMut(&[&str], &[f32]),
    ) -> Result<Vec<f32>> {
        let (spans, tokens, model) = (input.spans(), input.ids.len(), self.manifest.model());
        let Self { engine, profiler, trunk, own_state, shared_state, scratch, cache, .. } = self;
        let entry = Boundary::before(model, self.number);
        let texts = Texts::new(input.ids, input.windows, [&entry.shared, own_state], shared_state);
        let mut texts = texts.ok_or_else(|| no_memory(self.number))?;
        entry.load(input.stream, &spans, scratch, &mut texts);

        let cx = &mut Context::new(engine, profiler, trunk.with(&[]), Arithmetic::Prefill, tokens);
        cx.hook = Some(&mut watch);
        let batch = &mut Batch { segments: &mut [], spans: &spans, texts: Some(&mut texts) };
        ngram::request(batch, self.number, scratch, cx.profiler);
        cache.advance(tokens);
        self.layer.forward(None, cx, batch, cache, scratch, &mut ())?;

        let exit = Boundary::before(model, self.number + 1);
        let next = exit.store(&spans, scratch, &texts);
        check_finite(&self.dir, &next[..tokens * exit.residual_floats()], self.number)?;
        Ok(next)
    }
}
