//! What a token carries from layer to layer, besides the residual stream.

use waste_format::model as spec;
use waste_kernels::Floats;

use super::attention::AttentionKind;
use super::residual::ResidualKind;
use crate::state::ChoiceUnit;

/// The values that each token has in each buffer of [`Carried`]. Every block raises the figures to
/// what it needs. The plan, a paused pass and calibration follow from them.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct CarriedWidths {
    pub streams: usize,
    pub pre: usize,
    pub chosen: usize,
    pub candidates: usize,
    /// What the last block to fill each of those two has chosen from.
    pub chosen_unit: Option<ChoiceUnit>,
    pub candidate_unit: Option<ChoiceUnit>,
}

impl CarriedWidths {
    pub fn of(model: &spec::Model) -> Self {
        let mut widths = Self::default();
        ResidualKind::of(model).carry(model, &mut widths);
        let known = model.layers.iter().flat_map(|layer| AttentionKind::of(&layer.attention));
        known.for_each(|attention| attention.carry(&mut widths));
        widths
    }

    /// The four-byte values of one token, in all buffers together.
    pub fn total(self) -> usize {
        self.streams + self.pre + self.chosen + self.candidates
    }
}

/// Buffers with a row for each token of the largest batch. A layer finds in them what the layers
/// before it have left. Layer 0 finds nothing.
pub(crate) struct Carried {
    /// The streams of hyper-connections.
    pub streams: Floats,
    /// The weights with which the next block reads those streams, if an earlier block computes them.
    pub pre: Floats,
    pub choice: Choice,
    pub widths: CarriedWidths,
}

/// What the last indexer has chosen for each token.
pub(crate) struct Choice {
    /// The positions, blocks or entries to attend to, in rows of `chosen_width`.
    pub chosen: Vec<u32>,
    pub chosen_width: usize,
    /// The blocks within which later indexers choose, in rows of `candidates_width`.
    pub candidates: Vec<u32>,
    pub candidates_width: usize,
}

/// One buffer that lasts from layer to layer.
pub(crate) struct Buffer<'a> {
    /// A row for each token. Whole numbers are here by their bits.
    pub values: &'a mut [f32],
    pub width: usize,
}

impl Carried {
    /// Allocates the buffers for `tokens`, unless the system refuses the memory.
    pub fn new(widths: CarriedWidths, tokens: usize) -> Option<Self> {
        let numbers = |width| bytemuck::try_zeroed_vec(tokens * width).ok();
        Some(Self {
            streams: Floats::try_zeros(tokens * widths.streams)?,
            pre: Floats::try_zeros(tokens * widths.pre)?,
            choice: Choice {
                chosen: numbers(widths.chosen)?,
                chosen_width: widths.chosen,
                candidates: numbers(widths.candidates)?,
                candidates_width: widths.candidates,
            },
            widths,
        })
    }

    pub fn buffers(&mut self) -> [Buffer<'_>; 4] {
        let Choice { chosen, chosen_width, candidates, candidates_width } = &mut self.choice;
        [
            Buffer { values: &mut self.streams, width: self.widths.streams },
            Buffer { values: &mut self.pre, width: self.widths.pre },
            Buffer { values: bytemuck::cast_slice_mut(chosen), width: *chosen_width },
            Buffer { values: bytemuck::cast_slice_mut(candidates), width: *candidates_width },
        ]
    }
}
