//! Lending the expert cache's memory, and advising on a context that is too short.

use waste_cache::Loan;
use waste_io::Ram;

use super::Model;
use crate::{ContextAdvice, Options, Plan, Result, Session};

/// What a model's plan was made from, besides its manifest and its vision tower.
pub(super) struct PlanInputs {
    pub options: Options,
    pub tokenizer_bytes: u64,
    pub ram: Ram,
}

impl Model {
    /// Makes room within the budget for `bytes` of the caller's own, as each [`Session`](crate::Session)
    /// does for itself.
    ///
    /// A loan first uses budget that the expert cache has no use for, and then shrinks the cache, never
    /// below its least size. It never fails: past [`Plan::lendable_bytes`] in all, memory adds to the
    /// budget. Any thread may call this, also during a pass and from an [`Observer`](crate::Observer).
    pub fn borrow(&self, bytes: u64) -> Loan {
        self.lender.borrow(bytes)
    }

    /// Whether a loan of `bytes` would be within the budget, even once `session` has grown to `end`
    /// positions.
    pub(crate) fn can_lend(&self, bytes: u64, session: &Session, end: usize) -> bool {
        let [now, then] = [session.tokens().len(), end].map(|len| self.plan.session_bytes(len));
        let growth = if self.plan.grows { then.saturating_sub(now) } else { 0 };
        self.borrowed_bytes() + growth + bytes <= self.plan.lendable_bytes
    }

    /// What sessions, images and other [loans](Self::borrow) have taken now.
    pub fn borrowed_bytes(&self) -> u64 {
        self.lender.borrowed_bytes()
    }

    /// The size of the expert cache now, without what it has lent.
    pub fn expert_cache_bytes(&self) -> u64 {
        self.lender.slots() as u64 * self.plan.record_bytes
    }

    /// What would make room for a sequence of this many positions in all. After
    /// [`Error::ContextFull`](crate::Error::ContextFull), those are `context - room + needed`.
    pub fn context_advice(&self, positions: usize) -> ContextAdvice {
        ContextAdvice::find(positions, &self.plan_inputs.options, |options| self.plan_for(options))
            .expect("no budget or width is out of range")
    }

    /// The plan that its container would have under other `options`, without reading any file. It knows
    /// of a vision tower only if the model [takes images](Self::takes_images).
    pub fn plan_for(&self, options: &Options) -> Result<Plan> {
        let PlanInputs { tokenizer_bytes, ram, .. } = self.plan_inputs;
        let tower = self.image_encoder.as_ref().map(|encoder| &encoder.config);
        Plan::new(self.manifest(), tokenizer_bytes, tower, options, ram)
    }
}
