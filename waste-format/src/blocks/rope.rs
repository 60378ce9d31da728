//! Rotary position embeddings (RoPE). Only the plain kind, over whole heads, is implemented.

use crate::files::fields::{Fields, Result};

/// The base of the rotary frequencies, which newer configs keep under `rope_parameters`.
pub(crate) fn theta(text: &Fields) -> Result<f32> {
    let nested = text.object("rope_parameters")?.filter(|rope| rope.get("rope_theta").is_some());
    Ok(nested.as_ref().unwrap_or(text).positive("rope_theta")?.unwrap_or(10_000.0))
}

/// Refuses a config that scales the frequencies, or rotates only a part of each head.
pub(crate) fn require_plain(fields: &Fields) -> Result<()> {
    let whole_heads = |fields: &Fields| match fields.number("partial_rotary_factor")? {
        None | Some(1.0) => Ok(()),
        Some(_) => Err(fields.unsupported("partial_rotary_factor")),
    };
    for key in ["rope_scaling", "rope_parameters"] {
        let Some(rope) = fields.object(key)? else { continue };
        let plain = match rope.text(rope.either("rope_type", "type"))? {
            Some(kind) => kind == "default",
            None => rope.map().keys().all(|key| key == "rope_theta"),
        };
        if !plain {
            return Err(fields.unsupported(key));
        }
        whole_heads(&rope)?;
    }
    whole_heads(fields)
}
