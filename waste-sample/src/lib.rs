//! Chooses a token from logits: samplers, penalties and grammars.
//!
//! A [`Sampler`] follows the settings in a [`Sampling`] for the length of one reply. A
//! [`Distribution`] turns logits into probabilities. Nothing here knows where the logits come from.
//!
//! ```
//! use waste_sample::{Distribution, Sampler, Sampling};
//!
//! let logits = [0.0, 2.0, -1.0, 1.5];
//! let sampling = Sampling::new().temperature(0.7).top_k(2).seed(42);
//! let token = Sampler::new(&sampling, logits.len())?.sample(&logits);
//! assert!([1, 3].contains(&token));
//! assert!(Distribution::new(&logits).log_probability(token as usize).exp() > 0.3);
//! # Ok::<(), waste_sample::SamplingError>(())
//! ```
//!
//! The feature `grammar` adds constrained decoding. `Grammars` compiles a grammar against a
//! vocabulary, and the resulting `Constraint` masks the tokens that may not come next.

mod distribution;
#[cfg(feature = "grammar")]
mod grammar;
mod sampler;

pub use distribution::Distribution;
#[cfg(feature = "grammar")]
pub use grammar::{Constraint, GrammarError, Grammars};
pub use sampler::{Sampler, Sampling, SamplingError};
