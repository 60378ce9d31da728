//! Running one layer of a container that is still being written, to see its activations.
//!
//! This serves `waste-convert`, and is no part of the stable API.
#![doc(hidden)]

use std::path::{Path, PathBuf};

use waste_cache::ExpertCache;
use waste_format::{Manifest, TRUNK_FILE, VECTOR, model as spec};
use waste_io::{Access, DirectFile};
use waste_kernels::{Activation, Backend, Engine, Floats};

use crate::banks::{Banks, Decoder};
use crate::batch::{Arithmetic, Batch, Context, Piece};
use crate::integrity::CheckPolicy;
use crate::layers::{Embedding, Layer, State};
use crate::network::check;
use crate::profile::Clock;
use crate::scratch::{Needs, Scratch};
use crate::trunk::{Binder, Trunk};
use crate::{Error, Result};

/// The most tokens of one call.
pub const BATCH_TOKENS: usize = 1024;
/// The experts held at once.
const SLOTS: usize = 16;

/// What the routed experts of a layer are given, token by token.
#[derive(Debug, Default)]
pub struct Routed {
    /// A row of the experts' width for each token.
    pub inputs: Vec<f32>,
    /// The experts of each token.
    pub experts: Vec<u32>,
    /// The weight of each of those.
    pub weights: Vec<f32>,
}

/// The floats that one token carries into `layer`: the residual stream and its earlier blocks.
pub fn stream_floats(model: &spec::Model, layer: usize) -> usize {
    (1 + model.attn_res_block.map_or(0, |size| layer.div_ceil(size))) * model.hidden
}

/// What the model's experts apply between their matrices.
pub fn activation(model: &spec::Model) -> Activation {
    crate::layers::activation(model)
}

/// One layer, with the threads and the memory to run it.
pub struct Probe<'a> {
    manifest: &'a Manifest,
    dir: PathBuf,
    number: usize,
    layer: Layer,
    trunk: Trunk,
    state: State,
    cache: ExpertCache<Banks>,
    engine: Engine,
    scratch: Scratch,
    clock: Clock,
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
        crate::supported::check(manifest)?;
        let (model, layout) = (manifest.model(), manifest.record_layout());
        let blank =
            vec![[0; VECTOR]; layout.format().vq().map_or(0, |vq| 3 * vq.stages * vq.entries)];
        let entries = codebooks.unwrap_or(&blank);
        let share = entries.len() / 3;
        let decoder = || Decoder::new(layout, |part| &entries[part as usize * share..][..share]);

        let file = DirectFile::open(dir.join(TRUNK_FILE), Access::Buffered)?;
        let mut binder = Binder::new(manifest, &file);
        let layer = Layer::bind(model, number, &mut binder, decoder)?;
        let bank = manifest.banks().iter().find(|bank| bank.layer == number && codebooks.is_some());
        let banks = Banks::single(dir, bank, layout)?;
        let (experts, record_bytes) = (model.moe().experts, layout.record_bytes());
        let shape = waste_cache::Shape { layers: number + 1, experts, record_bytes, slots: SLOTS };

        let needs = Needs::of(manifest, BATCH_TOKENS);
        let refused = || Error::OutOfMemory { what: format!("running layer {number}") };
        Ok(Self {
            manifest,
            dir: dir.to_owned(),
            number,
            state: layer.attention.state(BATCH_TOKENS).ok_or_else(refused)?,
            layer,
            trunk: binder.read(&mut ())?,
            cache: banks.into_cache(shape, waste_cache::Options::default().lookahead(0))?,
            engine: Engine::new(Backend::best(), threads, needs.engine, |_| {})
                .map_err(|cause| waste_io::Error::Spawn { cause })?,
            scratch: Scratch::new(model, &needs).ok_or_else(refused)?,
            clock: Clock::new(),
        })
    }

    /// The stream that enters layer 0.
    pub fn embed(&mut self, ids: &[u32]) -> Result<Vec<f32>> {
        let table = Embedding::on_disk(self.manifest, &self.dir, CheckPolicy::Never, &mut ())?;
        let mut stream = vec![0.0; ids.len() * self.manifest.model().hidden];
        let Self { engine, clock, trunk, .. } = self;
        let cx = &mut Context::new(engine, clock, trunk.with(&[]), Arithmetic::Many, ids.len());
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
        let (pieces, tokens) = self.load(windows, stream);
        let Self { engine, clock, trunk, state, scratch, .. } = self;
        let cx = &mut Context::new(engine, clock, trunk.with(&[]), Arithmetic::Many, tokens);
        let batch = &mut Batch { segments: &mut [], pieces: &pieces, blank: Some(state) };
        let seen = routed.inputs.len();
        self.layer.preview(cx, batch, scratch, routed);
        check(&self.dir, &routed.inputs[seen..], self.number)
    }

    /// Runs the whole layer, and returns the stream that enters the next one. `watch` is shown the
    /// names of trunk matrices with the rows that they multiply.
    pub fn advance(
        &mut self,
        windows: &[usize],
        stream: &[f32],
        mut watch: impl FnMut(&[&str], &[f32]),
    ) -> Result<Vec<f32>> {
        let (pieces, tokens) = self.load(windows, stream);
        let Self { engine, clock, trunk, state, scratch, cache, .. } = self;
        let cx = &mut Context::new(engine, clock, trunk.with(&[]), Arithmetic::Many, tokens);
        cx.watch = Some(&mut watch);
        let batch = &mut Batch { segments: &mut [], pieces: &pieces, blank: Some(state) };
        cache.advance(tokens);
        self.layer.forward(None, cx, batch, cache, scratch, &mut ())?;

        let model = self.manifest.model();
        let mut next = vec![0.0; tokens * stream_floats(model, self.number + 1)];
        for (out, block) in next.chunks_mut(tokens * model.hidden).zip(blocks(scratch)) {
            out.copy_from_slice(&block[..out.len()]);
        }
        check(&self.dir, &next, self.number).map(|()| next)
    }

    /// Puts `stream` into the scratch memory. Returns a piece for each window, and their tokens.
    fn load(&mut self, windows: &[usize], stream: &[f32]) -> (Vec<Piece>, usize) {
        let (model, mut tokens) = (self.manifest.model(), 0);
        let piece = |(segment, &length): (usize, &usize)| {
            tokens += length;
            Piece { segment, tokens: 0..length, rows: tokens - length..tokens }
        };
        let pieces = windows.iter().enumerate().map(piece).collect();
        assert_eq!(stream.len(), tokens * stream_floats(model, self.number));
        for (floats, block) in stream.chunks(tokens * model.hidden).zip(blocks(&mut self.scratch)) {
            block[..floats.len()].copy_from_slice(floats);
        }
        (pieces, tokens)
    }
}

fn blocks(scratch: &mut Scratch) -> impl Iterator<Item = &mut Floats> {
    std::iter::once(&mut scratch.x).chain(&mut scratch.blocks)
}
