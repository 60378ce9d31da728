//! The server's share of the RAM budget.

use std::path::Path;

use waste_model::format::Manifest;
use waste_model::{Error, Grammars, Options, Plan, Prefixes, Result, Sampler};

use crate::Settings;

/// The C engine's limit on a body, which holds where the budget has room for it.
const MOST_BODY: u64 = 64 << 20;
/// A parsed JSON value, with its key and its place in a list or an object.
const VALUE_BYTES: usize = 256;
/// A body up to this size is read without asking for memory.
pub(crate) const SMALL_BODY: usize = 16 << 10;
const CONNECTION_BYTES: usize = (36 << 10) + SMALL_BODY;
/// About the samples of one image of 1,024 patches.
const PLACE_IMAGE_BYTES: usize = 640 << 10;
/// What compiling or following a grammar may take: at the floor, and where the budget has room.
const CONSTRAINT_BYTES: (u64, u64) = (7680 << 10, 96 << 20);
/// The least memory for the compiled grammars in the queue, which holds a few ordinary ones.
const QUEUED_GRAMMAR_BYTES: u64 = 1 << 20;
/// What the budget must have to spare for a second large body and a second grammar at a time.
const SPARE_FOR_TWO_CHECKERS: u64 = 256 << 20;

/// How the budget is divided.
pub(crate) struct Memory {
    /// The model's options, with all of this reserved.
    pub options: Options,
    /// Its floor is the least budget for a server, whatever more is reserved.
    pub plan: Plan,
    /// For the replies under way and for checkpoints, the plan's own session included.
    pub state: u64,
    pub intake: Intake,
}

/// The limits on requests that have not started.
#[derive(Clone, Copy)]
pub(crate) struct Intake {
    pub connections: usize,
    pub body_bytes: usize,
    /// The most values in a body's JSON.
    pub values: usize,
    /// The requests that are accepted at once, and the bytes that each may keep.
    pub places: usize,
    pub place_bytes: usize,
    /// For all replies that are several or scored, until they are sent.
    pub reply_bytes: usize,
    /// For compiling one grammar, and for following one.
    pub constraint_bytes: u64,
    /// How many large bodies are checked at a time, and also how many grammars are compiled.
    pub heavy_checkers: usize,
    /// For the grammars that are being compiled, and the compiled ones whose replies have not started.
    pub grammar_pool_bytes: u64,
}

impl Intake {
    /// A body may grow with what the budget has to `spare`.
    fn new(plan: &Plan, settings: &Settings, spare: u64) -> Self {
        let least =
            if plan.decoding_bytes > 0 { 16 << 20 } else { 1 << 20 }.max(16 * plan.ctx as u64);
        let body_bytes = (least + spare / 64).min(MOST_BODY) as usize;
        let images = if plan.decoding_bytes > 0 { PLACE_IMAGE_BYTES } else { 0 };
        let places = settings.parallel + settings.queue;
        let constraint_bytes = (CONSTRAINT_BYTES.0 + spare / 64).min(CONSTRAINT_BYTES.1);
        let queued_grammars = (QUEUED_GRAMMAR_BYTES + spare / 64).min(CONSTRAINT_BYTES.1);
        let heavy_checkers = if spare < SPARE_FOR_TWO_CHECKERS { 1 } else { 2 };
        Self {
            connections: places + 184,
            body_bytes,
            values: (16 << 10) + plan.ctx + body_bytes / 1024,
            places,
            place_bytes: (32 << 10) + 12 * plan.ctx + images,
            reply_bytes: (3 << 20) + body_bytes,
            constraint_bytes,
            heavy_checkers,
            grammar_pool_bytes: heavy_checkers as u64 * constraint_bytes + queued_grammars,
        }
    }

    /// For the bodies that have been or are being read, and wait to be checked. Checking a small
    /// body borrows from this too.
    pub fn reading_bytes(&self) -> usize {
        2 * self.body_bytes
    }

    fn bytes(&self) -> u64 {
        let checking = self.heavy_checkers * (2 * self.body_bytes + VALUE_BYTES * self.values);
        let waiting = self.places * self.place_bytes + self.connections * CONNECTION_BYTES;
        (self.reading_bytes() + checking + waiting + self.reply_bytes) as u64
            + self.grammar_pool_bytes
    }
}

/// What checking a small body takes, of `len` bytes and with this many JSON `values`. Its text is
/// copied several times on its way to being tokens.
pub(crate) fn light_check_bytes(len: usize, values: usize) -> usize {
    8 * len + VALUE_BYTES * values
}

/// What a reply holds besides its session and its grammar.
pub(crate) fn reply_bytes(plan: &Plan, vocab: usize) -> u64 {
    Sampler::memory_estimate(vocab) + 64 * plan.ctx as u64
}

impl Memory {
    pub fn divide(dir: &Path, options: &Options, settings: &Settings) -> Result<Self> {
        let waste_model::format::Model { vocab, hidden, .. } = *Manifest::load(dir)?.model();
        let at_floor = options.clone().budget(1);
        let bare = Plan::for_container(dir, &at_floor.clone().reserve(0))?;
        let callers = Plan::for_container(dir, &at_floor)?.floor_bytes - bare.floor_bytes;
        let pause = |plan: &Plan| plan.batch_tokens as u64 * plan.paused_token_bytes;
        let reply = reply_bytes(&bare, vocab);
        let fixed = callers + Prefixes::index_bytes(&bare) + Grammars::memory_estimate(vocab);
        // `state` is what the replies and the checkpoints have beyond one session and its grammar.
        let with = |intake: Intake, state: u64| {
            options
                .clone()
                .reserve(state.saturating_add(fixed + intake.bytes() + intake.constraint_bytes))
        };
        let plan = |intake, state| Plan::for_container(dir, &with(intake, state));

        let base = (reply + pause(&bare)).saturating_add(settings.state_memory.unwrap_or(0));
        let floor = plan(Intake::new(&bare, settings, 0), base)?;
        let intake = Intake::new(&bare, settings, floor.spare_bytes);
        let longer_pause = |state| Ok::<_, Error>(pause(&plan(intake, state)?) - pause(&bare));
        let mut state = base;
        if settings.state_memory.is_none() {
            let left = plan(intake, base + longer_pause(base)?)?;
            let share =
                (left.spare_bytes / 4).max(3 * left.recurrent_bytes).max(left.surplus_bytes);
            let wanted = (settings.parallel as u64 + 8) * (left.state_bytes + reply);
            state += share.min(left.spare_bytes).min(wanted);
        }
        let batch = plan(intake, state)?.batch_tokens;
        state = state.saturating_add(longer_pause(state)?);

        let mut options = with(intake, state);
        let mut plan = Plan::for_container(dir, &options)?;
        // If the trunk streams, reserving more can make a batch outgrow the pause that is reserved.
        if plan.batch_tokens > batch {
            options = options.chunk(batch);
            plan = Plan::for_container(dir, &options)?;
        }
        (plan.scratch_bytes, plan.floor_bytes) = (floor.scratch_bytes, floor.floor_bytes);
        plan.streaming_floor_bytes = floor.streaming_floor_bytes;
        plan.recommended_bytes = floor.recommended_bytes;
        // The plan has room for these if it has any for images.
        let embeddings = if plan.decoding_bytes > 0 { (4 * plan.ctx * hidden) as u64 } else { 0 };
        let state = state.saturating_add(plan.state_bytes + embeddings + intake.constraint_bytes);
        Ok(Self { options, plan, state, intake })
    }
}
