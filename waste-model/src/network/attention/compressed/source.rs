//! Makes the entries of compressed attention, and their index keys.

use std::ops::Range;

use waste_attn::{CompressorShape, RowCache};
use waste_format::model as spec;

use crate::compute::{Context, Phase};
use crate::network::attention::span;
use crate::network::norm::RmsNorm;
use crate::state::{LayerShape, Part, PartShape, SpanState};
use crate::weights::trunk::{TrunkLoader, Weight};
use crate::{Error, Result};

/// What makes a layer's entries and keys, bound to its weights.
pub(super) struct EntrySource {
    entries: Compressor,
    keys: Option<KeySource>,
}

enum KeySource {
    Compressed(Compressor),
    /// The keys are projections of the entries, before those are rotated.
    Projected(Weight, RmsNorm),
}

struct Compressor {
    core: waste_attn::Compressor,
    values: Weight,
    /// It is absent where one position makes a row.
    gates: Option<Weight>,
    /// The part of the state that holds the projections of an unfinished block.
    unfinished: Part,
}

/// An [`EntrySource`] with the projections of a batch.
pub(super) struct ProjectedSource<'a> {
    source: &'a EntrySource,
    for_entries: Projections<'a>,
    for_keys: Projections<'a>,
}

/// What one compressor pools, with a row for each token of the batch.
#[derive(Default)]
struct Projections<'a> {
    values: &'a [f32],
    gates: &'a mut [f32],
}

fn shape(compressor: &spec::Compressor, ratio: usize) -> CompressorShape {
    let mut shape = CompressorShape::new(compressor.width, ratio);
    shape.overlaps = compressor.overlaps;
    shape
}

/// The floats that [`EntrySource::project`] needs for each token.
pub(super) fn token_floats(entries: &spec::Entries) -> usize {
    let spec::EntrySource::Own { compressor, keys } = &entries.source else { return 0 };
    let floats = |compressor| 2 * shape(compressor, entries.ratio).input_width();
    match keys.as_deref() {
        Some(spec::IndexKeys::Compressed(keys)) => floats(compressor) + floats(keys),
        _ => floats(compressor),
    }
}

/// The floats that [`ProjectedSource::extend`] needs for each block that its tokens complete.
pub(super) fn block_floats(entries: &spec::Entries) -> usize {
    let spec::EntrySource::Own { compressor, keys } = &entries.source else { return 0 };
    match keys.as_deref() {
        Some(spec::IndexKeys::Compressed(keys)) => compressor.width + keys.width,
        Some(spec::IndexKeys::Projected(keys)) => compressor.width + keys.proj.rows(),
        _ => compressor.width,
    }
}

pub(super) fn state(entries: &spec::Entries, layer: &mut LayerShape) {
    let spec::EntrySource::Own { compressor, keys } = &entries.source else {
        layer.borrow(Part::Entries);
        if matches!(entries.choice, spec::EntryChoice::Indexed { .. }) {
            layer.borrow(Part::IndexKeys);
        }
        return;
    };
    let stride = entries.ratio;
    let mut compressed = |compressor, rows: Part, unfinished: Part| {
        let shape = shape(compressor, stride);
        layer.own(rows, PartShape::RowCache { width: shape.width, stride });
        let (width, window) = (2 * shape.input_width(), shape.reach() - 1);
        layer.own(unfinished, PartShape::RowWindow { width, window });
    };
    compressed(compressor, Part::Entries, Part::UnfinishedEntry);
    match keys.as_deref() {
        Some(spec::IndexKeys::Compressed(keys)) => {
            compressed(keys, Part::IndexKeys, Part::UnfinishedKey);
        }
        Some(spec::IndexKeys::Projected(keys)) => {
            layer.own(Part::IndexKeys, PartShape::RowCache { width: keys.proj.rows(), stride });
        }
        _ => {}
    }
}

impl EntrySource {
    /// Gives `None` if an earlier layer makes the entries.
    pub fn bind(
        entries: &spec::Entries,
        epsilon: f32,
        loader: &mut TrunkLoader,
    ) -> Result<Option<Self>> {
        let (compressor, keys) = match &entries.source {
            spec::EntrySource::Own { compressor, keys } => (compressor, keys),
            spec::EntrySource::Layer(_) => return Ok(None),
            other => return Err(Error::unsupported("source of entries", other)),
        };
        let mut bind = |compressor, unfinished| {
            Compressor::bind(compressor, entries.ratio, epsilon, unfinished, loader)
        };
        let entries = bind(compressor, Part::UnfinishedEntry)?;
        let keys = match keys.as_deref() {
            None => None,
            Some(spec::IndexKeys::Compressed(keys)) => {
                Some(KeySource::Compressed(bind(keys, Part::UnfinishedKey)?))
            }
            Some(spec::IndexKeys::Projected(keys)) => Some(KeySource::Projected(
                loader.matrix(&keys.proj),
                RmsNorm::bind(&keys.norm, epsilon, loader)?,
            )),
            Some(other) => return Err(Error::unsupported("index keys", other)),
        };
        Ok(Some(Self { entries, keys }))
    }

    /// Projects the layer's input into `buffer`, which has [`token_floats`] for each token.
    pub fn project<'a>(
        &'a self,
        cx: &mut Context,
        x: &[f32],
        mut buffer: &'a mut [f32],
    ) -> ProjectedSource<'a> {
        let for_entries = self.entries.project(cx, x, &mut buffer);
        let for_keys = match &self.keys {
            Some(KeySource::Compressed(keys)) => keys.project(cx, x, &mut buffer),
            Some(KeySource::Projected(..)) | None => Projections::default(),
        };
        ProjectedSource { source: self, for_entries, for_keys }
    }
}

impl ProjectedSource<'_> {
    /// Adds the tokens in `rows` of the batch to a sequence's entries and keys, and returns those.
    /// `scratch` has [`block_floats`] for each block that they complete.
    pub fn extend<'s>(
        &mut self,
        cx: &mut Context,
        core: &waste_attn::Compressed,
        rows: &Range<usize>,
        state: &mut SpanState<'s>,
        scratch: &mut [f32],
    ) -> (Option<&'s RowCache>, Option<&'s RowCache>) {
        let entries = state.row_cache(Part::Entries);
        let (width, stride) = (entries.width(), entries.stride());
        let added = entries.next_rows(rows.len());
        let (new_entries, scratch) = scratch.split_at_mut(added.len() * width);
        let position = |row: usize| (added.start + row) * stride;
        self.source.entries.compress(cx, &mut self.for_entries, rows, state, new_entries);

        let keys = self.source.keys.as_ref().map(|source| {
            let keys = state.row_cache(Part::IndexKeys);
            let (width, new_keys) = (keys.width(), &mut scratch[..added.len() * keys.width()]);
            match source {
                KeySource::Compressed(compressor) => {
                    compressor.compress(cx, &mut self.for_keys, rows, state, new_keys);
                }
                KeySource::Projected(..) if added.is_empty() => {}
                KeySource::Projected(to_key, norm) => {
                    cx.profiler.lap(Phase::Attention);
                    cx.project(new_entries, [(to_key, new_keys)]);
                    norm.apply_to_heads(cx, new_keys);
                }
            }
            core.rotate(cx.engine, new_keys, 1, width, position);
            keys.extend(rows.len(), new_keys);
            &*keys
        });
        core.rotate(cx.engine, new_entries, 1, width, position);
        entries.extend(rows.len(), new_entries);
        (Some(entries), keys)
    }
}

impl Compressor {
    fn bind(
        compressor: &spec::Compressor,
        ratio: usize,
        epsilon: f32,
        unfinished: Part,
        loader: &mut TrunkLoader,
    ) -> Result<Self> {
        let shape = shape(compressor, ratio);
        let core = waste_attn::Compressor::new(shape, loader.vector(&compressor.norm)?, epsilon);
        // The softmax of one gate is 1, whatever the gate.
        let gates = compressor.gate.as_ref().filter(|_| shape.reach() > 1);
        Ok(Self {
            core: match &compressor.position_bias {
                Some(bias) => core.with_position_bias(loader.vector(bias)?),
                None => core,
            },
            values: loader.matrix(&compressor.kv),
            gates: gates.map(|gates| loader.matrix(gates)),
            unfinished,
        })
    }

    /// Takes the room for the results from the front of `buffer`.
    fn project<'a>(
        &self,
        cx: &mut Context,
        x: &[f32],
        buffer: &mut &'a mut [f32],
    ) -> Projections<'a> {
        let [values, gates] = [cx.tokens * self.values.rows(); 2]
            .map(|len| buffer.split_off_mut(..len).expect("counted by `token_floats`"));
        match &self.gates {
            Some(to_gates) => cx.project(x, [(&self.values, values), (to_gates, gates)]),
            None => cx.project(x, [(&self.values, values)]),
        }
        Projections { values, gates }
    }

    /// Writes a row to `out` for each block that the tokens in `rows` of the batch complete.
    fn compress(
        &self,
        cx: &mut Context,
        projections: &mut Projections,
        rows: &Range<usize>,
        state: &mut SpanState,
        out: &mut [f32],
    ) {
        let floats = span(rows, self.values.rows());
        let (values, gates) = (&projections.values[floats.clone()], &mut projections.gates[floats]);
        if self.gates.is_some() {
            self.core.compress(cx.engine, state.row_window(self.unfinished), values, gates, out);
        } else {
            self.core.compress_singles(cx.engine, values, out);
        }
        let terms = out.len() * self.core.shape().reach();
        cx.profiler.count(Phase::Attention, 2 * 4 * terms, terms);
    }
}
