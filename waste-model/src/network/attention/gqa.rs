//! Grouped-query attention.

use waste_format::model as spec;

use super::{rope, span};
use crate::Result;
use crate::compute::{Arena, Context, Phase, ScratchSizes};
use crate::network::batch::Batch;
use crate::network::norm::RmsNorm;
use crate::state::{LayerShape, Part, PartShape, PartState};
use crate::weights::trunk::{TrunkLoader, Weight};

/// Grouped-query attention, bound to its weights.
pub(crate) struct Gqa {
    core: waste_attn::Gqa,
    /// The most positions that a token sees, if there is a limit.
    window: Option<usize>,
    qkv: [Weight; 3],
    qkv_bias: Option<[Vec<f32>; 3]>,
    /// The norms of the queries and of the keys.
    qk_norm: Option<[RmsNorm; 2]>,
    /// The width of a head, if a gate of that width follows each head's query.
    gated_head: Option<usize>,
    out: Weight,
    out_bias: Option<Vec<f32>>,
}

pub(super) fn core(gqa: &spec::Gqa) -> waste_attn::Gqa {
    waste_attn::Gqa::new(gqa.heads, gqa.kv_heads, gqa.head_dim, gqa.rope_theta, gqa.scale)
        .with_rope(rope(&gqa.rope))
}

pub(super) fn reserve(gqa: &spec::Gqa, sizes: &mut ScratchSizes) {
    let ungated = if gqa.has_output_gate { gqa.out.cols() } else { 0 };
    let widths = [gqa.q.rows(), gqa.k.rows(), gqa.v.rows(), ungated];
    sizes.arena(widths.map(|width| sizes.tokens * width));
    sizes.worker(core(gqa).worker_floats(), 0);
}

pub(super) fn state(gqa: &spec::Gqa, shape: &mut LayerShape) {
    let kv = core(gqa).kv_shape();
    let cache =
        gqa.window.map_or(PartShape::KvCache(kv), |window| PartShape::Window { kv, window });
    shape.own(Part::Attention, cache);
}

impl Gqa {
    pub(super) fn bind(gqa: &spec::Gqa, epsilon: f32, loader: &mut TrunkLoader) -> Result<Self> {
        let qkv = [&gqa.q, &gqa.k, &gqa.v].map(|tensor| loader.matrix(tensor));
        let qkv_bias = match &gqa.qkv_bias {
            Some([q, k, v]) => Some([loader.vector(q)?, loader.vector(k)?, loader.vector(v)?]),
            None => None,
        };
        let norm = |weight| RmsNorm::bind(weight, epsilon, loader);
        let qk_norm = match &gqa.qk_norm {
            Some(weights) => Some([norm(&weights.q)?, norm(&weights.k)?]),
            None => None,
        };
        Ok(Self {
            core: match &gqa.sinks {
                Some(sinks) => core(gqa).with_sinks(loader.vector(sinks)?),
                None => core(gqa),
            },
            window: gqa.window,
            qkv,
            qkv_bias,
            qk_norm,
            gated_head: gqa.has_output_gate.then_some(gqa.head_dim),
            out: loader.matrix(&gqa.out),
            out_bias: gqa.out_bias.as_ref().map(|bias| loader.vector(bias)).transpose()?,
        })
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
        let ([to_q, to_k, to_v], width) = (&self.qkv, self.out.cols());
        let widths = [to_q.rows(), to_k.rows(), to_v.rows(), to_q.rows() - width];
        let [projected, k, v, ungated] = arena.take(widths.map(|width| cx.tokens * width));
        cx.project(x, [(to_q, projected), (to_k, k), (to_v, v)]);
        for (rows, bias) in [&mut *projected, k, v].into_iter().zip(self.qkv_bias.iter().flatten())
        {
            cx.add_bias(rows, bias);
        }
        let (q, gates) = match self.gated_head {
            Some(d) => {
                let query = |head: usize| &projected[2 * head * d..][..d];
                cx.engine.for_rows(ungated, d, |head, q| q.copy_from_slice(query(head)));
                (ungated, Some((&*projected, d)))
            }
            None => (projected, None),
        };
        if let Some([q_norm, k_norm]) = &self.qk_norm {
            q_norm.apply_to_heads(cx, q);
            k_norm.apply_to_heads(cx, k);
        }
        batch.for_states(layer, |rows, state| {
            let (heads, kv) = (span(&rows, width), span(&rows, to_k.rows()));
            let (q, k, v) = (&mut q[heads], &mut k[kv.clone()], &v[kv]);
            let end = match state.take(Part::Attention) {
                PartState::KvCache(history) => {
                    self.core.forward(cx.engine, history, q, k, v);
                    history.positions()
                }
                PartState::Window(window) => {
                    self.core.forward_window(cx.engine, window, q, k, v);
                    window.positions()
                }
                _ => unreachable!("the layer has declared one of these"),
            };
            let first = end - rows.len();
            let keys_seen = |position: usize| (position + 1).min(self.window.unwrap_or(end));
            let bytes = 4 * self.core.position_floats() * (keys_seen(first) + rows.len() - 1);
            let multiply_adds = 2 * width * (first..end).map(keys_seen).sum::<usize>();
            cx.profiler.count(Phase::Attention, bytes, multiply_adds);
        });
        cx.profiler.lap(Phase::Attention);
        if let Some((projected, d)) = gates {
            let (backend, gate) =
                (cx.engine.backend(), |head: usize| &projected[(2 * head + 1) * d..][..d]);
            cx.engine.for_rows(q, d, |head, values| backend.sigmoid_gate(values, gate(head)));
        }
        cx.project(q, [(&self.out, out)]);
        self.out_bias.iter().for_each(|bias| cx.add_bias(out, bias));
    }
}
