//! The part of a config that all families share.

use serde_json::{Map, Value};

use super::OUTRANKING_WRAPPERS;
use crate::FieldError;
use crate::blocks::mlp::Activation;
use crate::blocks::model::Model;
use crate::blocks::tensor::{Role, Scope, Tensor};
use crate::blocks::{norm, rope, vision};
use crate::files::fields::{Fields, Result};

const MAX_LAYERS: usize = 1024;
const MAX_SIDE: usize = 1 << 22;

/// Options that would change the result in any family. Each is refused if it is switched on, unless
/// the family reads it. `dsa_config` and `index_topk` are sparse attention. `partial_rotary_factor` is
/// treated in the same way, if it is not 1.
pub(super) const REFUSED_OPTIONS: &[&str] = &[
    "dsa_config",
    "index_topk",
    "attention_bias",
    "mlp_bias",
    "sliding_window",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "swiglu_limit",
];

/// Buffers that older versions of transformers save with the weights, and that we compute.
const BUFFERS: &[&str] =
    &["*.rotary_emb.inv_freq", "*.rotary_emb.cos_cached", "*.rotary_emb.sin_cached"];

/// A `config.json`, or the `config` of a manifest.
pub(super) struct Config<'a> {
    /// The keys of the text model, which the blocks take as `text`.
    pub text: Fields<'a>,
    /// The keys around those, in the config of a multimodal model.
    pub(super) wrapper: Option<Fields<'a>>,
}

impl<'a> Config<'a> {
    /// `path` is where the config sits in its file.
    pub fn new(json: &'a Value, path: &str) -> Result<Self> {
        let top = Fields::new(json, path)?;
        Ok(match top.object("text_config")? {
            Some(text) => Self { text, wrapper: Some(top) },
            None => Self { wrapper: top.object("_outer")?, text: top },
        })
    }

    /// The keys that name the family: the text model's, unless only its wrapper has a `model_type`, or
    /// has one that outranks the text model's.
    pub fn naming_keys(&self) -> &Fields<'a> {
        let outranks = |name: &Value| OUTRANKING_WRAPPERS.iter().any(|outer| name == outer);
        if let Some(wrapper) = &self.wrapper
            && wrapper.get("model_type").is_some_and(outranks)
        {
            return wrapper;
        }
        let is_named = |fields: &&Fields| fields.get("model_type").is_some();
        [&self.text].into_iter().chain(&self.wrapper).find(is_named).unwrap_or(&self.text)
    }

    /// The number of layers.
    pub fn layers(&self) -> Result<usize> {
        self.text.required_int("num_hidden_layers", 1..=MAX_LAYERS)
    }

    /// The list under `key` that names a kind for each layer, if there is one. Any kind but the `known`
    /// ones is refused, and entries beyond the last layer are left out.
    pub fn layer_kinds<'k>(&self, key: &str, known: &[&'k str]) -> Result<Option<Vec<&'k str>>> {
        let (Some(list), layers) = (self.text.array(key)?, self.layers()?) else { return Ok(None) };
        let Some(list) = list.get(..layers) else {
            return Err(self.text.invalid(key, format!("must list all {layers} layers")));
        };
        let kinds = list.iter().map(|kind| {
            known.iter().copied().find(|known| kind == known).ok_or_else(|| {
                FieldError::Unsupported { field: self.text.name(key), value: kind.to_string() }
            })
        });
        kinds.collect::<Result<_>>().map(Some)
    }

    /// The tensors of the MoonViT tower that `vision_config` describes; none without that key.
    pub fn vision_tower(&self, hidden: usize) -> Result<Vec<Tensor>> {
        let tower = self.wrapper.as_ref().unwrap_or(&self.text).object("vision_config")?;
        tower.map_or(Ok(Vec::new()), |tower| vision::tensors(&tower, hidden))
    }

    /// Refuses the options that are not implemented, apart from a family's `own`.
    pub fn refuse_options(&self, own: &[&str]) -> Result<()> {
        let refused: Vec<_> =
            REFUSED_OPTIONS.iter().copied().filter(|key| !own.contains(key)).collect();
        if let Some(wrapper) = &self.wrapper {
            wrapper.refuse(&refused)?;
            rope::require_unscaled(wrapper)?;
            rope::require_whole_heads(wrapper)?;
        }
        self.text.refuse(&refused)?;
        if !own.contains(&"partial_rotary_factor") {
            rope::require_whole_heads(&self.text)?;
        }
        Ok(())
    }

    /// A model with the values and the tensors outside its layers that most families have.
    pub fn model_without_layers(&self, prefix: Option<&str>) -> Result<Model> {
        let (text, outer) = (&self.text, self.wrapper.as_ref());
        let prefix = prefix.unwrap_or(if outer.is_some() { "language_model." } else { "" });
        let (hidden, vocab) = (text.dim("hidden_size")?, text.dim("vocab_size")?);
        let eps = norm::epsilon(text)?;
        // A wrapper repeats some keys of the text model, and may be alone in having them.
        let holder = |key| outer.filter(|_| text.get(key).is_none()).unwrap_or(text);
        let ids = |key| -> Result<Vec<u32>> {
            // transformers saves its default ids even into a model whose vocabulary lacks them.
            let ids = holder(key).ints(key, 0..=u32::MAX as usize)?.unwrap_or_default();
            Ok(ids.into_iter().filter(|&id| id < vocab).map(|id| id as u32).collect())
        };
        let context = text.either("max_position_embeddings", "model_max_length");
        let root = Scope(prefix.to_owned());
        let tied = text.flag("tie_word_embeddings", false)?;
        Ok(Model {
            arch: architecture(outer.filter(|o| o.get("architectures").is_some()).unwrap_or(text)),
            tensor_prefix: prefix.to_owned(),
            hidden,
            vocab,
            eps,
            norm_offset: 0.0,
            activation: Activation::from_config(text)?,
            attn_res_block: None,
            streams: 1,
            embedding_multiplier: 1.0,
            residual_multiplier: 1.0,
            logit_multiplier: 1.0,
            bos_id: ids("bos_token_id")?.first().copied(),
            eos_ids: ids("eos_token_id")?,
            max_context: text.int(context, 1..=i32::MAX as usize)?,
            reasoning_efforts: &[],
            embedding: root.weight("model.embed_tokens", &[vocab, hidden], Role::Embedding),
            layers: Vec::new(),
            output_mixer: None,
            stream_merge: None,
            final_norm: root.norm("model.norm", hidden),
            head: (!tied).then(|| root.weight("lm_head", &[vocab, hidden], Role::Head)),
            vision: Vec::new(),
            layers_module: "model.layers",
            config: flatten(text, outer),
            ignorable_tensors: BUFFERS.iter().map(|&pattern| pattern.into()).collect(),
            name_aliases: &[],
            saved_namings: &[],
        })
    }

    /// Describes the model as if it had no wrapper, before any layer is added. Its tensors have no
    /// prefix, and its config has no vision tower.
    ///
    /// The head belongs to the wrapper, whose `tie_word_embeddings` therefore outranks the text model's.
    pub fn unwrap_text_model(&self, model: &mut Model) -> Result<()> {
        const TIED: &str = "tie_word_embeddings";
        let mut config = self.text.map().clone();
        if let Some(wrapper) = &self.wrapper {
            config.insert(TIED.into(), wrapper.flag(TIED, model.head.is_none())?.into());
            for key in [
                "model_type",
                "architectures",
                "quantization_config",
                "bos_token_id",
                "eos_token_id",
            ] {
                if let (None, Some(value)) = (self.text.get(key), wrapper.get(key)) {
                    config.insert(key.into(), value.clone());
                }
            }
        }
        config.retain(|key, _| !matches!(key.as_str(), "_outer" | "vision_config"));
        *model = Config::new(&config.into(), "")?.model_without_layers(None)?;
        Ok(())
    }

    /// Lets a checkpoint hold the multi-token prediction layers that the config declares. They follow
    /// the model's own layers, and change no logit.
    pub fn ignore_prediction_layers(&self, model: &mut Model) -> Result<()> {
        let count = self.text.int("num_nextn_predict_layers", 0..=MAX_LAYERS)?.unwrap_or(0);
        for number in model.layers.len()..model.layers.len() + count {
            model.ignorable_tensors.push(format!("{}*", model.layer_scope(number).0));
        }
        Ok(())
    }

    /// Checks what the rest of the crate assumes of a model that a family has described.
    pub fn check_described(&self, model: &Model) -> Result<()> {
        if model.moe_layers().next().is_none() {
            return Err(self.text.invalid("num_hidden_layers", "leaves no layer with experts"));
        }
        let mut tensors = model.tensors().into_iter().chain(&model.vision);
        if let Some(tensor) = tensors.find(|t| t.rows().max(t.cols()) > MAX_SIDE) {
            let reason =
                format!("would have shape {:?}; a side is at most {MAX_SIDE}", tensor.shape);
            return Err(FieldError::invalid(&tensor.name, reason));
        }
        Ok(())
    }
}

/// A copy of a config, in which `fill` has added to the keys of the text model.
pub(super) fn with_defaults(json: &Value, fill: fn(&mut Map<String, Value>)) -> Value {
    let mut json = json.clone();
    let is_wrapped = json["text_config"].is_object();
    let text = if is_wrapped { &mut json["text_config"] } else { &mut json };
    if let Value::Object(keys) = text {
        fill(keys);
    }
    json
}

/// Gives each key of `defaults` that `config` lacks its value there.
pub(super) fn fill(config: &mut Map<String, Value>, defaults: Value) {
    for (key, value) in defaults.as_object().into_iter().flatten() {
        config.entry(key).or_insert_with(|| value.clone());
    }
}

/// Moves the value of `alias` to `key`. transformers takes either, and the alias outranks the key.
pub(super) fn resolve_alias(config: &mut Map<String, Value>, alias: &str, key: &str) {
    if let Some(value) = config.shift_remove(alias).filter(|value| !value.is_null()) {
        config.insert(key.to_owned(), value);
    }
}

/// The config as a manifest stores it, with the wrapper's keys under `_outer`.
fn flatten(text: &Fields, outer: Option<&Fields>) -> Value {
    let mut config = text.map().clone();
    if let Some(outer) = outer {
        let rest = outer.map().iter().filter(|(key, _)| *key != "text_config");
        config.insert("_outer".into(), rest.map(|(key, v)| (key.clone(), v.clone())).collect());
    }
    config.into()
}

fn architecture(fields: &Fields) -> String {
    fields.get("architectures").and_then(|names| names[0].as_str()).unwrap_or("unknown").to_owned()
}
