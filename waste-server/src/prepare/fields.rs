//! Typed fields of a request. One that is null counts as absent.

use std::ops::RangeInclusive;

use serde_json::{Value, json};

use crate::api::{Result, invalid};

#[derive(Clone, Copy)]
pub(super) struct Fields<'a>(pub &'a Value);

impl<'a> Fields<'a> {
    /// The value at a path such as `reasoning.effort`, which `read` must accept.
    pub fn get<T>(
        self,
        path: &str,
        kind: &str,
        read: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let value = match path.split_once('.') {
            None => Some(&self.0[path]),
            Some((outer, inner)) => {
                self.get(outer, "an object", Value::as_object)?.and_then(|map| map.get(inner))
            }
        };
        let wrong = || invalid(path, format_args!("must be {kind}"));
        value
            .filter(|value| !value.is_null())
            .map(|value| read(value).ok_or_else(wrong))
            .transpose()
    }

    pub fn switch(self, path: &str) -> Result<Option<bool>> {
        self.get(path, "true or false", Value::as_bool)
    }

    pub fn number(self, path: &str, range: RangeInclusive<f64>) -> Result<Option<f32>> {
        let kind = format!("a number from {} to {}", range.start(), range.end());
        self.get(path, &kind, |value| {
            value.as_f64().filter(|n| range.contains(n)).map(|n| n as f32)
        })
    }

    /// A number above `usize::MAX` counts as that.
    pub fn count(self, path: &str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
        let kind = match (range.start(), *range.end()) {
            (least, usize::MAX) => format!("a whole number from {least}"),
            (least, most) => format!("a whole number from {least} to {most}"),
        };
        self.get(path, &kind, |value| {
            let whole = value.as_f64().filter(|n| *n >= 0.0 && n.fract() == 0.0);
            whole.map(|n| n as usize).filter(|n| range.contains(n))
        })
    }

    /// Refuses the fields that other servers know and that would change the answer, unless they are
    /// set to do nothing. `more` adds those of one route.
    pub fn refuse_unsupported(self, more: &[(&str, Value)]) -> Result<()> {
        let all = [
            ("functions", json!([])),
            ("function_call", json!("none")),
            ("audio", Value::Null),
            ("modalities", json!(["text"])),
            ("web_search_options", Value::Null),
            ("verbosity", json!("medium")),
            ("suffix", json!("")),
            ("min_p", json!(0)),
            ("typical_p", json!(1)),
            ("repetition_penalty", json!(1)),
            ("repeat_penalty", json!(1)),
            ("mirostat", json!(0)),
            ("min_tokens", json!(0)),
            ("ignore_eos", json!(false)),
            ("stop_token_ids", json!([])),
            ("add_generation_prompt", json!(true)),
            ("continue_final_message", json!(false)),
            ("chat_template_kwargs", json!({})),
            ("grammar", json!("")),
            ("json_schema", Value::Null),
            ("structured_outputs", Value::Null),
            ("guided_json", Value::Null),
            ("guided_regex", Value::Null),
            ("guided_choice", Value::Null),
            ("guided_grammar", Value::Null),
        ];
        let is_set = |(key, idle): &&(&str, Value)| match (&self.0[key], idle.as_f64()) {
            (Value::Null, _) => false,
            (value, Some(idle)) => value.as_f64() != Some(idle),
            (value, None) => value != idle,
        };
        let refusal = |(key, _): &(&str, Value)| {
            Err(invalid(*key, "this route does not support it").code("unsupported_parameter"))
        };
        all.iter().chain(more).find(is_set).map_or(Ok(()), refusal)
    }
}
