//! The working memory of a forward pass, and its size.

use waste_kernels::{Floats, Form, Method};

use super::architecture::Architecture;
use super::carried::{Buffer, Carried};
use super::embedding::Embedding;
use super::moe::MoeScratch;
use super::residual::HyperScratch;
use crate::compute::{Arena, ScratchSizes, is_granted};
use crate::weights::tables::TableReader;

/// Positions whose logits there is always room for at once.
pub(crate) const HEAD_ROWS: usize = 32;
/// The most that are held at once, where a large batch has left room. The head is expanded once for them.
pub(crate) const MAX_HEAD_ROWS: usize = 256;

/// Buffers for the largest batch. Pages that no batch has reached take no memory.
pub(crate) struct Scratch {
    /// The residual stream. With hyper-connections it only holds the embeddings.
    pub x: Floats,
    /// The earlier blocks of the stream, with attention residuals.
    pub blocks: Vec<Floats>,
    pub carried: Carried,
    /// The normalised input of a block.
    pub input: Floats,
    /// What a block adds to the stream.
    pub output: Floats,
    pub arena: Arena,
    pub moe: MoeScratch,
    pub hyper: HyperScratch,
    /// The batch's rows of n-gram tables. Whoever opens the tables puts their reader here.
    pub tables: Option<TableReader>,
}

impl Scratch {
    /// What the blocks of a model need for a batch of `tokens`.
    pub fn sizes(architecture: &Architecture, tokens: usize) -> ScratchSizes {
        let Architecture { manifest, model, .. } = architecture;
        let mut sizes = ScratchSizes { tokens, ..ScratchSizes::default() };
        architecture.residual.reserve(model, &mut sizes);
        for layer in &architecture.layers {
            layer.ngram.inspect(|ngram| ngram.reserve(&mut sizes));
            layer.attention.reserve(&mut sizes);
            layer.feed_forward.reserve(architecture, &mut sizes);
        }
        let matrices = model.tensors().into_iter().filter(|tensor| tensor.role.is_matrix());
        let widest = matrices.map(|tensor| tensor.cols()).max().unwrap_or(1);
        // A third of the floats' size holds every token as int8. Exact products do not fit in that,
        // and are done a third of the tokens at a time.
        let one = Form::max_bytes(Method::Exact, widest, false);
        sizes.engine.operand_bytes = one * tokens.min(512).div_ceil(3).max(3);
        sizes.arena([tokens.min(HEAD_ROWS) * model.vocab]);
        sizes.worker(Embedding::worker_floats(manifest.entry(&model.embedding)), 0);
        sizes
    }

    /// The memory of the buffers for a batch of `tokens`, and of an engine with so many threads.
    pub fn bytes(architecture: &Architecture, tokens: usize, threads: usize) -> usize {
        let (model, sizes) = (architecture.model, Self::sizes(architecture, tokens));
        let streams = tokens * (architecture.lasting_floats() + 2 * model.hidden);
        let lists = tokens * 128;
        let moe = MoeScratch::bytes(model.moe(), &*architecture.expert_format, tokens);
        let hyper = HyperScratch::bytes(model, tokens);
        4 * (streams + sizes.arena) + lists + moe + hyper + sizes.engine.memory(threads)
    }

    /// Allocates the buffers, unless the system refuses the memory.
    pub fn new(architecture: &Architecture, sizes: &ScratchSizes) -> Option<Self> {
        let (model, format) = (architecture.model, &*architecture.expert_format);
        let stream = || Floats::try_zeros(sizes.tokens * model.hidden);
        Some(Self {
            x: stream()?,
            blocks: (0..architecture.residual_blocks()).map(|_| stream()).collect::<Option<_>>()?,
            carried: Carried::new(architecture.carried, sizes.tokens)?,
            input: stream()?,
            output: stream()?,
            arena: Arena(Floats::try_zeros(sizes.arena)?),
            hyper: HyperScratch::new(model, sizes.tokens)?,
            moe: is_granted(MoeScratch::bytes(model.moe(), format, sizes.tokens))
                .then(|| MoeScratch::new(model.moe(), format, sizes.tokens))?,
            tables: None,
        })
    }

    /// For how many positions at once the arena holds the logits, and the head's input before those.
    pub fn head_rows(&self, vocab: usize) -> usize {
        let floats = vocab.max(2 * self.carried.widths.streams).next_multiple_of(16);
        (self.arena.0.len() / floats).clamp(HEAD_ROWS, MAX_HEAD_ROWS)
    }

    /// The buffers that last from layer to layer: the residual stream, which is `hidden` wide, the
    /// first `blocks` of its earlier blocks, and all that is carried.
    pub fn lasting(&mut self, hidden: usize, blocks: usize) -> impl Iterator<Item = Buffer<'_>> {
        let streams = std::iter::once(&mut self.x).chain(self.blocks.iter_mut().take(blocks));
        streams.map(move |values| Buffer { values, width: hidden }).chain(self.carried.buffers())
    }
}
