//! The fields of `tokenizer_config.json` that name tokens or hold the chat template.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Config {
    added_tokens_decoder: BTreeMap<u32, TokenEntry>,
    /// A string, or a list of `{name, template}`.
    chat_template: Value,
    // Each is a string, or an object with a `content`.
    bos_token: Value,
    eos_token: Value,
    pad_token: Value,
    unk_token: Value,
    // Each is a list of such tokens, or an object of them.
    additional_special_tokens: Value,
    extra_special_tokens: Value,
}

/// An added token as this file and `tokenizer.json` describe it.
#[derive(Clone, Deserialize)]
pub(super) struct TokenEntry {
    pub content: String,
    pub special: Option<bool>,
    pub normalized: Option<bool>,
    pub single_word: Option<bool>,
    pub lstrip: Option<bool>,
    pub rstrip: Option<bool>,
}

impl Config {
    pub fn added_tokens(&self) -> Vec<(u32, String)> {
        self.added_tokens_decoder.iter().map(|(&id, token)| (id, token.content.clone())).collect()
    }

    pub(super) fn token_entries(&self) -> &BTreeMap<u32, TokenEntry> {
        &self.added_tokens_decoder
    }

    /// The names that this file makes special, whatever their entries say.
    pub(super) fn special_names(&self) -> impl Iterator<Item = &str> {
        let lists = [&self.additional_special_tokens, &self.extra_special_tokens];
        let listed = lists.into_iter().filter_map(Value::as_array).flatten();
        let keyed = lists.into_iter().filter_map(Value::as_object).flat_map(|map| map.values());
        listed
            .chain(keyed)
            .filter_map(token_name)
            .chain(self.template_tokens().map(|(_, name)| name))
    }

    pub fn chat_template(&self) -> Option<&str> {
        match &self.chat_template {
            Value::Array(all) => all.iter().find(|t| t["name"] == "default")?["template"].as_str(),
            one => one.as_str(),
        }
    }

    pub fn bos_token(&self) -> Option<&str> {
        token_name(&self.bos_token)
    }

    pub fn eos_token(&self) -> Option<&str> {
        token_name(&self.eos_token)
    }

    /// The tokens that a template sees as variables.
    pub fn template_tokens(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let all = [
            ("bos_token", &self.bos_token),
            ("eos_token", &self.eos_token),
            ("pad_token", &self.pad_token),
            ("unk_token", &self.unk_token),
        ];
        all.into_iter().filter_map(|(variable, token)| Some((variable, token_name(token)?)))
    }
}

fn token_name(token: &Value) -> Option<&str> {
    token.as_str().or_else(|| token["content"].as_str())
}
