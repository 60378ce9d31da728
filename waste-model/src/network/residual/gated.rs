//! Hyper-connections in the gated form.
//!
//! The gates' two matrices hold several times the weights of a router, and the next layer's may still
//! be on disk. A guess therefore takes the gates that recent tokens had on average, which have
//! whatever a layer's gates keep from token to token.

use waste_format::{Tensor, model as spec};
use waste_kernels::Method;

use super::Site;
use super::streams::charge;
use crate::Result;
use crate::compute::{Context, Phase, ScratchSizes};
use crate::network::norm::RmsNorm;
use crate::network::scratch::Scratch;
use crate::weights::trunk::{TrunkLoader, Weight};

/// The share of the average gates that the latest token's take over.
const LATEST_SHARE: f32 = 0.25;

pub(super) fn reserve(model: &spec::Model, rank: usize, sizes: &mut ScratchSizes) {
    sizes.arena(buffers(sizes.tokens, model.streams * model.hidden, rank));
}

/// The lengths of the normalised streams, their projection of low rank, and their gates.
fn buffers(tokens: usize, width: usize, rank: usize) -> [usize; 3] {
    [tokens * width, tokens * rank, tokens * width]
}

/// `meanᵢ(Gᵢ ⊙ Nᵢ)`, where `N` is each stream's norm and `G = σ(up · silu(down · N / n))`.
pub(crate) struct GatedMix {
    norm: RmsNorm,
    down: Weight,
    up: Weight,
    streams: usize,
    hidden: usize,
}

impl GatedMix {
    pub fn bind(
        model: &spec::Model,
        mix: &spec::GatedMix,
        norm: &Tensor,
        loader: &mut TrunkLoader,
    ) -> Result<Self> {
        Ok(Self {
            norm: RmsNorm::bind(norm, model.eps, loader)?,
            down: loader.matrix(&mix.down),
            up: loader.matrix(&mix.up),
            streams: model.streams,
            hidden: model.hidden,
        })
    }

    /// Writes the mix of these `rows` of the batch to the input.
    pub fn read_rows(&self, cx: &mut Context, method: Method, rows: &[usize], s: &mut Scratch) {
        let [normed, low, gates] = s.arena.take(self.buffers(rows.len()));
        self.normalize(cx, &s.carried.streams, |token| rows[token], normed);
        cx.project_as(Phase::Hyper, method, normed, [(&self.down, low)]);
        self.finish(cx, method, [normed, low, gates], &mut s.input);
    }

    fn buffers(&self, tokens: usize) -> [usize; 3] {
        buffers(tokens, self.norm.width(), self.down.rows())
    }

    /// Fills `normed` with `N` of some tokens. `row` gives the row of each in `streams`.
    fn normalize(
        &self,
        cx: &mut Context,
        streams: &[f32],
        row: impl Fn(usize) -> usize + Sync,
        normed: &mut [f32],
    ) {
        let (backend, width) = (cx.engine.backend(), self.norm.width());
        cx.profiler.lap(Phase::Other);
        cx.engine.for_rows(normed, width, |token, normed| {
            normed.copy_from_slice(&streams[row(token) * width..][..width]);
            self.norm.apply_in_parts(backend, normed, self.hidden);
        });
        charge(cx, normed.len());
    }

    /// Goes on from `low = down · N`. It leaves `G` in `gates`, and the mix in `out`.
    fn finish(
        &self,
        cx: &mut Context,
        method: Method,
        [normed, low, gates]: [&mut [f32]; 3],
        out: &mut [f32],
    ) {
        let (backend, width) = (cx.engine.backend(), self.norm.width());
        let share = 1.0 / self.streams as f32;
        cx.engine.for_rows(low, self.down.rows(), |_, low| backend.scaled_silu(low, share));
        cx.profiler.lap(Phase::Hyper);
        cx.project_as(Phase::Hyper, method, low, [(&self.up, gates)]);
        let tokens = normed.chunks(width).zip(gates.chunks_mut(width));
        cx.engine.for_each(tokens.zip(out.chunks_mut(self.hidden)), |_, ((normed, gates), out)| {
            backend.sigmoid(gates);
            backend.gated_mean(normed, gates, out);
        });
        charge(cx, normed.len());
    }
}

/// The hyper-connection of one block.
struct Connection {
    mix: GatedMix,
    inject: Weight,
}

/// The two hyper-connections of a layer.
pub(crate) struct GatedLayer {
    number: usize,
    /// By [`Site`].
    sites: [Connection; 2],
}

impl GatedLayer {
    pub fn bind(
        model: &spec::Model,
        number: usize,
        [attention, feed_forward]: [&spec::GatedConnection; 2],
        loader: &mut TrunkLoader,
    ) -> Result<Self> {
        let mut bind = |site: &spec::GatedConnection, norm: &Tensor| -> Result<_> {
            let mix = GatedMix::bind(model, &site.mix, norm, loader)?;
            Ok(Connection { mix, inject: loader.matrix(&site.inject) })
        };
        let layer = &model.layers[number];
        let attention = bind(attention, &layer.attention_norm)?;
        Ok(Self { number, sites: [attention, bind(feed_forward, &layer.feed_forward_norm)?] })
    }

    /// `input = meanᵢ(Gᵢ ⊙ Nᵢ)`, and `post = 2σ(inject · N / n)`.
    pub fn read(&self, site: Site, cx: &mut Context, s: &mut Scratch) {
        let Connection { mix, inject } = &self.sites[site as usize];
        let (backend, method, width) = (cx.engine.backend(), cx.method(), mix.norm.width());
        let [normed, low, gates] = s.arena.take(mix.buffers(cx.tokens));
        let post = &mut s.hyper.post[..cx.tokens * mix.streams];
        mix.normalize(cx, &s.carried.streams, |token| token, normed);
        cx.project_as(Phase::Hyper, method, normed, [(&mix.down, low), (inject, post)]);
        backend.scale(post, 1.0 / mix.streams as f32);
        backend.sigmoid(post);
        backend.scale(post, 2.0);
        mix.finish(cx, method, [normed, low, gates], &mut s.input);

        if let Site::FeedForward = site {
            let mean = &mut s.hyper.mean_gates[self.number * width..][..width];
            let latest = &gates[gates.len() - width..];
            // A pass that fails on damaged weights must not spoil the guesses of later ones.
            if backend.dot(latest, latest).is_finite() {
                backend.scale(mean, 1.0 - LATEST_SHARE);
                backend.add_scaled(mean, LATEST_SHARE, latest);
            }
            charge(cx, width);
        }
    }

    /// Reads the streams as they are now, through the feed-forward block's average gates.
    pub fn guess(&self, cx: &mut Context, s: &mut Scratch) {
        let mix = &self.sites[Site::FeedForward as usize].mix;
        let (backend, width) = (cx.engine.backend(), mix.norm.width());
        let [normed] = s.arena.take([cx.tokens * width]);
        let gates = &s.hyper.mean_gates[self.number * width..][..width];
        mix.normalize(cx, &s.carried.streams, |token| token, normed);
        cx.engine.for_rows(&mut s.output[..cx.tokens * mix.hidden], mix.hidden, |token, out| {
            backend.gated_mean(&normed[token * width..][..width], gates, out);
        });
        charge(cx, width);
    }
}
