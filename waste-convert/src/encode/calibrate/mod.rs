//! The arithmetic of calibration, which rounds a matrix so that its products with real activations
//! stay accurate. It follows GPTQ.
//!
//! [`text`] cuts the calibration text into batches. [`experts`] and [`trunk`] gather the second
//! moments (the Hessian) of each matrix's inputs, and [`feedback`] uses those to spread rounding
//! errors over the columns that are not rounded yet.

mod algebra;
mod experts;
mod feedback;
pub(crate) mod text;
pub(crate) mod trellis;
pub(crate) mod trunk;

pub(crate) use self::algebra::median;
pub(crate) use self::experts::{ExpertInputs, RoutedInputs};
pub(crate) use self::feedback::{DAMPING, Feedback};
