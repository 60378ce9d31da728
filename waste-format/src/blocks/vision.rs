//! The tensors of the MoonViT vision tower and its projector, which Kimi K3 has.

use super::tensor::{Role, Scope, Tensor};
use crate::files::fields::{Fields, Result};

/// The patch kernel and the position grid are flattened, so that quantized groups run along
/// whole rows instead of along 14 pixels.
pub(crate) fn tensors(tower: &Fields, hidden: usize) -> Result<Vec<Tensor>> {
    let (width, inner) = (tower.dim("vt_hidden_size")?, tower.dim("vt_intermediate_size")?);
    let qkv = tower.optional_dim("qkv_hidden_size")?.unwrap_or(width);
    let patch = tower.int("patch_size", 1..=1024)?.unwrap_or(14);
    let positions = tower.dim("init_pos_emb_height")? * tower.dim("init_pos_emb_width")?;
    let matrix = |at: &Scope, name, rows, cols| at.weight(name, &[rows, cols], Role::Vision);

    let at = Scope("vision_tower.".into());
    let mut all = vec![
        matrix(&at, "patch_embed.proj", width, 3 * patch * patch),
        matrix(&at, "patch_embed.pos_emb", positions, width),
    ];
    for block in 0..tower.required_int("vt_num_hidden_layers", 1..=1024)? {
        let at = at.child("encoder.blocks").child(block);
        all.extend([
            at.norm("norm0", width),
            matrix(&at, "wqkv", 3 * qkv, width),
            matrix(&at, "wo", width, qkv),
            at.norm("norm1", width),
            matrix(&at, "mlp.fc0", inner, width),
            matrix(&at, "mlp.fc1", width, inner),
        ]);
    }
    all.push(at.norm("encoder.final_layernorm", width));

    let at = Scope("mm_projector.".into());
    all.extend([
        matrix(&at, "proj.0", 4 * width, 4 * width),
        matrix(&at, "proj.2", hidden, 4 * width),
        at.norm("post_norm", hidden),
    ]);
    Ok(all)
}
