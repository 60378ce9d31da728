//! The working memory of a forward pass, and its size.

use waste_format::{Manifest, model as spec};
use waste_kernels::{Floats, Form, Method, Sizes};

use crate::layers::{Embedding, Layer, MoeScratch};

/// A call of up to this many tokens is one batch, whose kernels are chosen for speed alone. A
/// longer one uses the same arithmetic for every token, so that the size of its batches, which
/// follows the budget, changes no bit.
pub(crate) const FEW: usize = 16;
/// Positions whose logits are held at once.
pub(crate) const HEAD_ROWS: usize = 32;

/// What the layers need for a batch of some size. Each raises the figures to its own.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Needs {
    pub tokens: usize,
    pub arena: usize,
    pub engine: Sizes,
}

impl Needs {
    pub fn of(manifest: &Manifest, tokens: usize) -> Self {
        let model = manifest.model();
        let mut needs = Self { tokens, ..Self::default() };
        for layer in &model.layers {
            Layer::needs(layer, &mut needs);
        }
        let matrices = model.tensors().into_iter().filter(|tensor| tensor.role.is_matrix());
        let widest = matrices.map(|tensor| tensor.cols()).max().unwrap_or(1);
        // A third of the floats' size holds every token as int8, and exact products take turns.
        let one = Form::max_bytes(Method::Exact, widest, false);
        needs.engine.operand_bytes = one * tokens.min(512).div_ceil(3).max(3);
        needs.arena([tokens.min(HEAD_ROWS) * model.vocab]);
        needs.worker(Embedding::worker_floats(manifest.entry(&model.embedding)), 0);
        needs
    }

    /// Asks for buffers of these lengths from the [`Arena`].
    pub fn arena<const N: usize>(&mut self, lengths: [usize; N]) {
        self.arena = self.arena.max(lengths.map(padded).iter().sum());
    }

    /// Asks for this much in each worker.
    pub fn worker(&mut self, floats: usize, operand_bytes: usize) {
        self.engine.worker_floats = self.engine.worker_floats.max(floats);
        self.engine.worker_operand_bytes = self.engine.worker_operand_bytes.max(operand_bytes);
    }

    /// The memory of a [`Scratch`] and an engine.
    pub fn bytes(&self, model: &spec::Model, threads: usize) -> usize {
        let streams = (3 + blocks(model)) * self.tokens * model.hidden;
        let lists = self.tokens * 128;
        let moe = MoeScratch::bytes(model.moe(), self.tokens);
        4 * (streams + self.arena) + lists + moe + self.engine.memory(threads)
    }
}

fn padded(length: usize) -> usize {
    length.next_multiple_of(16)
}

/// The residual blocks that a token has by the last layer.
pub(crate) fn blocks(model: &spec::Model) -> usize {
    model.attn_res_block.map_or(0, |size| model.layers.len().div_ceil(size))
}

/// Memory that each step of a layer borrows in turn.
pub(crate) struct Arena(Floats);

impl Arena {
    /// Buffers of these lengths, each on a cache line, holding whatever the last step left.
    pub fn take<const N: usize>(&mut self, lengths: [usize; N]) -> [&mut [f32]; N] {
        let mut rest = &mut self.0[..];
        lengths
            .map(|length| &mut rest.split_off_mut(..padded(length)).expect("in `Needs`")[..length])
    }
}

/// Buffers for the largest batch. Pages that no batch has reached take no memory.
pub(crate) struct Scratch {
    /// The residual stream.
    pub x: Floats,
    /// The earlier blocks of the stream, with attention residuals.
    pub blocks: Vec<Floats>,
    /// The normalised input of a step.
    pub input: Floats,
    /// What a step adds to the stream.
    pub output: Floats,
    pub arena: Arena,
    pub moe: MoeScratch,
}

impl Scratch {
    pub fn new(model: &spec::Model, needs: &Needs) -> Option<Self> {
        let stream = || Floats::try_zeros(needs.tokens * model.hidden);
        Some(Self {
            x: stream()?,
            blocks: (0..blocks(model)).map(|_| stream()).collect::<Option<_>>()?,
            input: stream()?,
            output: stream()?,
            arena: Arena(Floats::try_zeros(needs.arena)?),
            moe: is_granted(MoeScratch::bytes(model.moe(), needs.tokens))
                .then(|| MoeScratch::new(model.moe(), needs.tokens))?,
        })
    }
}

/// Whether the system grants `bytes` now. It goes before many small buffers, each of which would
/// abort if it were refused.
pub(crate) fn is_granted(bytes: usize) -> bool {
    const SLACK: usize = 2 << 20;
    // The compiler may otherwise assume that an unused allocation succeeds.
    std::hint::black_box(Floats::try_zeros(bytes.saturating_add(SLACK) / 4)).is_some()
}
