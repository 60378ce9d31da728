//! Hyper-connections, which make the residual several streams.
//!
//! Each of the `n` streams `Xᵢ` starts as the embedding. Attention and the feed-forward block are each
//! a *site*, which reads a mix of the streams and writes its output `y` to all of them.

use super::tensor::{Role, Scope, Tensor};
use crate::files::fields::{Fields, Result};

/// The most streams that a model may have.
pub(crate) const MAX_STREAMS: usize = 16;

/// How one site reads and writes the streams. All sites of a model are of one kind.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum HyperConnection {
    /// The streams are also mixed with each other, by a doubly stochastic matrix.
    Sinkhorn(Box<SinkhornConnection>),
    /// Each channel of each stream is read through a gate.
    Gated(Box<GatedConnection>),
}

/// `a ‖ b ‖ C` are the logits of `weights`: `n`, `n`, and `n × n` by rows.
///
/// ```text
/// pre = σ(a) + ε;  post = 2σ(b);  C = softmax of each row + ε
/// divide each column of C by its sum + ε; then, iterations − 1 times, each row and each column
/// y = site(rms(Σᵢ preᵢ · Xᵢ, the site's norm));  Xⱼ ← postⱼ · y + Σᵢ C[i, j] · Xᵢ
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct SinkhornConnection {
    /// It gives `n · (n + 2)` logits, and has a scale for each of the three parts.
    pub weights: StreamWeights,
    /// The number of Sinkhorn iterations, at least 1.
    pub iterations: usize,
    /// Whether the site reads with the `pre` that the previous site computed. The first site then reads
    /// the first stream alone.
    pub has_late_pre: bool,
}

/// The logits `scale · (proj · rms(X₁ ‖ … ‖ Xₙ)) + base`. The norm has the model's epsilon and no weight.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct StreamWeights {
    /// `[logits, n · hidden]`.
    pub proj: Tensor,
    /// One factor for each part of the logits.
    pub scale: Tensor,
    /// `[logits]`.
    pub base: Tensor,
    /// The `ε` that is added to the weights made of these logits.
    pub eps: f32,
}

/// `y = site(mix(N))`, then `Xᵢ += 2σ(inject · N / n)ᵢ · y`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct GatedConnection {
    /// How the site reads the streams.
    pub mix: GatedMix,
    /// `[n, n · hidden]`.
    pub inject: Tensor,
}

/// `meanᵢ(Gᵢ ⊙ Nᵢ)`, where `G = σ(up · silu(down · N / n))`. No other norm follows it.
///
/// `N` is the RMS norm of each stream alone. Its weight is the norm of the site or the model's final
/// norm, which is then `[n · hidden]` and has a slice for each stream.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct GatedMix {
    /// `[rank, n · hidden]`.
    pub down: Tensor,
    /// `[n · hidden, rank]`.
    pub up: Tensor,
}

/// How the streams become one after the last layer.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum StreamMerge {
    /// The final norm takes their mean.
    Mean,
    /// The final norm takes `Σᵢ (σ(aᵢ) + ε) · Xᵢ`, where `a` are these `n` logits.
    Weighted(Box<StreamWeights>),
    /// The final norm takes `Σᵢ preᵢ · Xᵢ`, with the `pre` that the last site computed.
    LatePre,
    /// The head takes this mix, of which the final norm is a part.
    Gated(Box<GatedMix>),
}

impl HyperConnection {
    pub(super) fn tensors(&self) -> [&Tensor; 3] {
        match self {
            Self::Sinkhorn(site) => site.weights.tensors(),
            Self::Gated(site) => [&site.mix.down, &site.mix.up, &site.inject],
        }
    }
}

/// The number of streams in a config with Sinkhorn hyper-connections.
pub(super) fn sinkhorn_streams(text: &Fields) -> Result<usize> {
    text.required_int("hc_mult", 2..=MAX_STREAMS)
}

impl SinkhornConnection {
    /// Reads the site whose tensors are `hc_{site}_*` under `at`.
    pub(crate) fn from_config(text: &Fields, at: &Scope, site: &str) -> Result<Self> {
        let streams = sinkhorn_streams(text)?;
        Ok(Self {
            weights: StreamWeights::from_config(text, at, site, streams * (streams + 2), 3)?,
            iterations: text.required_int("hc_sinkhorn_iters", 1..=1000)?,
            has_late_pre: false,
        })
    }
}

impl StreamWeights {
    /// Reads the weights whose tensors are `hc_{site}_*` under `at`.
    pub(crate) fn from_config(
        text: &Fields,
        at: &Scope,
        site: &str,
        logits: usize,
        parts: usize,
    ) -> Result<Self> {
        let width = sinkhorn_streams(text)? * text.dim("hidden_size")?;
        Ok(Self {
            proj: at.bare(&format!("hc_{site}_fn"), &[logits, width], Role::Steering),
            scale: at.bare(&format!("hc_{site}_scale"), &[parts], Role::Scale),
            base: at.bare(&format!("hc_{site}_base"), &[logits], Role::Bias),
            eps: text.required("hc_eps", text.positive("hc_eps")?)?,
        })
    }

    fn tensors(&self) -> [&Tensor; 3] {
        [&self.proj, &self.scale, &self.base]
    }
}

impl GatedMix {
    /// The mix whose tensors are under `at`, over streams that have `width` values in all.
    pub(crate) fn new(at: &Scope, width: usize, rank: usize) -> Self {
        Self {
            down: at.matrix("input_mix_weight_down", rank, width),
            up: at.matrix("input_mix_weight_up", width, rank),
        }
    }
}

impl StreamMerge {
    pub(super) fn tensors(&self) -> Vec<&Tensor> {
        match self {
            Self::Mean | Self::LatePre => Vec::new(),
            Self::Weighted(weights) => weights.tensors().to_vec(),
            Self::Gated(mix) => vec![&mix.down, &mix.up],
        }
    }
}
