//! The routes under `/v1/models`, which describe the server's one model.
//!
//! Anthropic's API has the same paths, so the responses also have the members that its clients read.

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::api::{ApiError, ErrorKind, Result};
use crate::shared::Shared;

pub(super) fn list(shared: &Shared, created: u64) -> Value {
    json!({
        "object": "list", "data": [describe(shared, created)],
        "first_id": shared.model_id, "last_id": shared.model_id, "has_more": false,
    })
}

/// The model with this `id`, which is `None` if the path does not decode to text.
pub(super) fn find(shared: &Shared, id: Option<&str>, created: u64) -> Result<Value> {
    let known = &shared.model_id;
    match id {
        Some(id) if id.trim_end_matches('/') == known => Ok(describe(shared, created)),
        _ => Err(ApiError::new(ErrorKind::NotFound, format_args!("the only model is {known}"))),
    }
}

fn describe(shared: &Shared, created: u64) -> Value {
    let manifest = shared.model.manifest();
    let model = manifest.model();
    let created_at = Timestamp::from_second(created as i64).unwrap_or_default().to_string();
    json!({
        "id": shared.model_id, "object": "model", "created": created, "owned_by": "waste",
        "type": "model", "display_name": shared.model_id, "created_at": created_at,
        "lifecycle": "active", "max_input_tokens": shared.limits.context,
        "waste": {
            "n_layers": model.layers.len(),
            "n_experts": model.moe().experts,
            "top_k": model.moe().top_k,
            "hidden": model.hidden,
            "ctx_max": shared.limits.context,
            "params_total": manifest.params_total(),
            "params_active": manifest.params_active(),
            "arch": model.arch,
            "quant_summary": manifest.quantization(),
        },
    })
}
