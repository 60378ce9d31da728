//! Turning a checkpoint's weights into the bytes that a container stores. Nothing here writes a
//! file.
//!
//! [`formats`] encodes routed experts, [`table`] n-gram tables and [`trunk`] all other tensors.
//! [`calibrate`] has the arithmetic that fits either to the activations of a text.

pub(crate) mod calibrate;
mod context;
mod floats;
pub(crate) mod formats;
mod importance;
pub(crate) mod table;
mod trellis;
pub(crate) mod trunk;

pub(crate) use self::context::ConversionContext;
use crate::source::Weights;

/// An expert's gate, up and down matrices, indexed by [`Part`](waste_format::Part).
pub(crate) type Expert = [Weights; 3];
