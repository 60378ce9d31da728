//! `generation_config.json`, in which a release says where replies end and how to sample them.

use std::ops::RangeInclusive;
use std::path::Path;

use serde_json::Value;

use super::checksums::find_side_file;
use crate::files::fields::Fields;
use crate::{Error, FieldError, read_json};

/// The settings that no sampler here has, each with the value that turns it off.
const UNAPPLIED: [(&str, f64); 5] = [
    ("epsilon_cutoff", 0.0),
    ("eta_cutoff", 0.0),
    ("no_repeat_ngram_size", 0.0),
    ("num_beams", 1.0),
    ("min_new_tokens", 0.0),
];
/// The same for settings that are lists.
const UNAPPLIED_LISTS: [&str; 5] =
    ["suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "stop_strings"];

/// A model's stops and sampling defaults. The default is greedy, and has no stops.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct GenerationConfig {
    /// Ids that end a text, besides the [model's](crate::Model::eos_ids).
    pub eos_ids: Vec<u32>,
    /// It is 0 if `do_sample` is false. Where the file has none, it is 1 if `do_sample` is true.
    pub temperature: f32,
    /// The share of the probability that sampling keeps, above 0 and at most 1.
    pub top_p: f32,
    /// How many of the likeliest tokens sampling keeps. 0 keeps all.
    pub top_k: usize,
    /// The penalty on each token that is already in the reply.
    pub presence_penalty: f32,
    /// The penalty on a token for each time that it is in the reply.
    pub frequency_penalty: f32,
    /// Sampling drops the tokens that are less than this many times as likely as the likeliest.
    pub min_p: f32,
    /// The share of the probability that typical sampling keeps, above 0 and at most 1.
    pub typical_p: f32,
    /// What scales the logit of each token that is in the prompt or the reply. 1 is off.
    pub repetition_penalty: f32,
    /// The names of the file's settings that are turned on, and are not implemented or out of range.
    pub unapplied: Vec<&'static str>,
}

impl Default for GenerationConfig {
    fn default() -> Self {
        Self {
            eos_ids: Vec::new(),
            temperature: 0.0,
            top_p: 1.0,
            top_k: 0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            min_p: 0.0,
            typical_p: 1.0,
            repetition_penalty: 1.0,
            unapplied: Vec::new(),
        }
    }
}

impl GenerationConfig {
    /// The name of the file, in a checkpoint and in a container.
    pub const FILE_NAME: &str = "generation_config.json";

    /// Reads the file in `dir`. A folder without one gives the default.
    pub fn read(dir: impl AsRef<Path>) -> Result<Self, Error> {
        match find_side_file(dir.as_ref(), Self::FILE_NAME)? {
            Some(path) => Self::from_json(&read_json(&path)?).map_err(|fault| fault.in_file(path)),
            None => Ok(Self::default()),
        }
    }

    /// Reads the content of the file.
    pub fn from_json(json: &Value) -> Result<Self, FieldError> {
        let fields = Fields::new(json, "")?;
        let temperature = fields.number("temperature")?;
        if temperature.is_some_and(|temperature| temperature < 0.0) {
            return Err(fields.invalid("temperature", "must be 0 or more"));
        }
        // Releases made for other servers often give a temperature and leave `do_sample` out.
        let samples = fields.flag("do_sample", temperature.is_some())?;
        let top_p = fields.number("top_p")?.unwrap_or(1.0);
        if !(0.0..=1.0).contains(&top_p) {
            return Err(fields.invalid("top_p", "must be from 0 to 1"));
        }
        // Those servers also write -1 for all tokens.
        let top_k =
            if json["top_k"] == -1 { None } else { fields.int("top_k", 0..=i32::MAX as usize)? };
        let eos_ids = fields.ints("eos_token_id", 0..=i32::MAX as usize)?.unwrap_or_default();
        let is_on =
            |(name, off): &(&str, f64)| json[name].as_f64().is_some_and(|value| value != *off);
        let is_filled = |name: &&str| {
            fields.get(name).is_some_and(|list| list.as_array().is_none_or(|list| !list.is_empty()))
        };
        let mut unapplied = Vec::new();
        // A bad value of these is named and left off, since containers that have one must keep opening.
        let mut or_off = |name, range: RangeInclusive<f32>, off| {
            let value = json[name].as_f64().map(|value| value as f32).filter(|v| range.contains(v));
            unapplied.extend((value.is_none() && fields.get(name).is_some()).then_some(name));
            value.unwrap_or(off)
        };
        let min_p = or_off("min_p", 0.0..=1.0, 0.0);
        let typical_p = or_off("typical_p", f32::MIN_POSITIVE..=1.0, 1.0);
        let repetition_penalty = or_off("repetition_penalty", f32::MIN_POSITIVE..=f32::MAX, 1.0);
        unapplied.extend(UNAPPLIED.into_iter().filter(is_on).map(|(name, _)| name));
        unapplied.extend(UNAPPLIED_LISTS.into_iter().filter(is_filled));
        Ok(Self {
            eos_ids: eos_ids.into_iter().map(|id| id as u32).collect(),
            temperature: if samples { temperature.unwrap_or(1.0) } else { 0.0 },
            // A share of 0 means the likeliest token alone, which the least positive one keeps.
            top_p: top_p.max(f32::MIN_POSITIVE),
            top_k: top_k.unwrap_or(0),
            presence_penalty: fields.number("presence_penalty")?.unwrap_or(0.0),
            frequency_penalty: fields.number("frequency_penalty")?.unwrap_or(0.0),
            min_p,
            typical_p,
            repetition_penalty,
            unapplied,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn do_sample_and_the_values_give_the_defaults() {
        for (file, expected) in [
            (json!({"temperature": null}), (0.0, 1.0, 0)),
            (json!({"do_sample": true}), (1.0, 1.0, 0)),
            (json!({"temperature": 0.6, "top_p": 0.95, "top_k": -1}), (0.6, 0.95, 0)),
            (json!({"do_sample": false, "temperature": 0.6, "top_k": 20}), (0.0, 1.0, 20)),
        ] {
            let config = GenerationConfig::from_json(&file).unwrap();
            assert_eq!((config.temperature, config.top_p, config.top_k), expected, "{file}");
        }
    }

    #[test]
    fn what_is_wrong_or_not_implemented_is_named() {
        let file = json!({"repetition_penalty": 1.05, "min_p": 2, "typical_p": null,
            "num_beams": 1, "suppress_tokens": [1], "bad_words_ids": []});
        let config = GenerationConfig::from_json(&file).unwrap();
        assert_eq!(config.unapplied, ["min_p", "suppress_tokens"]);
        assert_eq!((config.repetition_penalty, config.min_p), (1.05, 0.0));
        for name in ["temperature", "top_p", "top_k", "eos_token_id", "do_sample"] {
            let fault = GenerationConfig::from_json(&json!({name: -2})).unwrap_err();
            assert!(fault.to_string().starts_with(&format!("`{name}` must")), "{fault}");
        }
    }
}
