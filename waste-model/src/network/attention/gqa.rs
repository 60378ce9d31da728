//! Grouped-query attention.

use waste_format::model as spec;

use super::{pairs, span};
use crate::Result;
use crate::compute::{Arena, Context, Phase, ScratchSizes};
use crate::network::batch::Batch;
use crate::network::norm::RmsNorm;
use crate::state::LayerState;
use crate::weights::trunk::{TrunkLoader, Weight};

/// Grouped-query attention, bound to its weights.
pub(crate) struct Gqa {
    pub(super) core: waste_attn::Gqa,
    qkv: [Weight; 3],
    /// The norms of each head's query and key.
    qk_norm: Option<[RmsNorm; 2]>,
    out: Weight,
}

pub(super) fn core(gqa: &spec::Gqa) -> waste_attn::Gqa {
    waste_attn::Gqa::new(gqa.heads, gqa.kv_heads, gqa.head_dim, gqa.rope_theta, gqa.scale)
}

pub(super) fn reserve(gqa: &spec::Gqa, sizes: &mut ScratchSizes) {
    sizes.arena([&gqa.q, &gqa.k, &gqa.v].map(|tensor| sizes.tokens * tensor.rows()));
    sizes.worker(core(gqa).worker_floats(), 0);
}

impl Gqa {
    pub(super) fn bind(gqa: &spec::Gqa, epsilon: f32, loader: &mut TrunkLoader) -> Result<Self> {
        let qkv = [&gqa.q, &gqa.k, &gqa.v].map(|tensor| loader.matrix(tensor));
        let norm = |weight| RmsNorm::bind(weight, epsilon, loader);
        let qk_norm = match &gqa.qk_norm {
            Some(weights) => Some([norm(&weights.q)?, norm(&weights.k)?]),
            None => None,
        };
        Ok(Self { core: core(gqa), qkv, qk_norm, out: loader.matrix(&gqa.out) })
    }

    pub(super) fn forward(
        &self,
        cx: &mut Context,
        batch: &mut Batch,
        layer: usize,
        x: &[f32],
        arena: &mut Arena,
        out: &mut [f32],
    ) {
        let [to_q, to_k, to_v] = &self.qkv;
        let [q, k, v] = arena.take([to_q, to_k, to_v].map(|weight| cx.tokens * weight.rows()));
        cx.project(x, [(to_q, q), (to_k, k), (to_v, v)]);
        if let Some([q_norm, k_norm]) = &self.qk_norm {
            q_norm.apply_to_heads(cx, q);
            k_norm.apply_to_heads(cx, k);
        }
        batch.for_states(layer, |rows, state| {
            let LayerState::KvCache(history) = state else {
                unreachable!("this layer made the state")
            };
            let (heads, kv) = (span(&rows, to_q.rows()), span(&rows, to_k.rows()));
            self.core.forward(cx.engine, history, &mut q[heads], &mut k[kv.clone()], &v[kv]);
            let bytes = 4 * self.core.position_floats() * history.positions();
            let multiply_adds = 2 * to_q.rows() * pairs(rows.len(), history.positions());
            cx.profiler.count(Phase::Attention, bytes, multiply_adds);
        });
        cx.profiler.lap(Phase::Attention);
        cx.project(q, [(&self.out, out)]);
    }
}
