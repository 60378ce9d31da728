//! A snapshot of the engine, for the page's live view. Nothing is recorded for it between requests.

use std::time::Duration;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use waste_model::ExpertStatus;
use waste_model::io::Resident;

use crate::shared::Shared;

/// The totals so far, and a map of the experts that marks those used `since` an earlier snapshot's
/// clock. It never waits for a pass.
pub(crate) fn engine_snapshot(shared: &Shared, uptime: Duration, since: u64) -> Value {
    let (model, metrics) = (&shared.model, &shared.metrics);
    let (stats, map) = (model.live_stats(), model.expert_map(since));
    let shape = model.manifest().model();
    let layers: Vec<usize> = shape.moe_layers().map(|(layer, _)| layer).collect();
    let cells = pack(layers.iter().flat_map(|&layer| map.layer(layer)));
    json!({
        "uptime_s": uptime.as_secs_f64(),
        "generated_tokens": metrics.generated_tokens.get(),
        "prompt_tokens": metrics.prompt_token_layers.get() / shared.layers() as u64,
        "bytes_read": stats.bytes_read,
        "hits": stats.hits,
        "misses": stats.misses,
        "resident_bytes": Resident::detect().map_or(0, |resident| resident.current),
        "budget_bytes": model.plan().budget_bytes,
        "cache_bytes": model.expert_cache_bytes(),
        "running": metrics.running.get(),
        "queued": metrics.waiting.get(),
        "clock": map.clock(),
        "map": {
            "layers": layers,
            "experts": shape.moe().experts,
            "cells": BASE64_STANDARD.encode(cells),
        },
    })
}

/// Gives each expert two bits, four to a byte from the low bits.
fn pack<'a>(statuses: impl Iterator<Item = &'a ExpertStatus>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (index, status) in statuses.enumerate() {
        let cell: u8 = match (status.is_used, status.is_cached) {
            (false, false) => 0,
            (false, true) => 1,
            (true, true) => 2,
            (true, false) => 3,
        };
        if index % 4 == 0 {
            bytes.push(0);
        }
        bytes[index / 4] |= cell << (index % 4 * 2);
    }
    bytes
}
