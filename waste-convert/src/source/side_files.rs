//! The tokenizer, chat, sampling and vision files of a container.

mod check;
mod token_map;

use serde_json::{Map, Value, json};
use waste_format::{GenerationConfig, Model};
use waste_model::tokenizer::default_chat_json;

pub(crate) use self::check::{check, open_tokenizer};
pub(crate) use self::token_map::token_map;
use super::SourceFiles;
use crate::{Error, Result};

/// Users edit this file, so an existing one is never replaced.
pub(crate) const CHAT_FILE: &str = "chat.json";
/// Every other side file that a conversion may write.
pub(crate) const NAMES: [&str; 7] =
    [RANKS, SPECIALS, TOKENIZER, TOKENIZER_CONFIG, TEMPLATE, VISION, GENERATION];
/// Every file of a release that side files are made from.
pub(crate) const SOURCES: [&str; 7] =
    [RELEASED_RANKS, RANKS, TOKENIZER, TOKENIZER_CONFIG, TEMPLATE, PREPROCESSOR, GENERATION];

const RELEASED_RANKS: &str = "tiktoken.model";
const PREPROCESSOR: &str = "preprocessor_config.json";
const RANKS: &str = "tokenizer.model";
const SPECIALS: &str = "specials.json";
const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const TEMPLATE: &str = "chat_template.jinja";
const VISION: &str = "vision.json";
const GENERATION: &str = GenerationConfig::FILE_NAME;

/// The name and the content of each side file.
pub(crate) type SideFiles = Vec<(&'static str, Vec<u8>)>;

/// Builds the side files from those of the release.
pub(crate) fn gather(files: &SourceFiles, model: &Model) -> Result<SideFiles> {
    let mut found = SideFiles::new();
    let pretty = |value: Value| format!("{value:#}\n").into_bytes();
    let settings_text = files.read(TOKENIZER_CONFIG)?;
    let settings = match &settings_text {
        Some(text) => waste_format::parse_json(text, files.locate(TOKENIZER_CONFIG).as_ref())?,
        None => Value::Null,
    };

    let template = files.read(TEMPLATE)?.or_else(|| template(&settings).map(Into::into));
    // A chat.json outranks a template, and would hide the calls and thoughts that this one writes.
    let writes_calls = |text: &Vec<u8>| String::from_utf8_lossy(text).contains("tool_calls");
    let needs_chat_json = !template.as_ref().is_some_and(writes_calls);

    let mut ranks = files.read(RELEASED_RANKS)?;
    if ranks.is_none() {
        // Beside a tokenizer.json, a tokenizer.model is SentencePiece's and not a list of ranks.
        match files.read(TOKENIZER)? {
            Some(tokenizer) => {
                found.push((TOKENIZER, tokenizer));
                found.extend(settings_text.map(|text| (TOKENIZER_CONFIG, text)));
            }
            None => ranks = files.read(RANKS)?,
        }
    }
    if let Some(ranks) = ranks {
        found.push((RANKS, ranks));
        let specials = specials(&settings)
            .map_err(|reason| Error::checkpoint(files.locate(TOKENIZER_CONFIG), reason))?;
        let names: Vec<_> = specials.iter().map(|&(_, name)| name).collect();
        if let Some(mut chat) = default_chat_json(&names).filter(|_| needs_chat_json) {
            if !model.reasoning_efforts.is_empty() {
                chat["efforts"] = model.reasoning_efforts.into();
            }
            found.push((CHAT_FILE, pretty(chat)));
        }
        if !specials.is_empty() {
            let list = specials.iter().map(|(id, text)| json!({ "id": id, "text": text }));
            found.push((SPECIALS, pretty(list.collect())));
        }
    }
    if found.is_empty() {
        tracing::warn!("the source has no tokenizer, so the container takes token ids only");
    }

    found.extend(template.map(|text| (TEMPLATE, text)));
    found.extend(files.read(GENERATION)?.map(|text| (GENERATION, text)));

    let config = model.config();
    let outer = config.get("_outer").unwrap_or(config);
    if let Some(tower) = outer["vision_config"].as_object() {
        let preprocessor = files.read_json(PREPROCESSOR)?.unwrap_or_default();
        found.push((VISION, pretty(vision(tower, outer, &preprocessor))));
    }
    Ok(found)
}

/// The added tokens, by ascending id.
fn specials(settings: &Value) -> std::result::Result<Vec<(u32, &str)>, String> {
    let mut specials = Vec::new();
    for (id, token) in settings["added_tokens_decoder"].as_object().into_iter().flatten() {
        let special = id.parse().ok().zip(token["content"].as_str().or(token.as_str()));
        specials
            .push(special.ok_or(format!("`added_tokens_decoder.{id}` is not an id and a text"))?);
    }
    specials.sort_unstable();
    Ok(specials)
}

/// The chat template of a tokenizer config, which holds one template or a list of named ones.
fn template(settings: &Value) -> Option<&str> {
    match &settings["chat_template"] {
        Value::Array(named) => named.iter().find(|t| t["name"] == "default")?["template"].as_str(),
        single => single.as_str(),
    }
}

/// The content of `vision.json`: the tower's config, and the settings for preparing images.
fn vision(tower: &Map<String, Value>, outer: &Value, preprocessor: &Value) -> Value {
    let public = tower.iter().filter(|(key, _)| !key.starts_with('_'));
    let mut vision: Value = public.map(|(key, value)| (key.clone(), value.clone())).collect();
    vision["vt_rms_eps"] = f64::from(f32::EPSILON).into();
    if let Some(id) = outer.get("media_placeholder_token_id") {
        vision["media_placeholder_token_id"] = id.clone();
    }
    vision["max_patches"] = 1024.into();
    vision["image_mean"] = json!([0.5, 0.5, 0.5]);
    vision["image_std"] = json!([0.5, 0.5, 0.5]);
    let media = preprocessor.get("media_proc_cfg").unwrap_or(preprocessor);
    for key in
        ["image_mean", "image_std", "patch_size", "in_patch_limit", "patch_limit_on_one_side"]
    {
        if !media[key].is_null() {
            vision[key] = media[key].clone();
        }
    }
    vision
}
