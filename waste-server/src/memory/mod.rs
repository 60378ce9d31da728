//! The server's share of the RAM budget, and the limits on requests that follow from it.

mod grammar_pool;

use std::path::Path;

use waste_model::format::Manifest;
use waste_model::{Error, Grammars, Options, Plan, Prefixes, Result, Sampler};

pub(crate) use self::grammar_pool::{GrammarPool, Reservation};
use crate::Settings;

/// The C engine's limit on a body, which holds where the budget has room for it.
const MAX_BODY_BYTES: u64 = 64 << 20;
/// The memory of a parsed JSON value, with its key and its entry in a list or an object.
const VALUE_BYTES: usize = 256;
/// A body up to this size is read without asking for memory.
pub(crate) const SMALL_BODY_BYTES: usize = 16 << 10;
const CONNECTION_BYTES: usize = (36 << 10) + SMALL_BODY_BYTES;
/// What a slot of the queue has for images: about the pixels of one image of 1,024 patches.
const SLOT_IMAGE_BYTES: usize = 640 << 10;
/// What compiling or following a grammar may take at the floor of the budget.
const MIN_CONSTRAINT_BYTES: u64 = 7680 << 10;
/// What it may take where the budget has room.
const MAX_CONSTRAINT_BYTES: u64 = 96 << 20;
/// The least memory for the compiled grammars in the queue, which holds a few ordinary ones.
const QUEUED_GRAMMAR_BYTES: u64 = 1 << 20;
/// What the budget must have to spare for a second large body and a second grammar at a time.
const SPARE_FOR_TWO_WORKERS: u64 = 256 << 20;

/// The most alternatives whose log probabilities are given with a token.
pub(crate) const MAX_ALTERNATIVES: usize = 20;

/// How the budget is divided between the model, the scheduler and the requests that have not started.
pub(crate) struct Budget {
    /// The model's options, with the server's share reserved.
    pub options: Options,
    /// The model's plan. Its floor is the least budget for a server, even if more has been reserved.
    pub plan: Plan,
    /// The bytes for running replies and for checkpoints, including the plan's own session.
    pub state: u64,
    pub limits: RequestLimits,
}

/// The limits on requests that have not started.
#[derive(Clone, Copy)]
pub(crate) struct RequestLimits {
    /// The most connections that are open at once.
    pub connections: usize,
    /// The largest body of a request.
    pub body_bytes: usize,
    /// The most values in a body's JSON.
    pub json_values: usize,
    /// The most requests that are accepted at once, running or waiting.
    pub queue_slots: usize,
    /// The bytes that one slot stands for. A larger request takes several slots.
    pub slot_bytes: usize,
    /// The memory for the unsent responses that have several replies, log probabilities or lists of
    /// tokens, or that come from the store. It holds the scores of a whole context.
    pub response_bytes: usize,
    /// The memory for the scores of recent prompts.
    pub score_cache_bytes: usize,
    /// The memory for compiling one grammar, and also for following one.
    pub constraint_bytes: u64,
    /// How many large bodies are prepared at a time, and also how many grammars are compiled.
    pub heavy_workers: usize,
    /// The memory for grammars that are being compiled, or whose replies have not started.
    pub grammar_pool_bytes: u64,
    /// The memory for the finished responses that later requests may refer to.
    pub store_bytes: usize,
}

impl RequestLimits {
    /// The limits grow with the bytes that the budget has to `spare` above its floor.
    fn new(plan: &Plan, settings: &Settings, spare: u64) -> Self {
        let least =
            if plan.decoding_bytes > 0 { 16 << 20 } else { 1 << 20 }.max(16 * plan.ctx as u64);
        let body_bytes = (least + spare / 64).min(MAX_BODY_BYTES) as usize;
        let images = if plan.decoding_bytes > 0 { SLOT_IMAGE_BYTES } else { 0 };
        let queue_slots = settings.parallel + settings.queue;
        let constraint_bytes = (MIN_CONSTRAINT_BYTES + spare / 64).min(MAX_CONSTRAINT_BYTES);
        let queued_grammars = (QUEUED_GRAMMAR_BYTES + spare / 64).min(MAX_CONSTRAINT_BYTES);
        let heavy_workers = if spare < SPARE_FOR_TWO_WORKERS { 1 } else { 2 };
        Self {
            connections: queue_slots + 184,
            body_bytes,
            json_values: (16 << 10) + plan.ctx + body_bytes / 1024,
            queue_slots,
            slot_bytes: (32 << 10) + 12 * plan.ctx + images,
            response_bytes: (3 << 20).max(plan.ctx * scored_token_bytes(MAX_ALTERNATIVES))
                + body_bytes,
            score_cache_bytes: (1 << 20) + 320 * plan.ctx,
            constraint_bytes,
            heavy_workers,
            grammar_pool_bytes: heavy_workers as u64 * constraint_bytes + queued_grammars,
            store_bytes: body_bytes,
        }
    }

    /// The memory for bodies that are being read or wait to be prepared. Preparing a small body
    /// borrows from this too.
    pub fn reading_bytes(&self) -> usize {
        2 * self.body_bytes
    }

    /// The memory for the requests that are running or waiting.
    pub fn queue_bytes(&self) -> usize {
        self.queue_slots * self.slot_bytes
    }

    /// The most tokens in all prompts of a request, which is at least three contexts.
    pub fn prompt_tokens(&self) -> usize {
        self.body_bytes.min(self.queue_bytes()) / size_of::<u32>()
    }

    /// The most memory that requests can take within these limits.
    fn bytes(&self) -> u64 {
        let preparing = self.heavy_workers * (2 * self.body_bytes + VALUE_BYTES * self.json_values);
        // A grammar's schemas are parsed again for compiling, and copied once.
        let compiling = self.heavy_workers * 2 * VALUE_BYTES * self.json_values;
        let waiting = self.queue_bytes() + self.connections * CONNECTION_BYTES;
        let results = self.response_bytes + self.store_bytes + self.score_cache_bytes;
        (self.reading_bytes() + preparing + compiling + waiting + results) as u64
            + self.grammar_pool_bytes
    }
}

/// The memory for preparing a small body of `len` bytes and this many `json_values`. Its text is
/// copied several times on its way to being tokens.
pub(crate) fn light_work_bytes(len: usize, json_values: usize) -> usize {
    8 * len + VALUE_BYTES * json_values
}

/// The memory that a response holds for a token with its log probability and these `alternatives`.
pub(crate) fn scored_token_bytes(alternatives: usize) -> usize {
    192 + 8 * alternatives
}

/// The memory that a running reply holds besides its session and its grammar.
pub(crate) fn reply_bytes(plan: &Plan, vocab: usize) -> u64 {
    Sampler::memory_estimate(vocab) + 64 * plan.ctx as u64
}

/// The memory for the tokens of recent replies, which has room for eight whole contexts of them.
pub(crate) fn replay_bytes(plan: &Plan) -> usize {
    (1 << 20) + 32 * plan.ctx
}

impl Budget {
    /// Divides the budget of `options` for a server of the container in `dir`.
    pub fn divide(dir: &Path, options: &Options, settings: &Settings) -> Result<Self> {
        let waste_model::format::Model { vocab, hidden, .. } = *Manifest::load(dir)?.model();
        let options = &options.clone().context(Plan::for_container(dir, options)?.floor_ctx);
        let at_floor = options.clone().budget(1);
        let bare = Plan::for_container(dir, &at_floor.clone().reserve(0))?;
        let reserved_by_caller =
            Plan::for_container(dir, &at_floor)?.floor_bytes - bare.floor_bytes;
        let pause = |plan: &Plan| plan.batch_tokens as u64 * plan.paused_token_bytes;
        let reply = reply_bytes(&bare, vocab);
        let fixed = reserved_by_caller
            + Prefixes::index_bytes(&bare)
            + replay_bytes(&bare) as u64
            + Grammars::memory_estimate(vocab);
        // `state` is what the replies and the checkpoints have beyond one session and its grammar.
        let with = |limits: RequestLimits, state: u64| {
            options
                .clone()
                .reserve(state.saturating_add(fixed + limits.bytes() + limits.constraint_bytes))
        };
        let plan = |limits, state| Plan::for_container(dir, &with(limits, state));

        let base = (reply + pause(&bare)).saturating_add(settings.state_memory.unwrap_or(0));
        let floor = plan(RequestLimits::new(&bare, settings, 0), base)?;
        let limits = RequestLimits::new(&bare, settings, floor.spare_bytes);
        let longer_pause = |state| Ok::<_, Error>(pause(&plan(limits, state)?) - pause(&bare));
        let mut state = base;
        if settings.state_memory.is_none() {
            let left = plan(limits, base + longer_pause(base)?)?;
            let share =
                (left.spare_bytes / 4).max(3 * left.recurrent_bytes).max(left.surplus_bytes);
            let wanted = (settings.parallel as u64 + 8) * (left.state_bytes + reply);
            state += share.min(left.spare_bytes).min(wanted);
        }
        let batch = plan(limits, state)?.batch_tokens;
        state = state.saturating_add(longer_pause(state)?);

        let mut options = with(limits, state);
        let mut plan = Plan::for_container(dir, &options)?;
        // If the trunk streams, reserving more can make a batch outgrow the pause that is reserved.
        if plan.batch_tokens > batch {
            options = options.chunk(batch);
            plan = Plan::for_container(dir, &options)?;
        }
        (plan.scratch_bytes, plan.floor_bytes) = (floor.scratch_bytes, floor.floor_bytes);
        plan.streaming_floor_bytes = floor.streaming_floor_bytes;
        plan.recommended_bytes = floor.recommended_bytes;
        // A plan that has room for images also has room for their embeddings.
        let embeddings = if plan.decoding_bytes > 0 { (4 * plan.ctx * hidden) as u64 } else { 0 };
        let state = state.saturating_add(plan.state_bytes + embeddings + limits.constraint_bytes);
        Ok(Self { options, plan, state, limits })
    }
}
