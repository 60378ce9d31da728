//! Kimi K3 and Kimi-Linear.

use serde_json::Value;

use super::config::{expert_counts, expert_side};
use super::feed_forward::ExpertNaming;
use super::tensor::Scope;
use super::{
    Attention, FeedForward, Groups, Kda, Latent, Layer, Mixer, Mla, Mlp, Model, Moe,
    NormedProjection, Role, Router, RouterKind,
};
use crate::fields::{Fields, MAX_DIM, Result};

/// Keys, and the names that DeepSeek-style configs give them.
const EXPERTS: [&str; 2] = ["num_experts", "n_routed_experts"];
const TOP_K: [&str; 2] = ["num_experts_per_token", "num_experts_per_tok"];
const SHARED: [&str; 2] = ["num_shared_experts", "n_shared_experts"];
const RENORMALIZE: [&str; 2] = ["moe_renormalize", "norm_topk_prob"];

fn spelling(text: &Fields, [key, alias]: [&'static str; 2]) -> &'static str {
    text.either(key, alias)
}

pub(super) fn describe(text: &Fields, layers: usize, model: &mut Model) -> Result<()> {
    let hidden = model.hidden;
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
    let mixer = |at: &Scope, site: &str| {
        block.map(|_| Mixer {
            norm: at.norm(&format!("{site}_res_norm"), hidden),
            proj: at.weight(&format!("{site}_res_proj"), &[1, hidden], Role::Mixer),
        })
    };

    let root = Scope(model.tensor_prefix.clone()).child("model");
    for (number, is_kda) in is_kda.into_iter().enumerate() {
        let at = root.child("layers").child(number);
        let attention = if is_kda {
            Attention::Kda(kda(&linear, &at.child("self_attn"), hidden)?.into())
        } else {
            Attention::Mla(mla(text, &at.child("self_attn"), hidden)?.into())
        };
        let feed_forward = if number >= first_moe && number % moe_period == 0 {
            FeedForward::Moe(moe(text, &at.child("block_sparse_moe"), hidden)?.into())
        } else {
            FeedForward::Dense(mlp(&at.child("mlp"), hidden, text.dim("intermediate_size")?).into())
        };
        model.layers.push(Layer {
            attention_mixer: mixer(&at, "self_attention"),
            attention_norm: at.norm("input_layernorm", hidden),
            attention,
            feed_forward_mixer: mixer(&at, "mlp"),
            feed_forward_norm: at.norm("post_attention_layernorm", hidden),
            feed_forward,
        });
    }
    if model.moe_layers().next().is_none() {
        return Err(text.invalid("first_k_dense_replace", "leaves no layer with experts"));
    }
    model.attn_res_block = block;
    model.output_mixer = mixer(&root, "output_attn");
    spell_for_c_engine(text, &mut model.config)
}

/// The C engine knows one name for each key, has other defaults, and takes four flags as true
/// whenever they are present. This rewrites `config` to mean the same to both engines.
fn spell_for_c_engine(text: &Fields, config: &mut Value) -> Result<()> {
    for names in [EXPERTS, TOP_K, SHARED] {
        if let Some(value) = text.get(spelling(text, names)) {
            config[names[0]] = value.clone();
        }
    }
    if text.get("rms_norm_eps").is_none() {
        config["rms_norm_eps"] = 1e-6.into();
    }
    let renormalize = text.flag(spelling(text, RENORMALIZE), true)?;
    config[RENORMALIZE[0]] = renormalize.into();
    if !renormalize {
        // Absence means true to this crate, so the other spelling carries the false.
        config[RENORMALIZE[1]] = false.into();
    }
    let drop_false = |object: &mut Value, flags: &[&str]| {
        if let Value::Object(map) = object {
            map.retain(|key, value| *value == true || !flags.contains(&key.as_str()));
        }
    };
    drop_false(config, &[RENORMALIZE[0], "latent_moe_use_norm", "mla_use_output_gate"]);
    drop_false(&mut config["linear_attn_config"], &["use_full_rank_gate"]);
    Ok(())
}

fn kda(linear: &Fields, at: &Scope, hidden: usize) -> Result<Kda> {
    let (heads, head_dim) = (linear.dim("num_heads")?, linear.dim("head_dim")?);
    let conv_kernel = linear.required_int("short_conv_kernel_size", 1..=64)?;
    let gate_lower_bound = linear.number("gate_lower_bound")?;
    if gate_lower_bound.is_some_and(|bound| bound >= 0.0) {
        return Err(linear.invalid("gate_lower_bound", "must be negative"));
    }
    let channels = heads * head_dim;
    let conv = |name| at.weight(name, &[channels, 1, conv_kernel], Role::Convolution);
    let (gate_a, gate) = if linear.flag("use_full_rank_gate", false)? {
        (None, at.matrix("g_proj", channels, hidden))
    } else {
        (Some(at.matrix("g_a_proj", head_dim, hidden)), at.matrix("g_b_proj", channels, head_dim))
    };
    Ok(Kda {
        heads,
        head_dim,
        conv_kernel,
        gate_lower_bound,
        q: at.matrix("q_proj", channels, hidden),
        k: at.matrix("k_proj", channels, hidden),
        v: at.matrix("v_proj", channels, hidden),
        q_conv: conv("q_conv1d"),
        k_conv: conv("k_conv1d"),
        v_conv: conv("v_conv1d"),
        decay_a: at.matrix("f_a_proj", head_dim, hidden),
        decay_b: at.matrix("f_b_proj", channels, head_dim),
        dt_bias: at.bare("dt_bias", &[channels], Role::DecayBias),
        a_log: at.bare("A_log", &[heads], Role::DecayLog),
        beta: at.matrix("b_proj", heads, hidden),
        gate_a,
        gate,
        out_norm: at.norm("o_norm", head_dim),
        out: at.matrix("o_proj", hidden, channels),
    })
}

fn mla(text: &Fields, at: &Scope, hidden: usize) -> Result<Mla> {
    if !text.flag("mla_use_nope", false)? {
        return Err(text.unsupported("mla_use_nope"));
    }
    let heads = text.dim("num_attention_heads")?;
    if text.optional_dim("num_key_value_heads")?.is_some_and(|kv_heads| kv_heads != heads) {
        return Err(text.unsupported("num_key_value_heads"));
    }
    let kv_rank = text.dim("kv_lora_rank")?;
    let (nope_dim, v_dim) = (text.dim("qk_nope_head_dim")?, text.dim("v_head_dim")?);
    let rope_dim = text.required_int("qk_rope_head_dim", 0..=MAX_DIM)?;
    let q_rank = text.optional_dim("q_lora_rank")?;
    let q_name = if q_rank.is_some() { "q_b_proj" } else { "q_proj" };
    let gated = text.flag("mla_use_output_gate", false)?;
    Ok(Mla {
        heads,
        kv_rank,
        nope_dim,
        rope_dim,
        v_dim,
        norm_eps: 1e-6,
        q_a: q_rank.map(|rank| NormedProjection {
            proj: at.matrix("q_a_proj", rank, hidden),
            norm: at.norm("q_a_layernorm", rank),
        }),
        q: at.matrix(q_name, heads * (nope_dim + rope_dim), q_rank.unwrap_or(hidden)),
        kv_a: at.matrix("kv_a_proj_with_mqa", kv_rank + rope_dim, hidden),
        kv_norm: at.norm("kv_a_layernorm", kv_rank),
        kv_b: at.matrix("kv_b_proj", heads * (nope_dim + v_dim), kv_rank),
        gate: gated.then(|| at.matrix("g_proj", heads * v_dim, hidden)),
        out: at.matrix("o_proj", hidden, heads * v_dim),
    })
}

fn mlp(at: &Scope, hidden: usize, inner: usize) -> Mlp {
    Mlp {
        inner,
        gate: at.matrix("gate_proj", inner, hidden),
        up: at.matrix("up_proj", inner, hidden),
        down: at.matrix("down_proj", hidden, inner),
    }
}

fn moe(text: &Fields, at: &Scope, hidden: usize) -> Result<Moe> {
    let (experts, top_k) = expert_counts(text, spelling(text, EXPERTS), spelling(text, TOP_K))?;
    let has_latent = text.optional_dim("routed_expert_hidden_size")?.is_some();
    let width_key = if has_latent { "routed_expert_hidden_size" } else { "hidden_size" };
    let (width, inner) =
        (expert_side(text, width_key)?, expert_side(text, "moe_intermediate_size")?);
    let normed = text.flag("latent_moe_use_norm", false)?;
    let kind_key = text.either("moe_router_activation_func", "scoring_func");
    let router = Router {
        kind: match text.text(kind_key)? {
            None | Some("sigmoid") => RouterKind::Sigmoid,
            Some("softmax") => RouterKind::Softmax,
            Some(_) => return Err(text.unsupported(kind_key)),
        },
        weight: at.weight("gate", &[experts, hidden], Role::Router),
        bias: Some(at.bare("gate.e_score_correction_bias", &[experts], Role::RouterBias)),
        groups: groups(text, experts, top_k)?,
        renormalize: text.flag(spelling(text, RENORMALIZE), true)? && top_k > 1,
        scale: text.positive("routed_scaling_factor")?.unwrap_or(1.0),
    };
    let shared = text.optional_dim(spelling(text, SHARED))?;
    Ok(Moe {
        experts,
        top_k,
        width,
        inner,
        router,
        latent: has_latent.then(|| Latent {
            down: at.matrix("routed_expert_down_proj", width, hidden),
            norm: normed.then(|| at.norm("routed_expert_norm", width)),
            up: at.matrix("routed_expert_up_proj", hidden, width),
        }),
        shared: shared.map(|count| mlp(&at.child("shared_experts"), hidden, count * inner)),
        naming: ExpertNaming::Separate(at.child("experts").0),
    })
}

fn groups(text: &Fields, experts: usize, top_k: usize) -> Result<Option<Groups>> {
    let key = text.either("num_expert_group", "n_group");
    let count = text.int(key, 1..=MAX_DIM)?.unwrap_or(1);
    let keep = text.int("topk_group", 1..=MAX_DIM)?.unwrap_or(1);
    if count <= keep {
        Ok(None)
    } else if !experts.is_multiple_of(count) || experts / count < 2 {
        Err(text.invalid(key, format!("must split {experts} experts into equal runs of 2 or more")))
    } else if keep * (experts / count) < top_k {
        Err(text.invalid("topk_group", format!("leaves fewer than the {top_k} experts to choose")))
    } else {
        Ok(Some(Groups { count, keep }))
    }
}
