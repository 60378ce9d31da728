//! N-gram tables, whose rows add to the residual streams at the start of a layer.
//!
//! The rows depend on token ids alone, so a pass [requests](request) those of every table before it
//! does anything else. They arrive while the first layers run.

mod engram;
mod gate;
mod ple;

use waste_format::model as spec;

use self::engram::Engram;
use self::ple::Ple;
use super::batch::{Batch, TokenHistory};
use super::scratch::Scratch;
use crate::compute::{Context, Phase, Profiler, ScratchSizes};
use crate::state::LayerShape;
use crate::weights::trunk::TrunkLoader;
use crate::{Error, Result};

/// The description of a layer's n-gram block.
#[derive(Clone, Copy)]
pub(crate) enum NgramKind<'a> {
    Ple(&'a spec::Ngram, &'a spec::Ple),
    Engram(&'a spec::Engram),
}

impl<'a> NgramKind<'a> {
    /// `None` if the layer has no table.
    pub fn of(layer: &'a spec::Layer) -> Result<Option<Self>> {
        let kind = |ngram: &'a spec::Ngram| match &ngram.kind {
            spec::NgramKind::Ple(ple) => Ok(Self::Ple(ngram, ple)),
            spec::NgramKind::Engram(engram) => Ok(Self::Engram(engram)),
            other => Err(Error::unsupported("n-gram table", other)),
        };
        layer.ngram.as_deref().map(kind).transpose()
    }

    /// Adds what the block remembers to the state of its layer.
    pub fn state(self, shape: &mut LayerShape) {
        match self {
            Self::Ple(ngram, ple) => ple::state(ngram, ple, shape),
            Self::Engram(_) => {}
        }
    }

    pub fn reserve(self, sizes: &mut ScratchSizes) {
        match self {
            Self::Ple(_, ple) => ple::reserve(ple, sizes),
            Self::Engram(engram) => engram::reserve(engram, sizes),
        }
    }

    pub fn bind(self, loader: &mut TrunkLoader) -> Result<Ngram> {
        Ok(match self {
            Self::Ple(ngram, ple) => Ngram::Ple(Ple::bind(ngram, ple, loader)?.into()),
            Self::Engram(engram) => Ngram::Engram(Engram::bind(engram, loader)?.into()),
        })
    }
}

/// A layer's n-gram block, bound to its weights.
pub(crate) enum Ngram {
    Ple(Box<Ple>),
    Engram(Box<Engram>),
}

/// Starts reading the rows that `batch` needs from `first_layer` on, if the model has tables.
pub(super) fn request(batch: &Batch, first_layer: usize, s: &mut Scratch, profiler: &mut Profiler) {
    if let Some(tables) = &mut s.tables {
        profiler.lap(Phase::Other);
        tables.request(first_layer, batch.histories().map(TokenHistory::backwards));
        profiler.lap(Phase::Rows);
    }
}

impl Ngram {
    /// Waits for the batch's rows of the table of `layer`, and adds what they give to the streams.
    pub fn forward(
        &self,
        cx: &mut Context,
        batch: &mut Batch,
        layer: usize,
        s: &mut Scratch,
    ) -> Result<()> {
        cx.profiler.lap(Phase::Other);
        let rows = s.tables.as_mut().expect("the tables are open").wait(layer);
        cx.profiler.lap(Phase::Rows);
        let (rows, backend) = (rows?, cx.engine.backend());
        let join = |cx: &mut Context, joined: &mut [f32]| {
            cx.engine.for_rows(joined, rows.width(), |row, out| rows.decode(backend, row, out));
        };
        let streams = match s.carried.widths.streams {
            0 => &mut s.x[..],
            _ => &mut s.carried.streams[..],
        };
        match self {
            Self::Ple(ple) => ple.forward(cx, batch, layer, join, &mut s.arena, streams),
            Self::Engram(engram) => engram.forward(cx, join, &mut s.arena, streams),
        }
        cx.profiler.lap(Phase::Other);
        Ok(())
    }
}
