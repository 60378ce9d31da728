//! The kinds of attention. Each module applies the projections, and `waste-attn` does what lies
//! between them.

mod compressed;
mod delta_net;
mod gqa;
mod indexer;
mod kda;
mod mla;

use std::ops::Range;

use waste_attn::{KdaState, Rope, Yarn};
use waste_format::{Tensor, model as spec};
use waste_kernels::Engine;

use super::batch::Batch;
use super::carried::{CarriedWidths, Choice};
use crate::compute::{Arena, Context, ScratchSizes};
use crate::state::{LayerShape, Part, PartShape};
use crate::weights::trunk::TrunkLoader;
use crate::{Error, Result};

/// The description of a layer's attention, from which its memory is planned.
#[derive(Clone, Copy)]
pub(crate) enum AttentionKind<'a> {
    Kda(&'a spec::Kda),
    DeltaNet(&'a spec::DeltaNet),
    Mla(&'a spec::Mla),
    Gqa(&'a spec::Gqa),
    Compressed(&'a spec::Compressed),
}

/// The scratch memory that attention works in.
pub(crate) struct AttentionScratch<'a> {
    pub arena: &'a mut Arena,
    /// What the last indexer has chosen, which a layer may use or replace.
    pub choice: &'a mut Choice,
}

/// How many tokens of a draft were run, and how many of those stand.
#[derive(Clone, Copy)]
pub(crate) struct DraftOutcome {
    pub run: usize,
    pub kept: usize,
}

impl DraftOutcome {
    /// Takes arrays with rows of these widths from the front of `replay_log`, and gives the rows of
    /// the tokens that stand.
    fn take_kept<'a, const N: usize>(
        self,
        replay_log: &mut &'a [f32],
        widths: [usize; N],
    ) -> [&'a [f32]; N] {
        widths.map(|width| {
            &replay_log.split_off(..self.run * width).expect("recorded")[..self.kept * width]
        })
    }
}

impl<'a> AttentionKind<'a> {
    pub fn of(attention: &'a spec::Attention) -> Result<Self> {
        match attention {
            spec::Attention::Kda(kda) => Ok(Self::Kda(kda)),
            spec::Attention::DeltaNet(net) => Ok(Self::DeltaNet(net)),
            spec::Attention::Mla(mla) => Ok(Self::Mla(mla)),
            spec::Attention::Gqa(gqa) => Ok(Self::Gqa(gqa)),
            spec::Attention::Compressed(attention) => Ok(Self::Compressed(attention)),
            other => Err(Error::unsupported("attention", other)),
        }
    }

    /// The projection that it needs in RAM, if there is one.
    pub fn viewed_matrix(self) -> Option<&'a Tensor> {
        match self {
            Self::Mla(mla) => Some(&mla.kv_b),
            Self::Compressed(attention) => Some(&attention.out_a),
            Self::Kda(_) | Self::DeltaNet(_) | Self::Gqa(_) => None,
        }
    }

    pub fn reserve(self, sizes: &mut ScratchSizes) {
        match self {
            Self::Kda(kda) => kda::reserve(kda, sizes),
            Self::DeltaNet(net) => delta_net::reserve(net, sizes),
            Self::Mla(mla) => mla::reserve(mla, sizes),
            Self::Gqa(gqa) => gqa::reserve(gqa, sizes),
            Self::Compressed(attention) => compressed::reserve(attention, sizes),
        }
    }

    /// Declares the parts of its state.
    pub fn state(self, shape: &mut LayerShape) {
        // The cores count both copies of a recurrent state.
        let recurrent = |both: usize| PartShape::Recurrent { floats: both / 2 };
        match self {
            Self::Kda(kda) => shape.own(Part::Attention, recurrent(kda::shape(kda).state_floats())),
            Self::DeltaNet(net) => {
                shape.own(Part::Attention, recurrent(delta_net::shape(net).state_floats()));
            }
            Self::Mla(mla) => mla::state(mla, shape),
            Self::Gqa(gqa) => gqa::state(gqa, shape),
            Self::Compressed(attention) => compressed::state(attention, shape),
        }
    }

    /// Declares what it leaves for later layers in each token's [`Choice`].
    pub fn carry(self, widths: &mut CarriedWidths) {
        match self {
            Self::Kda(_) | Self::DeltaNet(_) => {}
            Self::Mla(spec::Mla { indexer, .. }) | Self::Gqa(spec::Gqa { indexer, .. }) => {
                indexer.iter().for_each(|indexer| indexer::carry(indexer, widths));
            }
            Self::Compressed(attention) => compressed::carry(attention, widths),
        }
    }

    /// The floats that a draft records for each token, so that the state can go back to any of them.
    pub fn replay_floats(self) -> usize {
        match self {
            Self::Kda(kda) => kda::inputs(kda::shape(kda)).iter().sum(),
            Self::DeltaNet(net) => delta_net::widths(net).iter().sum(),
            Self::Mla(_) | Self::Gqa(_) | Self::Compressed(_) => 0,
        }
    }

    pub fn bind(self, model: &spec::Model, loader: &mut TrunkLoader) -> Result<Attention> {
        Ok(match self {
            Self::Kda(kda) => Attention::Kda(kda::Kda::bind(kda, model.eps, loader)?.into()),
            Self::DeltaNet(net) => {
                Attention::DeltaNet(delta_net::DeltaNet::bind(net, model.eps, loader)?.into())
            }
            Self::Mla(mla) => Attention::Mla(mla::Mla::bind(mla, loader)?.into()),
            Self::Gqa(gqa) => Attention::Gqa(gqa::Gqa::bind(gqa, model.eps, loader)?.into()),
            Self::Compressed(attention) => Attention::Compressed(
                compressed::Compressed::bind(attention, model.eps, loader)?.into(),
            ),
        })
    }
}

/// A layer's attention, bound to its weights.
pub(crate) enum Attention {
    Kda(Box<kda::Kda>),
    DeltaNet(Box<delta_net::DeltaNet>),
    Mla(Box<mla::Mla>),
    Gqa(Box<gqa::Gqa>),
    Compressed(Box<compressed::Compressed>),
}

impl Attention {
    /// Rolls a recurrent `state` back, and advances it by the tokens of a draft that stand.
    pub fn replay(
        &self,
        engine: &mut Engine,
        state: &mut KdaState,
        replay_log: &mut &[f32],
        outcome: DraftOutcome,
        arena: &mut Arena,
    ) {
        match self {
            Self::Kda(kda) => kda.replay(engine, state, replay_log, outcome, arena),
            Self::DeltaNet(net) => net.replay(engine, state, replay_log, outcome, arena),
            _ => unreachable!("only these have a recurrent state"),
        }
    }

    pub fn forward(
        &self,
        cx: &mut Context,
        batch: &mut Batch,
        layer: usize,
        x: &[f32],
        scratch: AttentionScratch,
        out: &mut [f32],
    ) {
        match self {
            Self::Kda(kda) => kda.forward(cx, batch, layer, x, scratch.arena, out),
            Self::DeltaNet(net) => net.forward(cx, batch, layer, x, scratch.arena, out),
            Self::Mla(mla) => mla.forward(cx, batch, layer, x, scratch, out),
            Self::Gqa(gqa) => gqa.forward(cx, batch, layer, x, scratch, out),
            Self::Compressed(attention) => attention.forward(cx, batch, layer, x, scratch, out),
        }
    }
}

/// The rotation that `rope` describes.
fn rope(rope: &spec::Rope) -> Rope {
    let mut rotation = Rope::new(rope.dim, rope.theta);
    if let Some(described) = rope.yarn {
        let mut yarn = Yarn::new(described.factor, described.original_context);
        (yarn.beta_fast, yarn.beta_slow) = (described.beta_fast, described.beta_slow);
        (yarn.truncate, yarn.magnitude) = (described.truncate, described.magnitude);
        rotation = rotation.with_yarn(yarn);
    }
    if rope.interleaved { rotation.interleaved() } else { rotation }
}

/// The floats of `rows` in an array with rows of `width`.
fn span(rows: &Range<usize>, width: usize) -> Range<usize> {
    rows.start * width..rows.end * width
}

/// The pairs of a query and a key that it sees, when `tokens` end a history of `positions`.
fn pairs(tokens: usize, positions: usize) -> usize {
    tokens * positions - tokens * (tokens - 1) / 2
}
