//! The server's share of the RAM budget.

use std::path::Path;

use waste_model::format::Manifest;
use waste_model::{Error, Grammars, Options, Plan, Prefixes, Result, Sampler};

use crate::Settings;

/// The C engine's limit on a body, which holds where the budget has room for it.
const MOST_BODY: u64 = 64 << 20;
/// A parsed JSON value, with its key and its place in a list or an object.
const VALUE_BYTES: u64 = 256;
const CONNECTION_BYTES: u64 = 40 << 10;
/// What following a grammar takes, unless it is extreme.
const CONSTRAINT_BYTES: u64 = 4 << 20;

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
}

impl Intake {
    /// A body may grow with what the budget has to `spare`.
    fn new(plan: &Plan, settings: &Settings, spare: u64) -> Self {
        let least = (1 << 20).max(16 * plan.ctx as u64);
        let body_bytes = (least + spare / 64).min(MOST_BODY) as usize;
        let places = settings.parallel + settings.queue;
        Self {
            connections: places + 184,
            body_bytes,
            values: (16 << 10) + plan.ctx + body_bytes / 1024,
            places,
            place_bytes: (32 << 10) + 4 * plan.ctx,
        }
    }

    /// The most that reading and checking a body of `len` bytes takes.
    pub fn cost(&self, len: usize) -> u64 {
        3 * len as u64 + VALUE_BYTES * self.values.min(len / 2) as u64
    }

    fn bytes(&self) -> u64 {
        let waiting = (self.places * self.place_bytes) as u64;
        self.cost(self.body_bytes) + waiting + self.connections as u64 * CONNECTION_BYTES
    }
}

/// What a reply holds besides its session.
pub(crate) fn reply_bytes(plan: &Plan, vocab: usize, has_grammar: bool) -> u64 {
    let keys = 64 * plan.ctx as u64;
    Sampler::memory_estimate(vocab) + keys + if has_grammar { CONSTRAINT_BYTES } else { 0 }
}

impl Memory {
    pub fn divide(dir: &Path, options: &Options, settings: &Settings) -> Result<Self> {
        let vocab = Manifest::load(dir)?.model().vocab;
        let at_floor = options.clone().budget(1);
        let bare = Plan::for_container(dir, &at_floor.clone().reserve(0))?;
        let callers = Plan::for_container(dir, &at_floor)?.floor_bytes - bare.floor_bytes;
        let pause = |plan: &Plan| plan.batch_tokens as u64 * plan.paused_token_bytes;
        let reply = reply_bytes(&bare, vocab, true);
        let fixed = callers + Prefixes::index_bytes(&bare) + Grammars::memory_estimate(vocab);
        // `state` is what the replies and the checkpoints have beyond the plan's own session.
        let with = |intake: Intake, state: u64| {
            options.clone().reserve(state.saturating_add(fixed + intake.bytes()))
        };
        let plan = |intake, state| Plan::for_container(dir, &with(intake, state));

        let base = (reply + pause(&bare)).saturating_add(settings.state_memory.unwrap_or(0));
        let floor = plan(Intake::new(&bare, settings, 0), base)?;
        let intake = Intake::new(&bare, settings, floor.spare_bytes);
        // Reserving more never makes a batch larger, so the pause that is reserved stays enough.
        let longer_pause = |state| Ok::<_, Error>(pause(&plan(intake, state)?) - pause(&bare));
        let mut state = base;
        if settings.state_memory.is_none() {
            let left = plan(intake, base + longer_pause(base)?)?;
            let share =
                (left.spare_bytes / 4).max(3 * left.recurrent_bytes).max(left.surplus_bytes);
            let wanted = (settings.parallel as u64 + 8) * (left.state_bytes + reply);
            state += share.min(left.spare_bytes).min(wanted);
        }
        state = state.saturating_add(longer_pause(state)?);

        let mut plan = plan(intake, state)?;
        (plan.scratch_bytes, plan.floor_bytes) = (floor.scratch_bytes, floor.floor_bytes);
        plan.recommended_bytes = floor.recommended_bytes;
        let (options, state) = (with(intake, state), state.saturating_add(plan.state_bytes));
        Ok(Self { options, plan, state, intake })
    }
}
