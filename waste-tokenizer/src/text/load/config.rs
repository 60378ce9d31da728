//! The fields of `tokenizer_config.json` that name tokens or hold the chat template.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Config {
    added_tokens_decoder: BTreeMap<u32, AddedToken>,
    /// A string, or a list of `{name, template}`.
    chat_template: Value,
    // Each is a string, or an object with a `content`.
    bos_token: Value,
    eos_token: Value,
    pad_token: Value,
    unk_token: Value,
}

#[derive(Deserialize)]
struct AddedToken {
    content: String,
}

impl Config {
    pub fn added_tokens(&self) -> Vec<(u32, String)> {
        self.added_tokens_decoder.iter().map(|(&id, token)| (id, token.content.clone())).collect()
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
