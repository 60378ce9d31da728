//! The part of a config that all families share, and the choice of family.

use serde_json::Value;

use super::tensor::Scope;
use super::{Activation, Model, Role, granite, kimi, vision};
use crate::fields::{Fields, MAX_DIM, Result};
use crate::{ExpertFormat, FieldError, VECTOR};

const MAX_LAYERS: usize = 1024;
const MAX_SIDE: usize = 1 << 22;

/// Options that change the result in any family. `dsa_config` and `index_topk` are sparse attention.
const REFUSED: &[&str] = &[
    "dsa_config",
    "index_topk",
    "attention_bias",
    "mlp_bias",
    "sliding_window",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "swiglu_limit",
];

/// `path` is where the config sits in its file. `prefix` replaces the one that the config implies.
pub(super) fn describe(config: &Value, path: &str, prefix: Option<&str>) -> Result<Model> {
    let top = Fields::new(config, path)?;
    let (text, outer) = match top.object("text_config")? {
        Some(text) => (text, Some(top)),
        None => {
            let outer = top.object("_outer")?;
            (top, outer)
        }
    };
    let family = family(&text)?;
    for fields in outer.iter().chain([&text]) {
        fields.refuse(REFUSED)?;
        check_rotary(fields)?;
    }

    let prefix = prefix.unwrap_or(if outer.is_some() { "language_model." } else { "" });
    let mut model = without_layers(&text, outer.as_ref(), prefix)?;
    family(&text, text.required_int("num_hidden_layers", 1..=MAX_LAYERS)?, &mut model)?;
    if let Some(tower) = outer.as_ref().unwrap_or(&text).object("vision_config")? {
        model.vision = vision::tensors(&tower, model.hidden)?;
    }
    let mut tensors = model.tensors().into_iter().chain(&model.vision);
    if let Some(tensor) = tensors.find(|t| t.rows().max(t.cols()) > MAX_SIDE) {
        let reason = format!("would have shape {:?}; a side is at most {MAX_SIDE}", tensor.shape);
        return Err(FieldError::invalid(&tensor.name, reason));
    }
    Ok(model)
}

/// Adds a family's layers, given their number, and its own global values.
type Family = fn(&Fields, usize, &mut Model) -> Result<()>;

fn family(text: &Fields) -> Result<Family> {
    match text.text("model_type")? {
        Some("kimi_linear" | "kimi_k3") => Ok(kimi::describe),
        Some("granitemoe") => Ok(granite::describe),
        Some(_) => Err(text.unsupported("model_type")),
        None if text.get("linear_attn_config").is_some() => Ok(kimi::describe),
        None => text.required("model_type", None),
    }
}

fn check_rotary(fields: &Fields) -> Result<()> {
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

fn without_layers(text: &Fields, outer: Option<&Fields>, prefix: &str) -> Result<Model> {
    let (hidden, vocab) = (text.dim("hidden_size")?, text.dim("vocab_size")?);
    let eps = text.positive("rms_norm_eps")?.unwrap_or(1e-6);
    if eps >= 1.0 {
        return Err(text.invalid("rms_norm_eps", "must be below 1"));
    }
    // A wrapper repeats some keys of the text model, and may be alone in having them.
    let holder = |key| outer.filter(|_| text.get(key).is_none()).unwrap_or(text);
    let ids = |key| -> Result<Vec<u32>> {
        let ids = holder(key).ints(key, 0..=vocab - 1)?.unwrap_or_default();
        Ok(ids.into_iter().map(|id| id as u32).collect())
    };
    let context = text.either("max_position_embeddings", "model_max_length");
    let quantization = holder("quantization_config").get("quantization_config");
    let packed = quantization.is_some_and(|q| q["format"] == "mxfp4-pack-quantized");
    let root = Scope(prefix.to_owned());
    let tied = text.flag("tie_word_embeddings", false)?;
    Ok(Model {
        arch: arch(outer.filter(|o| o.get("architectures").is_some()).unwrap_or(text)),
        tensor_prefix: prefix.to_owned(),
        hidden,
        vocab,
        eps,
        activation: activation(text)?,
        attn_res_block: None,
        embedding_multiplier: 1.0,
        residual_multiplier: 1.0,
        logit_multiplier: 1.0,
        bos_id: ids("bos_token_id")?.first().copied(),
        eos_ids: ids("eos_token_id")?,
        max_context: text.int(context, 1..=i32::MAX as usize)?,
        embedding: root.weight("model.embed_tokens", &[vocab, hidden], Role::Embedding),
        layers: Vec::new(),
        output_mixer: None,
        final_norm: root.norm("model.norm", hidden),
        head: (!tied).then(|| root.weight("lm_head", &[vocab, hidden], Role::Head)),
        vision: Vec::new(),
        config: flatten(text, outer),
        released_experts: if packed { ExpertFormat::Mxfp4 } else { ExpertFormat::Bf16 },
    })
}

fn flatten(text: &Fields, outer: Option<&Fields>) -> Value {
    let mut config = text.map().clone();
    if let Some(outer) = outer {
        let rest = outer.map().iter().filter(|(key, _)| *key != "text_config");
        config.insert("_outer".into(), rest.map(|(key, v)| (key.clone(), v.clone())).collect());
    }
    config.into()
}

fn arch(fields: &Fields) -> String {
    match fields.get("architectures").and_then(|names| names[0].as_str()) {
        Some(name) if name.contains("KimiK3") => "kimi-k3",
        Some(name) if name.contains("KimiLinear") => "kimi-linear",
        Some(name) => name,
        None => "unknown",
    }
    .to_owned()
}

fn activation(text: &Fields) -> Result<Activation> {
    match text.text("hidden_act")? {
        None | Some("silu" | "swish") => Ok(Activation::Silu),
        Some("situ") => Ok(Activation::Situ {
            beta: text.positive("activation_situ_beta")?.unwrap_or(1.0),
            linear_beta: text.positive("activation_situ_linear_beta")?,
        }),
        Some(_) => Err(text.unsupported("hidden_act")),
    }
}

/// The number of experts and how many a token uses.
pub(super) fn expert_counts(text: &Fields, experts: &str, top_k: &str) -> Result<(usize, usize)> {
    let experts = text.required_int(experts, 1..=1 << 16)?;
    Ok((experts, text.required_int(top_k, 1..=experts)?))
}

/// A side of an expert's matrices, which are cut into whole vectors.
pub(super) fn expert_side(text: &Fields, key: &str) -> Result<usize> {
    match text.required_int(key, 1..=MAX_DIM)? {
        side if side % VECTOR == 0 => Ok(side),
        side => Err(text.invalid(key, format!("must be a multiple of {VECTOR}, not {side}"))),
    }
}
