//! Finding the slips in a request that the server passes over, for the sake of the clients that it has.
//!
//! Nobody reads a batch's first answer before the rest are made, so a slip could cost a whole night.

use serde_json::Value;

use super::row::Fault;

/// The fields of a line or of a request that are often written. Some are here only because they are
/// valid, and would otherwise be taken for a misspelling of another.
const FIELDS: &str = "custom_id method body params model messages prompt input instructions system \
    images suffix echo max_tokens max_completion_tokens max_output_tokens min_tokens n_predict \
    temperature top_p top_k top_a min_p typical_p seed speed stop stop_sequences presence_penalty \
    frequency_penalty repeat_penalty repetition_penalty repeat_last_n logit_bias ignore_eos logprobs \
    top_logprobs tools tool_choice parallel_tool_calls functions function_call response_format \
    output_config output_format grammar reasoning reasoning_effort thinking thinking_effort \
    thinking_budget enable_thinking chat_template_kwargs continue_final_message";
/// So many misspelt names are reported in a run.
const MAX_WARNINGS: usize = 32;

/// Refuses a message that has lost its text. `key` names the list of messages in the `body`.
pub(super) fn require_content(body: &Value, key: &str) -> Result<(), Fault> {
    for (number, message) in items(&body[key]) {
        // Other roles may have something else in its place, such as calls of tools.
        if message["role"] == "user" || misspelling(message, "content").is_some() {
            require(message, "content", || format!("{key}[{number}]"))?;
        }
        for (index, part) in items(&message["content"]) {
            if part["type"] == "text" || part["type"] == "input_text" {
                require(part, "text", || format!("{key}[{number}].content[{index}]"))?;
            }
        }
    }
    Ok(())
}

fn items(list: &Value) -> impl Iterator<Item = (usize, &Value)> {
    list.as_array().into_iter().flatten().enumerate()
}

fn require(object: &Value, field: &str, path: impl FnOnce() -> String) -> Result<(), Fault> {
    if !object[field].is_null() {
        return Ok(());
    }
    let param = format!("{}.{field}", path());
    let hint = misspelling(object, field).map(|name| format!("; is {name:?} meant to be it?"));
    let message = format!("{param}: is missing or null{}", hint.unwrap_or_default());
    Err(Fault::new("missing_required_parameter", Some(&param), message))
}

fn names(object: &Value) -> impl Iterator<Item = &str> {
    object.as_object().into_iter().flat_map(|members| members.keys()).map(String::as_str)
}

/// The member of `object` whose name is nearly that of `field`.
fn misspelling<'a>(object: &'a Value, field: &str) -> Option<&'a str> {
    names(object).find(|&name| name != field && edits(name, field).is_some())
}

/// The edits that turn `name` into `field`, apart from letter case, if they are few enough for a slip.
fn edits(name: &str, field: &str) -> Option<usize> {
    let most = if field.len() < 10 { 1 } else { 2 };
    let is_as_long = name.len().abs_diff(field.len()) <= most;
    let edits = is_as_long.then(|| strsim::osa_distance(&name.to_ascii_lowercase(), field));
    edits.filter(|&edits| edits <= most)
}

/// The field that an unknown `name` most likely stands for.
fn meant_field(name: &str) -> Option<&'static str> {
    if FIELDS.split(' ').any(|field| field == name) {
        return None;
    }
    let near = FIELDS.split(' ').filter_map(|field| Some((edits(name, field)?, field)));
    near.min_by_key(|&(edits, _)| edits).map(|(_, field)| field)
}

/// The misspelt names of fields that a run has warned of.
#[derive(Default)]
pub(super) struct Misspellings(Vec<String>);

impl Misspellings {
    /// Warns of each name in `object` that is nearly that of a field, unless an earlier line had it.
    pub fn warn_of(&mut self, object: &Value, line: u64) {
        for name in names(object) {
            if self.0.len() < MAX_WARNINGS
                && !self.0.iter().any(|known| known == name)
                && let Some(field) = meant_field(name)
            {
                tracing::warn!(
                    "line {line}: the field {name:?} is ignored; did you mean {field:?}?"
                );
                self.0.push(name.into());
            }
        }
    }
}
