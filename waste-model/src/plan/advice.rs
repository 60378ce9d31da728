//! What to change so that a longer context fits.

use std::fmt;

use super::Plan;
use crate::{KvBits, Options, Result};

/// A budget that is advised also has room for a reply of this many tokens.
const REPLY_TOKENS: usize = 1024;
const MIB: u64 = 1 << 20;

/// What would make room for a sequence that is too long for the context. It is displayed as a clause
/// that names the flags of the `waste` command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ContextAdvice {
    /// The budget is what limits the context.
    #[non_exhaustive]
    Budget {
        /// A budget that holds the sequence and a reply of 1,024 tokens, in whole MiB.
        bytes: u64,
        /// Whether that is more RAM than this process can use.
        exceeds_ram: bool,
        /// Whether the present budget holds the sequence with [`KvBits::I8`].
        fits_in_8_bits: bool,
    },
    /// The context does not grow so far, and a longer one has to be [asked for](Options::context).
    SetContext,
    /// No option helps, since the sequence is longer than the model was trained for.
    #[non_exhaustive]
    TrainedLimit {
        /// The most positions that the model takes.
        positions: usize,
    },
}

impl ContextAdvice {
    /// The advice for a sequence of `positions` under `options`. `plan` is called with a few dozen
    /// variants of those, since the shares of batches and drafts grow with the budget too.
    ///
    /// For an open model, there is [`Model::context_advice`](crate::Model::context_advice).
    pub fn find(
        positions: usize,
        options: &Options,
        plan: impl Fn(&Options) -> Result<Plan>,
    ) -> Result<Self> {
        let present = plan(options)?;
        let limits = present.limits;
        if positions > limits.trained {
            return Ok(Self::TrainedLimit { positions: limits.trained });
        } else if !present.grows || positions > limits.longest {
            return Ok(Self::SetContext);
        }
        let holds = |options: Options, positions| {
            plan(&options).map(|plan| plan.expert_cache_bytes.is_some() && plan.ctx >= positions)
        };
        let wanted = (positions + REPLY_TOKENS).min(limits.longest);
        let is_enough = |mebibytes: u64| holds(options.clone().budget(mebibytes * MIB), wanted);

        // A larger budget may hold a little less, so only one that was tried is named.
        let (mut low, mut high) = (present.budget_bytes / MIB, present.budget_bytes / MIB + 1);
        loop {
            if high > u64::MAX / MIB {
                return Ok(Self::SetContext);
            } else if is_enough(high)? {
                break;
            }
            (low, high) = (high, 2 * high);
        }
        while high - low > 1 {
            let middle = low.midpoint(high);
            (low, high) = if is_enough(middle)? { (low, middle) } else { (middle, high) };
        }
        Ok(Self::Budget {
            bytes: high * MIB,
            exceeds_ram: (1..high * MIB).contains(&present.usable_ram_bytes),
            fits_in_8_bits: present.kv_bits != KvBits::I8
                && holds(options.clone().kv_bits(KvBits::I8), positions)?,
        })
    }
}

impl fmt::Display for ContextAdvice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Budget { bytes, exceeds_ram, fits_in_8_bits } => {
                let ram = if exceeds_ram { ", which is more than this machine has," } else { "" };
                let narrow = if fits_in_8_bits { ", and so would --kv-bits 8" } else { "" };
                write!(f, "--budget {}M{ram} would hold it{narrow}", bytes / MIB)
            }
            Self::SetContext => f.write_str("--ctx sets the context"),
            Self::TrainedLimit { positions } => {
                write!(f, "the model was trained for at most {positions} positions")
            }
        }
    }
}
