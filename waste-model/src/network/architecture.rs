//! A model's description, narrowed to the kinds of block that this crate can run.
//!
//! The enums of `waste-format` are `#[non_exhaustive]`, so matching on them always needs a wildcard.
//! Each is matched just once, in its block's `of` function, which refuses an unknown kind by name.
//! Everything else matches on the exhaustive enums here, so the compiler shows every place that a new
//! kind has to touch.

use waste_format::{Manifest, Tensor, model as spec};
use waste_kernels::Activation;

use super::attention::AttentionKind;
use super::carried::CarriedWidths;
use super::feed_forward::FeedForwardKind;
use super::mlp;
use super::ngram::NgramKind;
use super::residual::ResidualKind;
use crate::Result;
use crate::state::{ChoiceBuffer, LayerShape};
use crate::weights::formats::{ExpertFormat, TrunkFormat, expert_format};

/// Everything that decides how a model is run, apart from its weights.
pub(crate) struct Architecture<'a> {
    pub manifest: &'a Manifest,
    pub model: &'a spec::Model,
    pub layers: Vec<LayerKinds<'a>>,
    /// The state of each layer.
    pub states: Vec<LayerShape>,
    pub carried: CarriedWidths,
    pub residual: ResidualKind,
    pub activation: Activation,
    /// The format of the largest records, by which scratch memory is sized.
    pub expert_format: Box<dyn ExpertFormat>,
}

/// The blocks of one layer.
pub(crate) struct LayerKinds<'a> {
    pub ngram: Option<NgramKind<'a>>,
    pub attention: AttentionKind<'a>,
    pub feed_forward: FeedForwardKind<'a>,
}

/// The parts of a layer's state. Each of its blocks that remembers anything adds its own here.
pub(super) fn state_shape(layer: &spec::Layer) -> Result<LayerShape> {
    let mut shape = LayerShape::default();
    AttentionKind::of(&layer.attention)?.state(&mut shape);
    if let Some(ngram) = NgramKind::of(layer)? {
        ngram.state(&mut shape);
    }
    Ok(shape)
}

impl<'a> Architecture<'a> {
    /// Fails with [`Error::Unsupported`](crate::Error::Unsupported) if any part is unknown here.
    pub fn of(manifest: &'a Manifest) -> Result<Self> {
        let model = manifest.model();
        for tensor in model.tensors() {
            TrunkFormat::of(manifest.entry(tensor))?;
        }
        let layers = model.layers.iter().map(|layer| {
            let attention = AttentionKind::of(&layer.attention)?;
            Ok(LayerKinds {
                ngram: NgramKind::of(layer)?,
                attention,
                feed_forward: FeedForwardKind::of(&layer.feed_forward)?,
            })
        });
        Ok(Self {
            manifest,
            model,
            layers: layers.collect::<Result<_>>()?,
            states: model.layers.iter().map(state_shape).collect::<Result<_>>()?,
            carried: CarriedWidths::of(model),
            residual: ResidualKind::of(model),
            activation: mlp::activation(model)?,
            expert_format: expert_format(manifest.record_layout())?,
        })
    }

    /// The attention of each layer.
    pub fn attention(&self) -> impl Iterator<Item = AttentionKind<'a>> {
        self.layers.iter().map(|layer| layer.attention)
    }

    /// The projections that blocks view for themselves, and so cannot live on a GPU. All others are only
    /// ever multiplied through a `Context`.
    pub fn viewed_matrices(&self) -> Vec<&'a Tensor> {
        self.attention().filter_map(AttentionKind::viewed_matrix).collect()
    }

    /// The earlier blocks of the residual stream that a token has by the end of the pass.
    pub fn residual_blocks(&self) -> usize {
        self.residual.blocks_before(self.layers.len())
    }

    /// The floats that a token has in the buffers that last from layer to layer.
    pub fn lasting_floats(&self) -> usize {
        (1 + self.residual_blocks()) * self.model.hidden + self.carried.total()
    }

    /// The buffers of choices and of candidates, as each layer leaves them.
    pub fn choices(&self) -> Vec<[ChoiceBuffer; 2]> {
        let mut so_far = CarriedWidths::default();
        let after = |attention: AttentionKind| {
            attention.carry(&mut so_far);
            [
                ChoiceBuffer { width: self.carried.chosen, unit: so_far.chosen_unit },
                ChoiceBuffer { width: self.carried.candidates, unit: so_far.candidate_unit },
            ]
        };
        self.attention().map(after).collect()
    }

    /// The floats that a draft records for each token, so that its state can be rewound.
    pub fn replay_floats(&self) -> usize {
        self.attention().map(AttentionKind::replay_floats).sum()
    }
}
