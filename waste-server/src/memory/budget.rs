//! Dividing the budget between the model, the scheduler and the requests that have not started.
//!
//! Memory is reserved for the context that the model's floor counts. If the context grows, whatever a
//! longer one takes is borrowed from the expert cache, and so is the share for checkpoints. The
//! server's context is then the longest for which the cache can lend all of that at once. So that this is
//! close to what one request needs, the room for many large requests at a time comes after a long context.
//!
//! A batch reads nearly every expert in each pass, so one more reply saves it more reads than cached
//! experts would. Its replies borrow all of the cache that reading ahead does not need.

use std::path::Path;

use waste_model::format::Manifest;
use waste_model::{
    ContextAdvice, Error, GpuChoice, Grammars, Model, Observer, Options, Plan, Prefixes, Result,
    Sampler,
};

use super::RequestLimits;
use super::limits::SpareMemory;
use crate::Settings;

/// A context that grows has the first claim on the memory for this many positions.
const LONG_CONTEXT: usize = 1 << 16;
/// A batch leaves the cache the experts of two layers, one in use and one being read, but no more than
/// an eighth of the memory for state.
const BATCH_CACHE_LAYERS: usize = 2;
const BATCH_CACHE_SHARE: u64 = 8;
/// The longest context of a batch leaves room for as many other replies as a server has, and a
/// sixteenth of the spare memory for more.
const BATCH_OTHER_REPLIES: u64 = 7;
const BATCH_OTHERS_SHARE: u64 = 16;

/// How the budget is divided.
pub(crate) struct Budget {
    /// The model's options, with the server's share reserved.
    pub options: Options,
    /// The model's plan, with the server's context. Its floor is the least budget for a server, even if
    /// more has been reserved.
    pub plan: Plan,
    pub state: StateMemory,
    pub limits: RequestLimits,
    /// The limits for which memory is reserved.
    pub reserved: RequestLimits,
}

/// The memory for running replies and for what is kept for later ones. In a server with a fixed context,
/// all three sizes are the same.
#[derive(Clone, Copy)]
pub(crate) struct StateMemory {
    /// The most that they take together, including the plan's own session.
    pub capacity: u64,
    /// What they may take together for good. It is what a server with a short, fixed context reserves.
    /// A batch starts replies only while they are expected to stay within it.
    pub ordinary: u64,
    /// What checkpoints may keep while replies take more than that.
    pub checkpoints: u64,
}

/// The memory that a running reply of so many `positions` holds besides its session and its grammar.
pub(crate) fn reply_bytes(positions: usize, vocab: usize) -> u64 {
    Sampler::memory_estimate(vocab) + 64 * positions as u64
}

/// The memory for the embeddings of images that take so many `positions`.
pub(crate) fn embedding_bytes(manifest: &Manifest, positions: usize) -> u64 {
    4 * positions as u64 * manifest.model().hidden as u64
}

impl Budget {
    /// Divides the budget of `options` for a server of the container in `dir`.
    pub fn for_container(dir: &Path, options: &Options, settings: &Settings) -> Result<Self> {
        let plan_for = |options: &Options| Plan::for_container(dir, options);
        Division { manifest: &Manifest::load(dir)?, plan_for: &plan_for, settings }.of(options)
    }

    /// Opens the model that this was divided for. If its GPU fails to start, the budget no longer holds, so
    /// both it and `options` are changed for the CPU.
    pub fn open_model(
        &mut self,
        dir: &Path,
        options: &mut Options,
        settings: &Settings,
        observer: &mut dyn Observer,
    ) -> Result<Model> {
        let model = Model::open_with(dir, &self.options, observer)?;
        if self.plan.gpu.is_some() == model.plan().gpu.is_some() {
            return Ok(model);
        }
        drop(model);
        *options = options.clone().gpu(GpuChoice::Off).stream_trunk(true);
        *self = Self::for_container(dir, options, settings)?;
        Model::open_with(dir, &self.options, observer)
    }

    /// What would let a server of `model` with these `options` and `settings` hold so many `positions`.
    pub fn advice(
        model: &Model,
        options: &Options,
        settings: &Settings,
        positions: usize,
    ) -> Result<ContextAdvice> {
        let plan_for = |options: &Options| model.plan_for(options);
        let division = Division { manifest: model.manifest(), plan_for: &plan_for, settings };
        ContextAdvice::find(positions, options, |options| Ok(division.of(options)?.plan))
    }
}

/// What a budget is divided for.
struct Division<'a> {
    manifest: &'a Manifest,
    plan_for: &'a dyn Fn(&Options) -> Result<Plan>,
    settings: &'a Settings,
}

impl Division<'_> {
    fn of(&self, options: &Options) -> Result<Budget> {
        let Self { plan_for, settings, .. } = *self;
        let at_floor = options.clone().budget(1);
        let bare = plan_for(&at_floor.clone().reserve(0))?;
        let reserved_by_caller = plan_for(&at_floor)?.floor_bytes - bare.floor_bytes;
        let pause = |plan: &Plan| plan.batch_tokens as u64 * plan.paused_token_bytes;
        let fixed = reserved_by_caller
            + Prefixes::index_bytes(&bare)
            + Grammars::memory_estimate(self.manifest.model().vocab);
        // `state` is what the replies and the checkpoints have beyond one session and its grammar.
        let with = |limits: RequestLimits, state: u64| {
            let lent = state.saturating_add(limits.constraint_bytes);
            let all = lent.saturating_add(fixed + limits.reserved_bytes());
            options.clone().reserve(all).lend_reserved(lent)
        };
        let plan = |limits, state| plan_for(&with(limits, state));

        let base = self.reply_bytes(bare.floor_ctx) + pause(&bare);
        let base = base.saturating_add(settings.state_memory.unwrap_or(0));
        let floor = plan(RequestLimits::new(&bare, settings, SpareMemory::default()), base)?;
        let spare = self.spare_memory(&floor);
        let limits = RequestLimits::new(&bare, settings, spare);
        let longer_pause = |state| Ok::<_, Error>(pause(&plan(limits, state)?) - pause(&bare));
        let share = match settings.state_memory {
            Some(_) => 0,
            None => self.default_share(&plan(limits, base + longer_pause(base)?)?),
        };
        let mut state = match (settings.is_batch, bare.grows) {
            (true, _) => base + self.batch_reserve(&plan(limits, base)?),
            (false, true) => base,
            (false, false) => base + share,
        };
        let batch = plan(limits, state)?.batch_tokens;
        state = state.saturating_add(longer_pause(state)?);

        let mut options = with(limits, state);
        let mut plan = plan_for(&options)?;
        // If the trunk streams, reserving more can make a batch outgrow the pause that is reserved.
        if plan.batch_tokens > batch {
            options = options.chunk(batch);
            plan = plan_for(&options)?;
        }
        let capacity = (state.saturating_add(limits.constraint_bytes))
            .saturating_add(self.filled_bytes(&plan, plan.floor_ctx));
        let state = StateMemory { capacity, ordinary: capacity, checkpoints: capacity };
        let mut budget = Budget { options, plan, state, limits, reserved: limits };
        if bare.grows {
            self.grow(&mut budget, share, spare)?;
        }
        if settings.is_batch {
            self.lend_to_batch(&mut budget);
        }
        let plan = &mut budget.plan;
        (plan.scratch_bytes, plan.floor_bytes) = (floor.scratch_bytes, floor.floor_bytes);
        plan.streaming_floor_bytes = floor.streaming_floor_bytes;
        plan.recommended_bytes = floor.recommended_bytes;
        Ok(budget)
    }

    /// What the budget has to spare, from the plan that has only the server's `floor` reserved.
    fn spare_memory(&self, floor: &Plan) -> SpareMemory {
        let long = self.manifest.model().max_context.unwrap_or(LONG_CONTEXT).min(LONG_CONTEXT);
        let growth = floor.session_bytes(long).saturating_sub(floor.state_bytes);
        let all = floor.spare_bytes;
        SpareMemory { all, beside_context: all.saturating_sub(growth) }
    }

    /// The default for [`Settings::state_memory`], under a plan that has none reserved.
    fn default_share(&self, plan: &Plan) -> u64 {
        // A context that grows finds the surplus among what the model can lend.
        let surplus = if plan.grows { 0 } else { plan.surplus_bytes };
        let share = (plan.spare_bytes / 4).max(3 * plan.recurrent_bytes).max(surplus);
        share.min(plan.spare_bytes).min(self.wanted_share(plan))
    }

    /// What ordinary replies and their checkpoints have use for.
    fn wanted_share(&self, plan: &Plan) -> u64 {
        (self.settings.parallel as u64 + 8) * (plan.state_bytes + self.reply_bytes(plan.floor_ctx))
    }

    /// What a batch reserves for its replies, under a plan that has none reserved. It is the memory that
    /// the expert cache could not lend: half of what a streamed trunk would take, or else a surplus.
    fn batch_reserve(&self, plan: &Plan) -> u64 {
        let bytes = match self.settings.state_memory {
            Some(_) => 0,
            None if plan.streamed_bytes > 0 => {
                plan.budget_bytes.saturating_sub(plan.streaming_floor_bytes) / 2
            }
            None if plan.grows => 0,
            None => plan.surplus_bytes,
        };
        bytes.min(self.wanted_share(plan))
    }

    /// Lets the replies of a batch borrow from the expert cache, even if their context is fixed.
    fn lend_to_batch(&self, Budget { plan, state, .. }: &mut Budget) {
        let mut for_cache = 0;
        if self.settings.state_memory.is_none() {
            if !plan.grows {
                state.capacity +=
                    plan.lendable_bytes.saturating_sub(self.filled_bytes(plan, plan.ctx));
            }
            let experts = (BATCH_CACHE_LAYERS * self.manifest.model().moe().experts) as u64;
            for_cache = (experts * plan.record_bytes).min(state.capacity / BATCH_CACHE_SHARE);
        }
        state.ordinary = state.capacity - for_cache;
    }

    /// Extends a `budget` for the floor's context to the longest that fits. Checkpoints have a `share`.
    fn grow(&self, budget: &mut Budget, share: u64, spare: SpareMemory) -> Result<()> {
        let (reserved, least) = (budget.reserved, budget.plan.floor_ctx);
        let mut longest = budget.plan.clone();
        longest.floor_ctx = longest.ctx;
        let index = Prefixes::index_bytes(&longest) - Prefixes::index_bytes(&budget.plan);
        let for_requests = |context| reserved.with_context(context).bytes_beyond(least) + index;
        let for_first_reply = |plan: &Plan, context| {
            self.filled_bytes(plan, context) + self.reply_bytes(context) - self.reply_bytes(least)
        };
        // The other replies could not start beside one that may fill the context, if it left no room for
        // what they keep when they are set aside. Short ones without a grammar always have that.
        let for_others = |context| {
            let (mut others, mut more) = (self.settings.parallel as u64 - 1, 0);
            if self.settings.is_batch && others > BATCH_OTHER_REPLIES {
                (others, more) = (BATCH_OTHER_REPLIES, spare.all / BATCH_OTHERS_SHARE);
            }
            let most = others * (self.reply_bytes(context) + reserved.constraint_bytes);
            share.min(more + most.min(others * self.reply_bytes(least) + spare.beside_context / 4))
        };

        // An automatic budget is only what the model has use for, if there is more RAM than that.
        let plan = &budget.plan;
        let unused = (plan.floor_bytes + plan.spare_bytes).saturating_sub(plan.budget_bytes);
        if unused > 0 && plan.expert_cache_bytes.is_some() {
            let wanted = for_requests(plan.ctx) + for_others(plan.ctx) + self.wanted_share(plan);
            let wanted = wanted + self.reply_bytes(plan.ctx);
            let raised = plan.budget_bytes + unused.min(wanted);
            budget.options = budget.options.clone().budget(raised).stream_trunk(true);
            budget.plan = (self.plan_for)(&budget.options)?;
        }

        let plan = &budget.plan;
        let (mut context, mut most) = (least, plan.ctx);
        while context < most {
            let middle = (context + most).div_ceil(2);
            let needed = for_first_reply(plan, middle) + for_requests(middle) + for_others(middle);
            let fits = needed <= plan.lendable_bytes;
            (context, most) = if fits { (middle, most) } else { (context, middle - 1) };
        }

        let at_floor = self.filled_bytes(plan, least);
        let lent = for_first_reply(plan, context);
        let StateMemory { capacity, ordinary, checkpoints } = &mut budget.state;
        if let Some(bytes) = self.settings.state_memory {
            (*capacity, *checkpoints) = (capacity.saturating_add(lent - at_floor), bytes);
        } else {
            *capacity +=
                lent.max(plan.lendable_bytes.saturating_sub(for_requests(context))) - at_floor;
            let cache = plan.expert_cache_bytes.map_or(0, |cache| cache - plan.min_expert_cache);
            let idle = plan.lendable_bytes.saturating_sub(cache + at_floor + for_requests(context));
            let idle = idle.min(self.wanted_share(plan) + plan.session_bytes(context));
            (*ordinary, *checkpoints) = ((*ordinary + share.max(idle)).min(*capacity), share);
        }
        (budget.plan.ctx, budget.limits) = (context, reserved.with_context(context));
        Ok(())
    }

    /// A session of so many `positions`. A plan that has room for images has room for their embeddings.
    fn filled_bytes(&self, plan: &Plan, positions: usize) -> u64 {
        let images = if plan.decoding_bytes > 0 { positions } else { 0 };
        plan.session_bytes(positions) + embedding_bytes(self.manifest, images)
    }

    fn reply_bytes(&self, positions: usize) -> u64 {
        reply_bytes(positions, self.manifest.model().vocab)
    }
}
