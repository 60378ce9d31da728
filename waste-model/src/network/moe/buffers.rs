//! The scratch memory of the routed experts.

use waste_format::model as spec;
use waste_kernels::{Floats, Method, Operand};

use super::biases::Biases;
use super::tasks::Job;
use crate::compute::{Arithmetic, MAX_DECODE_TOKENS, ScratchSizes};
use crate::weights::formats::ExpertFormat;

/// The most tokens of one expert that a thread multiplies at once.
pub(super) const JOB_TOKENS: usize = 192;
/// The most pairs of a token and an expert whose inner activations are held at once.
const GROUP_ROWS: usize = 768;

/// The buffers between an expert's input and its output.
pub(super) struct ExpertBuffers {
    /// The batch's input for [`Method::Vector`], for gate and for up. A format may prepare it
    /// differently for each.
    pub vectors: [Operand; 2],
    /// Whether the first of those serves both.
    pub up_shares_input: bool,
    /// The batch's input for any other method.
    pub batched: Operand,
    pub gate: Floats,
    pub up: Floats,
    pub jobs: Vec<Job>,
}

/// The sizes of [`ExpertBuffers`].
struct BufferSizes {
    vector_bytes: usize,
    batched_bytes: usize,
    /// The rows of inner activations, which is also the most jobs that can wait.
    rows: usize,
}

impl BufferSizes {
    fn new(moe: &spec::Moe, format: &dyn ExpertFormat, tokens: usize) -> Self {
        Self {
            vector_bytes: tokens.min(MAX_DECODE_TOKENS)
                * format.operand_bytes(Method::Vector, moe.width),
            batched_bytes: tokens * format.operand_bytes(Method::Exact, moe.width),
            rows: GROUP_ROWS.min(tokens * moe.top_k),
        }
    }
}

impl ExpertBuffers {
    pub fn new(moe: &spec::Moe, format: &dyn ExpertFormat, tokens: usize) -> Self {
        let BufferSizes { vector_bytes, batched_bytes, rows } =
            BufferSizes::new(moe, format, tokens);
        let [gate, up] = [rows * moe.inner; 2].map(Floats::zeros);
        let (vectors, batched) = ([vector_bytes; 2].map(Operand::new), Operand::new(batched_bytes));
        Self { vectors, up_shares_input: false, batched, gate, up, jobs: Vec::with_capacity(rows) }
    }

    /// The memory that [`new`](Self::new) takes.
    pub fn bytes(moe: &spec::Moe, format: &dyn ExpertFormat, tokens: usize) -> usize {
        let BufferSizes { vector_bytes, batched_bytes, rows } =
            BufferSizes::new(moe, format, tokens);
        2 * vector_bytes + batched_bytes + rows * (8 * moe.inner + size_of::<Job>())
    }

    /// Asks for the memory in which each thread prepares the input of a down projection.
    pub fn reserve(moe: &spec::Moe, format: &dyn ExpertFormat, sizes: &mut ScratchSizes) {
        let vector = Arithmetic::VECTOR_TOKENS * format.operand_bytes(Method::Vector, moe.inner);
        let batched = JOB_TOKENS.min(sizes.tokens) * format.operand_bytes(Method::Exact, moe.inner);
        sizes.worker(moe.inner + Biases::worker_floats(moe), vector.max(batched));
    }
}
