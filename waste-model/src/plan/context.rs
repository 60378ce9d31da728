//! How long a context may be.

use crate::network::Architecture;
use crate::state::Footprint;
use crate::{Error, KvBits, Options, Result};

/// The floors count this many positions of a context that grows.
const FLOOR_CONTEXT: usize = 4096;
/// A context grows no further if the config names no trained length.
const UNNAMED_LIMIT: usize = 1 << 17;
/// Positions are exact in an `f32` up to here.
const MAX_CONTEXT: usize = 1 << 24;

/// The lengths that a model and its options allow, whatever the budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ContextLimits {
    pub footprint: Footprint,
    /// The most positions under these options.
    pub longest: usize,
    /// The most that may be asked for.
    pub trained: usize,
    /// What the planned positions would take at 32 bits, beyond what they do.
    pub narrowing_saves: u64,
}

impl ContextLimits {
    pub fn of(architecture: &Architecture, options: &Options) -> Result<Self> {
        let (model, bits) = (architecture.model, options.chosen_kv_bits());
        let at =
            |positions, bits| Footprint::new(&architecture.states, bits, model.vocab, positions);
        let trained = model.max_context.unwrap_or(MAX_CONTEXT).min(MAX_CONTEXT);
        let (planned, longest) = match options.context {
            0 => (FLOOR_CONTEXT.min(trained), model.max_context.map_or(UNNAMED_LIMIT, |_| trained)),
            given if given <= trained => (given, given),
            given => {
                let reason =
                    format!("{given} positions are more than this model's limit of {trained}");
                return Err(Error::Option { name: "context", reason });
            }
        };
        let footprint = at(planned, bits);
        // A window is allocated whole, so one that is wider than the planned positions cannot grow.
        let grows = options.context == 0 && at(longest, bits).recurrent == footprint.recurrent;
        let wide = at(planned, KvBits::F32);
        Ok(Self {
            footprint: footprint.growing(grows),
            longest: if grows { longest } else { planned },
            trained,
            narrowing_saves: wide.bytes(planned).saturating_sub(footprint.bytes(planned)),
        })
    }
}
