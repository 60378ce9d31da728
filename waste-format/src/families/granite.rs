//! Granite MoE: grouped-query attention, fused experts, and four multipliers in place of the usual
//! scales.

use super::{Config, Family};
use crate::blocks::attention::{Attention, Gqa};
use crate::blocks::feed_forward::FeedForward;
use crate::blocks::model::{Layer, Model};
use crate::blocks::moe::{ExpertNaming, Moe, MoeSizes};
use crate::blocks::router::{Router, RouterKind};
use crate::blocks::tensor::{Role, Scope};
use crate::files::fields::{Fields, Result};

pub(super) const FAMILY: Family = Family {
    model_types: &["granitemoe"],
    marker_key: None,
    own_options: &[],
    fill_defaults: |_| {},
    describe,
    shrink: |config, size| config[MOE_KEYS.experts] = size.experts.into(),
};

const MOE_KEYS: MoeSizes<&str> = MoeSizes {
    experts: "num_local_experts",
    top_k: "num_experts_per_tok",
    width: "hidden_size",
    inner: "intermediate_size",
};

fn describe(config: &Config, model: &mut Model) -> Result<()> {
    let (text, hidden, layers) = (&config.text, model.hidden, config.layers()?);
    text.refuse(&["shared_intermediate_size"])?;
    if text.text("position_embedding_type")?.is_some_and(|kind| kind != "rope") {
        return Err(text.unsupported("position_embedding_type"));
    }
    let multiplier = |key| text.positive(key).map(|factor| factor.unwrap_or(1.0));
    model.embedding_multiplier = multiplier("embedding_multiplier")?;
    model.residual_multiplier = multiplier("residual_multiplier")?;
    model.logit_multiplier = multiplier("logits_scaling")?.recip();
    for number in 0..layers {
        let at = model.layer_scope(number);
        let mut gqa = Gqa::from_config(text, &at.child("self_attn"), hidden)?;
        gqa.scale = multiplier("attention_multiplier")?;
        let moe = moe(text, &at.child("block_sparse_moe"))?;
        model.layers.push(Layer::new(
            &at,
            hidden,
            Attention::Gqa(gqa.into()),
            FeedForward::Moe(moe.into()),
        ));
    }
    model.vision = config.vision_tower(hidden)?;
    Ok(())
}

fn moe(text: &Fields, at: &Scope) -> Result<Moe> {
    let sizes = MOE_KEYS.read(text)?;
    let weight = at.weight("router.layer", &[sizes.experts, sizes.width], Role::Router);
    let naming = ExpertNaming::Fused {
        gate_up: format!("{}input_linear.weight", at.0),
        down: format!("{}output_linear.weight", at.0),
    };
    Ok(Moe::new(sizes, Router::new(RouterKind::TopKSoftmax, weight), naming))
}
