//! Choosing the kernels for a pass.

use waste_kernels::Method;

use crate::Precision;

/// A call of up to this many tokens counts as decoding. It is one batch, whose kernels are chosen for
/// speed alone. A longer call is a prefill, and uses the same arithmetic for every token, so that the
/// size of its batches, which follows the budget, changes no bit.
pub(crate) const MAX_DECODE_TOKENS: usize = 16;

/// The rule by which a pass chooses the method of each product.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arithmetic {
    /// Nothing is rounded.
    Exact,
    /// Each token of a draft has to come out as if it ran alone.
    Draft,
    /// Each product takes the method that is fastest for its number of tokens.
    Decode,
    /// Every product uses tiles.
    Prefill,
}

impl Arithmetic {
    /// Above this many tokens, expanding a matrix once is faster than visiting it for each.
    pub const VECTOR_TOKENS: usize = 2;

    pub fn new(precision: Precision, tokens: usize) -> Self {
        match precision {
            Precision::Exact => Self::Exact,
            Precision::Fast if tokens <= MAX_DECODE_TOKENS => Self::Decode,
            Precision::Fast => Self::Prefill,
        }
    }

    /// Whether dense attention takes the integer kernels for a segment of `tokens`, however they are
    /// cut into batches. A reply that shares a pass with a prompt has too few queries for them.
    pub fn attends_in_integers(self, tokens: usize) -> bool {
        self == Self::Prefill && tokens > MAX_DECODE_TOKENS
    }

    /// The method for a matrix that `tokens` tokens multiply.
    pub fn method(self, tokens: usize) -> Method {
        match self {
            Self::Exact => Method::Exact,
            Self::Draft => Method::Vector,
            Self::Decode if tokens <= Self::VECTOR_TOKENS => Method::Vector,
            Self::Decode | Self::Prefill => Method::Tile,
        }
    }
}
