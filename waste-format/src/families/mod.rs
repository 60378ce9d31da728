//! The model families. Each turns a `config.json` into the shared [blocks](crate::blocks).
//!
//! To add one, write its module and give it a row in [`FAMILIES`]. `docs/adding-a-family.md` has the
//! steps.

mod c_engine;
mod config;
mod deepseek_v3;
mod deepseek_v32;
mod deepseek_v4;
mod deepseek_v41;
mod glm4_moe;
mod glm5_next;
mod glm_moe_dsa;
mod gpt_oss;
mod granite;
mod kimi;
mod kimi_k31;
mod minimax_m2;
mod quantization;
mod qwen3_5_moe;
mod qwen3_moe;
mod qwen3_next;
mod qwen4_exp;
mod saved_names;
mod slices;
mod unknown_keys;

use serde_json::{Map, Value};

pub(crate) use self::c_engine::refuse_later_container;
use self::config::Config;
pub use self::saved_names::TensorSource;
pub(crate) use self::saved_names::{Renaming, released_names};
use crate::FieldError;
use crate::blocks::model::Model;
use crate::blocks::rope::Rope;
use crate::files::fields::{Fields, Result};

/// Every family that is supported.
const FAMILIES: &[Family] = &[
    deepseek_v3::FAMILY,
    deepseek_v3::GLM_LITE,
    deepseek_v32::FAMILY,
    deepseek_v4::FAMILY,
    deepseek_v41::FAMILY,
    glm4_moe::FAMILY,
    glm5_next::FAMILY,
    glm_moe_dsa::FAMILY,
    gpt_oss::FAMILY,
    granite::FAMILY,
    kimi::FAMILY,
    kimi_k31::FAMILY,
    minimax_m2::FAMILY,
    qwen3_5_moe::FAMILY,
    qwen3_moe::FAMILY,
    qwen3_next::FAMILY,
    qwen4_exp::FAMILY,
];

/// The `model_type`s of wrappers whose text model goes by the name of an older family.
const OUTRANKING_WRAPPERS: &[&str] = &[kimi_k31::MODEL_TYPE];

/// All that is particular to one family.
struct Family {
    /// The values of `model_type` that name it.
    model_types: &'static [&'static str],
    /// A key that marks a config as this family's if it has no `model_type`.
    marker_key: Option<&'static str>,
    /// Those of [`config::REFUSED_OPTIONS`] that `describe` reads itself.
    own_options: &'static [&'static str],
    /// Gives absent keys the values that they have in the family's reference. It runs before anything
    /// else is read, so the shared blocks see those values, and a manifest records them.
    fill_defaults: fn(&mut Map<String, Value>),
    /// Adds the layers to a model whose shared values are filled in, and changes any of those that
    /// the family defines in its own way.
    describe: fn(&Config, &mut Model) -> Result<()>,
    /// Edits the family's own keys of a config, so that every layer has experts and the model has
    /// the given size. `num_hidden_layers` and `vocab_size` are set afterwards.
    shrink: fn(&mut Map<String, Value>, SliceSize),
}

/// The size of a slice: a few layers of a model at their true width, which are timed in its place.
#[derive(Clone, Copy)]
pub(crate) struct SliceSize {
    pub layers: usize,
    pub experts: usize,
    pub vocab: usize,
    /// Whether n-gram tables keep the size that the config gives them.
    pub has_whole_tables: bool,
}

impl Family {
    fn of(text: &Fields) -> Result<&'static Self> {
        let is_marked =
            |family: &&Self| family.marker_key.is_some_and(|key| text.get(key).is_some());
        match text.text("model_type")? {
            Some(name) => FAMILIES
                .iter()
                .find(|family| family.model_types.contains(&name))
                .ok_or_else(|| text.unsupported("model_type")),
            None => text.required("model_type", FAMILIES.iter().find(is_marked)),
        }
    }
}

impl Model {
    /// Describes the model of a release's `config.json`, or of a manifest's `config`.
    ///
    /// An option that would change the result and is not implemented is refused by name.
    pub fn from_config(config: &Value) -> std::result::Result<Self, FieldError> {
        let model = describe(config, "", None)?;
        model.check_quantization().map(|()| model)
    }

    /// Describes the model of a manifest's `config`, whose tensor names start with `prefix`.
    pub(crate) fn from_manifest(config: &Value, prefix: Option<&str>) -> Result<Self> {
        describe(config, "config", prefix)
    }

    /// A text model like this one, but of the given size.
    pub(crate) fn slice(&self, size: SliceSize) -> Result<Self> {
        let whole = Config::new(self.config(), "")?;
        let (family, mut config) = (Family::of(whole.naming_keys())?, whole.text.map().clone());
        config.insert("architectures".into(), [self.arch.as_str()].into());
        config.entry("model_type").or_insert(family.model_types[0].into());
        config.retain(|key, _| {
            !matches!(key.as_str(), "_outer" | "vision_config") && !key.ends_with("_token_id")
        });
        (family.shrink)(&mut config, size);
        config["num_hidden_layers"] = size.layers.into();
        config["vocab_size"] = size.vocab.into();
        crate::blocks::ngram::shrink(&mut config, size);
        describe(&config.into(), "", None)
    }
}

/// `path` is where the config sits in its file. `prefix` replaces the one that the config implies.
fn describe(json: &Value, path: &str, prefix: Option<&str>) -> Result<Model> {
    let family = Family::of(Config::new(json, path)?.naming_keys())?;
    let json = config::with_defaults(json, family.fill_defaults);
    let config = Config::new(&json, path)?;
    config.refuse_options(family.own_options)?;
    let mut model = config.model_without_layers(prefix)?;
    (family.describe)(&config, &mut model)?;
    config.check_described(&model)?;
    config.ignore_prediction_layers(&mut model)?;
    // Users add YaRN to a config without changing its `max_position_embeddings`.
    let ropes = model.layers.iter().filter_map(|layer| layer.attention.rope());
    model.max_context = ropes.map(Rope::stretched_context).fold(model.max_context, Option::max);
    Ok(model)
}
