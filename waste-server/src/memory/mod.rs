//! The server's share of the RAM budget, and the limits on requests that follow from it.

mod budget;
mod grammar_pool;
mod limits;
mod requests;

pub(crate) use self::budget::{Budget, StateMemory, embedding_bytes, reply_bytes};
pub(crate) use self::grammar_pool::{GrammarPool, Reservation};
pub(crate) use self::limits::{
    MAX_ALTERNATIVES, Purpose, RequestLimits, SMALL_BODY_BYTES, light_work_bytes,
    scored_token_bytes,
};
pub(crate) use self::requests::RequestMemory;
