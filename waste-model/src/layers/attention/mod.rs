//! Each kind of attention between its projections.

mod gqa;
mod kda;
mod mla;

use std::ops::Range;

use waste_attn::{History, KdaState};
use waste_format::model as spec;
use waste_kernels::Engine;

use crate::Result;
use crate::batch::{Batch, Context};
use crate::scratch::{Arena, Needs};
use crate::supported::refused;
use crate::trunk::Binder;

pub(crate) enum Attention {
    Kda(Box<kda::Kda>),
    Mla(Box<mla::Mla>),
    Gqa(Box<gqa::Gqa>),
}

impl Attention {
    pub fn needs(attention: &spec::Attention, needs: &mut Needs) {
        match attention {
            spec::Attention::Kda(kda) => kda::needs(kda, needs),
            spec::Attention::Mla(mla) => mla::needs(mla, needs),
            spec::Attention::Gqa(gqa) => gqa::needs(gqa, needs),
            other => refused(other),
        }
    }

    /// The size of a session's state with `context` positions.
    pub fn state_floats(attention: &spec::Attention, context: usize) -> u64 {
        let floats = match attention {
            spec::Attention::Kda(kda) => kda::shape(kda).state_floats(),
            spec::Attention::Mla(mla) => History::floats(mla::core(mla).position_floats(), context),
            spec::Attention::Gqa(gqa) => History::floats(gqa::core(gqa).position_floats(), context),
            other => refused(other),
        };
        floats as u64
    }

    /// What a position adds to that state, and the part of it that a checkpoint has to copy whole.
    pub fn checkpoint_floats(attention: &spec::Attention) -> (u64, u64) {
        match attention {
            spec::Attention::Kda(kda) => (0, kda::shape(kda).state_floats() as u64 / 2),
            spec::Attention::Mla(mla) => (mla::core(mla).position_floats() as u64, 0),
            spec::Attention::Gqa(gqa) => (gqa::core(gqa).position_floats() as u64, 0),
            other => refused(other),
        }
    }

    /// What a draft records for each token, so that its state can go back to any of them.
    pub fn tape_floats(attention: &spec::Attention) -> usize {
        match attention {
            spec::Attention::Kda(kda) => kda::inputs(kda::shape(kda)).iter().sum(),
            _ => 0,
        }
    }

    /// Takes back all but `kept` of the `count` tentative tokens of a draft.
    pub fn take_back(
        &self,
        engine: &mut Engine,
        state: &mut State,
        tape: &mut &[f32],
        [kept, count]: [usize; 2],
        arena: &mut Arena,
    ) {
        match (self, state) {
            (Self::Kda(kda), State::Recurrent(state)) => {
                kda.replay(engine, state, tape, [kept, count], arena);
            }
            (_, State::History(history)) => {
                history.commit();
                history.truncate(history.positions() - (count - kept));
            }
            (_, State::Recurrent(_)) => unreachable!("this layer made the state"),
        }
    }

    pub fn bind(
        model: &spec::Model,
        attention: &spec::Attention,
        binder: &mut Binder,
    ) -> Result<Self> {
        Ok(match attention {
            spec::Attention::Kda(kda) => {
                Self::Kda(Box::new(kda::Kda::bind(kda, model.eps, binder)?))
            }
            spec::Attention::Mla(mla) => Self::Mla(Box::new(mla::Mla::bind(mla, binder)?)),
            spec::Attention::Gqa(gqa) => Self::Gqa(Box::new(gqa::Gqa::bind(gqa, binder))),
            other => refused(other),
        })
    }

    pub fn state(&self, context: usize) -> Option<State> {
        match self {
            Self::Kda(kda) => kda.core.state().map(State::Recurrent),
            Self::Mla(mla) => mla.core.history(context).map(State::History),
            Self::Gqa(gqa) => gqa.core.history(context).map(State::History),
        }
    }

    pub fn forward(
        &self,
        cx: &mut Context,
        batch: &mut Batch,
        layer: usize,
        x: &[f32],
        arena: &mut Arena,
        out: &mut [f32],
    ) {
        match self {
            Self::Kda(kda) => kda.forward(cx, batch, layer, x, arena, out),
            Self::Mla(mla) => mla.forward(cx, batch, layer, x, arena, out),
            Self::Gqa(gqa) => gqa.forward(cx, batch, layer, x, arena, out),
        }
    }
}

/// What a session holds for one layer.
pub(crate) enum State {
    Recurrent(KdaState),
    History(History),
}

impl State {
    pub fn try_clone(&self) -> Option<Self> {
        match self {
            Self::Recurrent(state) => state.try_clone().map(Self::Recurrent),
            Self::History(history) => history.try_clone().map(Self::History),
        }
    }

    pub fn commit(&mut self) {
        match self {
            Self::Recurrent(state) => state.commit(),
            Self::History(history) => history.commit(),
        }
    }

    pub fn roll_back(&mut self) {
        match self {
            Self::Recurrent(state) => state.roll_back(),
            Self::History(history) => history.roll_back(),
        }
    }

    pub fn clear(&mut self) {
        match self {
            Self::Recurrent(state) => state.clear(),
            Self::History(history) => history.clear(),
        }
    }
}

/// The floats of `rows` in an array with rows of `width`.
fn span(rows: &Range<usize>, width: usize) -> Range<usize> {
    rows.start * width..rows.end * width
}

/// The pairs of a query and a key that it sees, when `tokens` end a history of `positions`.
fn pairs(tokens: usize, positions: usize) -> usize {
    tokens * positions - tokens * (tokens - 1) / 2
}
