//! What both forms of hyper-connection share: starting the streams, and adding to them.

use waste_format::model as spec;
use waste_kernels::Floats;

use super::ResidualKind;
use crate::compute::{Context, Phase};
use crate::network::scratch::Scratch;

/// The buffers of hyper-connections, other than those that a token carries from layer to layer.
pub(crate) struct HyperScratch {
    streams: usize,
    /// For each token, the factor with which each stream takes the output of the running block.
    pub(super) post: Floats,
    /// In the gated form, each layer's average gates over recent tokens. Only guesses use them.
    pub(super) mean_gates: Floats,
}

impl HyperScratch {
    /// The lengths of the two buffers for a batch of `tokens`.
    fn lengths(model: &spec::Model, tokens: usize) -> [usize; 2] {
        let post = tokens * model.streams;
        match ResidualKind::of(model) {
            ResidualKind::Plain | ResidualKind::Attention { .. } => [0, 0],
            ResidualKind::Sinkhorn => [post, 0],
            ResidualKind::Gated { .. } => [post, model.layers.len() * model.streams * model.hidden],
        }
    }

    pub fn bytes(model: &spec::Model, tokens: usize) -> usize {
        4 * Self::lengths(model, tokens).iter().sum::<usize>()
    }

    /// Allocates the buffers, unless the system refuses the memory.
    pub fn new(model: &spec::Model, tokens: usize) -> Option<Self> {
        let [post, mean_gates] = Self::lengths(model, tokens).map(Floats::try_zeros);
        let mut mean_gates = mean_gates?;
        mean_gates.fill(0.5);
        Some(Self { streams: model.streams, post: post?, mean_gates })
    }
}

/// Copies each token's embedding into all its streams. A late `pre` starts as the first stream alone.
pub(super) fn start(cx: &mut Context, s: &mut Scratch) {
    let (n, widths) = (s.hyper.streams, s.carried.widths);
    let (hidden, x) = (widths.streams / n, &s.x);
    cx.profiler.lap(Phase::Other);
    cx.engine.for_rows(&mut s.carried.streams[..cx.tokens * widths.streams], hidden, |row, out| {
        out.copy_from_slice(&x[row / n * hidden..][..hidden]);
    });
    for pre in s.carried.pre[..cx.tokens * widths.pre].chunks_mut(n) {
        pre.fill(0.0);
        pre[0] = 1.0;
    }
    cx.profiler.lap(Phase::Hyper);
}

/// `Xᵢ += postᵢ · y`
pub(super) fn write(cx: &mut Context, s: &mut Scratch) {
    let (backend, width) = (cx.engine.backend(), s.carried.widths.streams);
    let (n, post, output) = (s.hyper.streams, &s.hyper.post, &s.output);
    let hidden = width / n;
    cx.profiler.lap(Phase::Other);
    // One thread takes all streams of a token, so a decoded token stays in the caller's cache.
    cx.engine.for_rows(&mut s.carried.streams[..cx.tokens * width], width, |token, streams| {
        for (stream, &post) in streams.chunks_mut(hidden).zip(&post[token * n..]) {
            backend.add_scaled(stream, post, &output[token * hidden..][..hidden]);
        }
    });
    charge(cx, cx.tokens * width);
}

/// Charges the time since the last lap, and one pass over so many `floats` of the streams.
pub(super) fn charge(cx: &mut Context, floats: usize) {
    cx.profiler.count(Phase::Hyper, 4 * floats, floats);
    cx.profiler.lap(Phase::Hyper);
}
