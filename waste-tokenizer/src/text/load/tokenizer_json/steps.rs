//! The `normalizer` and the `pre_tokenizer` of `tokenizer.json`. An error names what is not
//! implemented.

use serde::Deserialize;
use serde_json::Value;

use crate::text::normalize::Normalizer;
use crate::text::split::{Behavior, GPT2_PATTERN, PreTokenizer, Splitter};

const MAX_PRE_TOKENIZERS: usize = 8;

/// Returns the steps of `value` in order, where a `Sequence` lists its own under `key`.
fn flatten<'a>(value: &'a Value, key: &str) -> Vec<&'a Value> {
    match value[key].as_array() {
        Some(steps) => steps.iter().flat_map(|step| flatten(step, key)).collect(),
        None => Vec::from_iter(Some(value).filter(|value| !value.is_null())),
    }
}

pub(super) fn normalizer(value: &Value) -> Result<Normalizer, String> {
    let steps = flatten(value, "normalizers");
    match steps.iter().find(|step| step["type"] != "NFC") {
        Some(other) => Err(format!("the normalizer {}", other["type"])),
        None => Ok(if steps.is_empty() { Normalizer::None } else { Normalizer::Nfc }),
    }
}

pub(super) fn pre_tokenizers(value: &Value) -> Result<Vec<PreTokenizer>, String> {
    let steps = flatten(value, "pretokenizers");
    if steps.len() > MAX_PRE_TOKENIZERS {
        return Err(format!("more than {MAX_PRE_TOKENIZERS} pre-tokenizers"));
    }
    let (last, earlier) = steps.split_last().unwrap_or((&&Value::Null, &[]));
    if last["type"] != "ByteLevel" {
        let kind = &last["type"];
        return Err(format!("a pre_tokenizer that does not end with ByteLevel, but with {kind}"));
    }
    let mut all = earlier.iter().map(|step| split(step)).collect::<Result<Vec<_>, _>>()?;
    if last["add_prefix_space"] == true {
        all.push(PreTokenizer::PrefixSpace);
    }
    if last["use_regex"] != false {
        all.push(PreTokenizer::isolate(GPT2_PATTERN)?);
    }
    Ok(all)
}

fn split(step: &Value) -> Result<PreTokenizer, String> {
    let unknown = || format!("the pre-tokenizer {step}");
    match step["type"].as_str() {
        Some("Digits") if step["individual_digits"] == true => PreTokenizer::isolate(r"\p{N}"),
        Some("Digits") => PreTokenizer::isolate(r"\p{N}+"),
        Some("Split") => {
            let literal = step["pattern"]["String"].as_str().map(regex_syntax::escape);
            let pattern = step["pattern"]["Regex"].as_str().or(literal.as_deref());
            let behavior = Behavior::deserialize(&step["behavior"]).ok();
            let (pattern, behavior) = pattern.zip(behavior).ok_or_else(unknown)?;
            Splitter::new(pattern, behavior, step["invert"] == true).map(PreTokenizer::Split)
        }
        _ => Err(unknown()),
    }
}
