//! The residual, from which each block reads its input and to which it adds its output.
//!
//! It is one running sum ([`plain`]), or several streams that hyper-connections join to the blocks
//! ([`sinkhorn`] and [`gated`]). A block finds its input in [`Scratch::input`], and leaves its output
//! in [`Scratch::output`].

mod gated;
mod plain;
mod sinkhorn;
mod streams;

use waste_format::model as spec;
use waste_kernels::Method;

use self::gated::{GatedLayer, GatedMix};
use self::plain::{BlockInput, PlainLayer};
use self::sinkhorn::{SinkhornLayer, SinkhornMerge};
pub(crate) use self::streams::HyperScratch;
use super::carried::CarriedWidths;
use super::scratch::Scratch;
use crate::compute::{Context, ScratchSizes};
use crate::weights::trunk::TrunkLoader;
use crate::{Error, Result};

/// How the blocks' outputs are combined.
#[derive(Clone, Copy)]
pub(crate) enum ResidualKind {
    /// Every block adds to one running sum.
    Plain,
    /// The sum is set aside and starts anew every few layers. Each block reads a mix of all the sums.
    Attention { layers_per_block: usize },
    /// Each block reads a weighted sum of several streams, and mixes them with each other.
    Sinkhorn,
    /// Each block reads several streams through a gate for each channel, of a low `rank`.
    Gated { rank: usize },
}

impl ResidualKind {
    pub fn of(model: &spec::Model) -> Self {
        match (&model.stream_merge, model.attn_res_block) {
            (Some(spec::StreamMerge::Gated(mix)), _) => Self::Gated { rank: mix.down.rows() },
            (Some(_), _) => Self::Sinkhorn,
            (None, Some(layers_per_block)) => Self::Attention { layers_per_block },
            (None, None) => Self::Plain,
        }
    }

    /// How many sums have been set aside when a token enters `layer`.
    pub fn blocks_before(self, layer: usize) -> usize {
        match self {
            Self::Plain | Self::Sinkhorn | Self::Gated { .. } => 0,
            Self::Attention { layers_per_block } => layer.div_ceil(layers_per_block),
        }
    }

    /// Asks for what a token carries from layer to layer.
    pub fn carry(self, model: &spec::Model, widths: &mut CarriedWidths) {
        (widths.streams, widths.pre) = match self {
            Self::Plain | Self::Attention { .. } => (0, 0),
            Self::Sinkhorn => (model.streams * model.hidden, model.streams),
            Self::Gated { .. } => (model.streams * model.hidden, 0),
        };
    }

    pub fn reserve(self, model: &spec::Model, sizes: &mut ScratchSizes) {
        match self {
            Self::Plain | Self::Attention { .. } => {}
            Self::Sinkhorn => sinkhorn::reserve(model, sizes),
            Self::Gated { rank } => gated::reserve(model, rank, sizes),
        }
    }
}

/// One of the two blocks of a layer.
#[derive(Clone, Copy)]
pub(crate) enum Site {
    Attention,
    FeedForward,
}

/// When the input of a layer's feed-forward block is guessed.
#[derive(Clone, Copy)]
pub(crate) enum Distance {
    /// The layer's attention has read its input.
    Near,
    /// The previous layer's feed-forward block has read its input.
    Far,
}

/// How the two blocks of one layer read and write the residual.
pub(crate) enum Residual {
    Plain(Box<PlainLayer>),
    Sinkhorn(Box<SinkhornLayer>),
    Gated(Box<GatedLayer>),
}

impl Residual {
    pub fn bind(model: &spec::Model, number: usize, loader: &mut TrunkLoader) -> Result<Self> {
        use spec::HyperConnection::{Gated, Sinkhorn};
        let layer = &model.layers[number];
        Ok(match (&layer.attention_hyper, &layer.feed_forward_hyper) {
            (None, None) => Self::Plain(PlainLayer::bind(model, number, loader)?.into()),
            (Some(Sinkhorn(a)), Some(Sinkhorn(b))) => {
                Self::Sinkhorn(SinkhornLayer::bind(model, layer, [a, b], loader)?.into())
            }
            (Some(Gated(a)), Some(Gated(b))) => {
                Self::Gated(GatedLayer::bind(model, number, [a, b], loader)?.into())
            }
            (other, _) => return Err(Error::unsupported("hyper-connection", other)),
        })
    }

    /// Makes the residual of the embeddings in [`Scratch::x`]. The first layer calls it.
    pub fn start(&self, cx: &mut Context, s: &mut Scratch) {
        match self {
            Self::Plain(_) => {}
            Self::Sinkhorn(_) | Self::Gated(_) => streams::start(cx, s),
        }
    }

    /// Writes the input of the block at `site`.
    pub fn read(&self, site: Site, cx: &mut Context, s: &mut Scratch) {
        match self {
            Self::Plain(layer) => layer.read(site, cx, s),
            Self::Sinkhorn(layer) => layer.read(site, cx, s),
            Self::Gated(layer) => layer.read(site, cx, s),
        }
    }

    /// Adds the output of the block at `site`.
    pub fn write(&self, site: Site, cx: &mut Context, s: &mut Scratch) {
        match self {
            Self::Plain(layer) => layer.write(site, cx, s),
            Self::Sinkhorn(_) | Self::Gated(_) => streams::write(cx, s),
        }
    }

    /// Guesses the input of the feed-forward block, and leaves the residual as it is. The guess goes
    /// to [`Scratch::output`], which is free at either distance. It uses only resident weights.
    pub fn guess(&self, distance: Distance, cx: &mut Context, s: &mut Scratch) {
        match self {
            Self::Plain(layer) => layer.guess(cx, s),
            Self::Sinkhorn(layer) => layer.guess(distance, cx, s),
            Self::Gated(layer) => layer.guess(cx, s),
        }
    }
}

/// How the output head reads the residual.
pub(crate) enum HeadInput {
    Plain(BlockInput),
    Sinkhorn(Box<SinkhornMerge>),
    Gated(Box<GatedMix>),
}

impl HeadInput {
    pub fn bind(model: &spec::Model, loader: &mut TrunkLoader) -> Result<Self> {
        let norm = &model.final_norm;
        Ok(match &model.stream_merge {
            None => Self::Plain(BlockInput::bind(model, &model.output_mixer, norm, loader)?),
            Some(spec::StreamMerge::Gated(mix)) => {
                Self::Gated(GatedMix::bind(model, mix, norm, loader)?.into())
            }
            Some(merge) => Self::Sinkhorn(SinkhornMerge::bind(model, merge, loader)?.into()),
        })
    }

    /// Writes the head's input for these `rows` of the batch, one after another.
    pub fn read(&self, cx: &mut Context, method: Method, rows: &[usize], s: &mut Scratch) {
        match self {
            Self::Plain(input) => input.read_rows(cx, rows, s),
            Self::Sinkhorn(merge) => merge.read_rows(cx, method, rows, s),
            Self::Gated(mix) => mix.read_rows(cx, method, rows, s),
        }
    }
}

impl Scratch {
    /// The streams of the first `tokens` rows, or their running sum if there are no streams.
    pub fn residual(&self, tokens: usize, hidden: usize) -> &[f32] {
        match self.carried.widths.streams {
            0 => &self.x[..tokens * hidden],
            width => &self.carried.streams[..tokens * width],
        }
    }
}
