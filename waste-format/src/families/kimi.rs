//! Kimi K3 and Kimi-Linear: KDA and MLA layers, a sigmoid router and a shared expert. K3 adds
//! attention residuals, latent experts and a vision tower.

use serde_json::{Map, Value};

use super::c_engine::{self, EXPERTS, NAME_ALIASES, RENORMALIZE, SHARED, TOP_K, spelling};
use super::{Config, Family, SliceSize};
use crate::blocks::attention::{Attention, Kda, Mla};
use crate::blocks::feed_forward::FeedForward;
use crate::blocks::mlp::Mlp;
use crate::blocks::model::{Layer, Model};
use crate::blocks::moe::{Latent, Moe, MoeSizes};
use crate::blocks::residual::Mixer;
use crate::blocks::rope;
use crate::blocks::router::{Router, RouterKind};
use crate::blocks::tensor::Scope;
use crate::files::fields::{Fields, MAX_DIM, Result};

pub(super) const FAMILY: Family = Family {
    model_types: &["kimi_linear", "kimi_k3"],
    marker_key: Some("linear_attn_config"),
    own_options: &[],
    fill_defaults: |_| {},
    describe,
    shrink,
};

pub(super) fn describe(config: &Config, model: &mut Model) -> Result<()> {
    let (text, hidden, layers) = (&config.text, model.hidden, config.layers()?);
    rope::require_unscaled(text)?;
    let linear = text.required("linear_attn_config", text.object("linear_attn_config")?)?;
    let kda_layers = linear.required("kda_layers", linear.ints("kda_layers", 1..=layers)?)?;
    let mut is_kda = vec![false; layers];
    for number in kda_layers {
        is_kda[number - 1] = true;
    }
    let full_layers = linear.ints("full_attn_layers", 1..=layers)?.unwrap_or_default();
    if let Some(number) = full_layers.iter().find(|&&number| is_kda[number - 1]) {
        return Err(linear.invalid("full_attn_layers", format!("shares {number} with kda_layers")));
    }
    let first_moe = text.int("first_k_dense_replace", 0..=MAX_DIM)?.unwrap_or(0);
    let moe_period = text.int("moe_layer_freq", 1..=MAX_DIM)?.unwrap_or(1);
    let block = text.optional_dim("attn_res_block_size")?;
    let mixer = |at: &Scope, site: &str| block.map(|_| Mixer::new(at, site, hidden));

    for (number, is_kda) in is_kda.into_iter().enumerate() {
        let at = model.layer_scope(number);
        let attention = if is_kda {
            Attention::Kda(Kda::from_config(&linear, &at.child("self_attn"), hidden)?.into())
        } else if !text.flag("mla_use_nope", false)? {
            return Err(text.unsupported("mla_use_nope"));
        } else {
            Attention::Mla(Mla::from_config(text, &at.child("self_attn"), hidden)?.into())
        };
        let feed_forward = if number >= first_moe && number % moe_period == 0 {
            FeedForward::Moe(moe(text, &at.child("block_sparse_moe"), hidden)?.into())
        } else {
            FeedForward::dense(text, &at, hidden)?
        };
        model.layers.push(Layer {
            attention_mixer: mixer(&at, "self_attention"),
            feed_forward_mixer: mixer(&at, "mlp"),
            ..Layer::new(&at, hidden, attention, feed_forward)
        });
    }
    if model.moe_layers().next().is_none() {
        return Err(text.invalid("first_k_dense_replace", "leaves no layer with experts"));
    }
    model.attn_res_block = block;
    model.output_mixer = mixer(&Scope(model.tensor_prefix.clone()).child("model"), "output_attn");
    model.vision = config.vision_tower(hidden)?;
    model.name_aliases = NAME_ALIASES;
    model.ignorable_tensors.extend(["vision_tower.*".into(), "mm_projector.*".into()]);
    for (architecture, label) in [("KimiK3", "kimi-k3"), ("KimiLinear", "kimi-linear")] {
        if model.arch.contains(architecture) {
            model.arch = label.to_owned();
        }
    }
    c_engine::respell(text, &mut model.config)
}

pub(super) fn shrink(config: &mut Map<String, Value>, size: SliceSize) {
    config.retain(|key, _| {
        !matches!(key.as_str(), "first_k_dense_replace" | "moe_layer_freq")
            && !key.ends_with("_group")
    });
    for key in EXPERTS {
        config.entry(key).and_modify(|count| *count = size.experts.into());
    }
    let lists = config["linear_attn_config"].as_object_mut().into_iter().flat_map(Map::values_mut);
    for layer_numbers in lists.filter_map(Value::as_array_mut) {
        layer_numbers.retain(|number| number.as_u64() <= Some(size.layers as u64));
    }
}

fn moe(text: &Fields, at: &Scope, hidden: usize) -> Result<Moe> {
    let has_latent = text.optional_dim("routed_expert_hidden_size")?.is_some();
    let keys = MoeSizes {
        experts: spelling(text, EXPERTS),
        top_k: spelling(text, TOP_K),
        width: if has_latent { "routed_expert_hidden_size" } else { "hidden_size" },
        inner: "moe_intermediate_size",
    };
    let sizes @ MoeSizes { top_k, width, inner, .. } = keys.read(text)?;
    let normed = text.flag("latent_moe_use_norm", false)?;
    let kind_key = text.either("moe_router_activation_func", "scoring_func");
    let router = Router {
        kind: match text.text(kind_key)? {
            None | Some("sigmoid") => RouterKind::Sigmoid,
            Some("softmax") => RouterKind::Softmax,
            Some(_) => return Err(text.unsupported(kind_key)),
        },
        renormalize: text.flag(spelling(text, RENORMALIZE), true)? && top_k > 1,
        ..Router::sigmoid(text, at, hidden, &sizes)?
    };
    let shared = text.optional_dim(spelling(text, SHARED))?;
    Ok(Moe {
        latent: has_latent.then(|| Latent {
            down: at.matrix("routed_expert_down_proj", width, hidden),
            norm: normed.then(|| at.norm("routed_expert_norm", width)),
            up: at.matrix("routed_expert_up_proj", hidden, width),
        }),
        shared: shared.map(|count| Mlp::new(&at.child("shared_experts"), hidden, count * inner)),
        ..Moe::new(sizes, router, c_engine::expert_naming(at))
    })
}
