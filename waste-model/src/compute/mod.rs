//! What every block computes with: the threads, the choice of kernels, scratch memory and the profiler.

mod arena;
mod arithmetic;
mod context;
pub(crate) mod profile;

pub(crate) use self::arena::{Arena, ScratchSizes, is_granted};
pub(crate) use self::arithmetic::{Arithmetic, MAX_DECODE_TOKENS};
pub(crate) use self::context::Context;
pub(crate) use self::profile::{Phase, Profiler};
