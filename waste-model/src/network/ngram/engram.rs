//! DeepSeek's Engram.

use waste_format::model as spec;

use super::gate::Gate;
use crate::Result;
use crate::compute::{Arena, Context, ScratchSizes};
use crate::weights::trunk::{TrunkLoader, Weight};

/// An Engram, bound to its weights.
pub(crate) struct Engram {
    key_value: Weight,
    gate: Gate,
    hidden: usize,
}

pub(super) fn reserve(engram: &spec::Engram, sizes: &mut ScratchSizes) {
    let projection = &engram.key_value_proj;
    sizes.arena([projection.cols(), projection.rows()].map(|width| sizes.tokens * width));
}

impl Engram {
    pub(super) fn bind(engram: &spec::Engram, loader: &mut TrunkLoader) -> Result<Self> {
        Ok(Self {
            key_value: loader.matrix(&engram.key_value_proj),
            gate: Gate::bind([&engram.query_norm, &engram.key_norm], 0.0, loader)?,
            hidden: loader.model().hidden,
        })
    }

    /// `Xᵢ += gateᵢ · value`, where `join` writes the rows from which keys and value are projected.
    pub(super) fn forward(
        &self,
        cx: &mut Context,
        join: impl FnOnce(&mut Context, &mut [f32]),
        arena: &mut Arena,
        streams: &mut [f32],
    ) {
        let (backend, hidden, width) = (cx.engine.backend(), self.hidden, self.key_value.rows());
        let [joined, projected] = arena.take([self.key_value.cols(), width].map(|w| cx.tokens * w));
        join(cx, joined);
        cx.project(joined, [(&self.key_value, projected)]);

        let tokens = projected.chunks_mut(width).zip(streams.chunks_mut(width - hidden));
        cx.engine.for_each(tokens, |_, (projected, streams)| {
            let (keys, value) = projected.split_at_mut(streams.len());
            for (number, (x, key)) in
                streams.chunks_mut(hidden).zip(keys.chunks_mut(hidden)).enumerate()
            {
                let gate = self.gate.of(backend, number, x, key);
                backend.add_scaled(x, gate, value);
            }
        });
    }
}
