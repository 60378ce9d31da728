//! Granite MoE.

use super::config::{expert_counts, expert_side};
use super::feed_forward::ExpertNaming;
use super::tensor::Scope;
use super::{Attention, FeedForward, Gqa, Layer, Model, Moe, Role, Router, RouterKind};
use crate::fields::{Fields, Result};

pub(super) fn describe(text: &Fields, layers: usize, model: &mut Model) -> Result<()> {
    text.refuse(&["shared_intermediate_size"])?;
    if text.text("position_embedding_type")?.is_some_and(|kind| kind != "rope") {
        return Err(text.unsupported("position_embedding_type"));
    }
    model.embedding_multiplier = text.positive("embedding_multiplier")?.unwrap_or(1.0);
    model.residual_multiplier = text.positive("residual_multiplier")?.unwrap_or(1.0);
    model.logit_multiplier = text.positive("logits_scaling")?.unwrap_or(1.0).recip();
    let hidden = model.hidden;
    for number in 0..layers {
        let at = Scope(model.tensor_prefix.clone()).child("model.layers").child(number);
        model.layers.push(Layer {
            attention_mixer: None,
            attention_norm: at.norm("input_layernorm", hidden),
            attention: Attention::Gqa(gqa(text, &at.child("self_attn"), hidden)?.into()),
            feed_forward_mixer: None,
            feed_forward_norm: at.norm("post_attention_layernorm", hidden),
            feed_forward: FeedForward::Moe(moe(text, &at.child("block_sparse_moe"))?.into()),
        });
    }
    Ok(())
}

fn gqa(text: &Fields, at: &Scope, hidden: usize) -> Result<Gqa> {
    let heads = text.dim("num_attention_heads")?;
    let kv_heads = text.optional_dim("num_key_value_heads")?.unwrap_or(heads);
    if !heads.is_multiple_of(kv_heads) {
        return Err(text.invalid("num_key_value_heads", format!("must divide the {heads} heads")));
    }
    let head_dim = text.optional_dim("head_dim")?.unwrap_or(hidden / heads);
    if head_dim == 0 || !head_dim.is_multiple_of(2) {
        let reason = format!("gives heads of width {head_dim}, which cannot rotate in pairs");
        return Err(text.invalid(text.either("num_attention_heads", "head_dim"), reason));
    }
    let nested = text.object("rope_parameters")?.filter(|rope| rope.get("rope_theta").is_some());
    Ok(Gqa {
        heads,
        kv_heads,
        head_dim,
        rope_theta: nested.as_ref().unwrap_or(text).positive("rope_theta")?.unwrap_or(10_000.0),
        scale: text.positive("attention_multiplier")?.unwrap_or(1.0),
        q: at.matrix("q_proj", heads * head_dim, hidden),
        k: at.matrix("k_proj", kv_heads * head_dim, hidden),
        v: at.matrix("v_proj", kv_heads * head_dim, hidden),
        out: at.matrix("o_proj", hidden, heads * head_dim),
    })
}

fn moe(text: &Fields, at: &Scope) -> Result<Moe> {
    let (experts, top_k) = expert_counts(text, "num_local_experts", "num_experts_per_tok")?;
    let width = expert_side(text, "hidden_size")?;
    Ok(Moe {
        experts,
        top_k,
        width,
        inner: expert_side(text, "intermediate_size")?,
        router: Router {
            kind: RouterKind::TopKSoftmax,
            weight: at.weight("router.layer", &[experts, width], Role::Router),
            bias: None,
            groups: None,
            renormalize: false,
            scale: 1.0,
        },
        latent: None,
        shared: None,
        naming: ExpertNaming::Fused {
            gate_up: format!("{}input_linear.weight", at.0),
            down: format!("{}output_linear.weight", at.0),
        },
    })
}
