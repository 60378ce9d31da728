//! Reading typed fields from the JSON of a request, for any protocol.

use std::ops::RangeInclusive;

use serde_json::Value;

use crate::api::{Result, invalid, unsupported};

/// The fields of a JSON object. One that is null counts as absent, and an error names its field.
#[derive(Clone, Copy)]
pub(super) struct Fields<'a>(pub &'a Value);

impl<'a> Fields<'a> {
    /// The value at a path such as `reasoning.effort`. If `read` does not accept it, the error says
    /// that it must be `kind`.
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

    pub fn boolean(self, path: &str) -> Result<Option<bool>> {
        self.get(path, "true or false", Value::as_bool)
    }

    pub fn number(self, path: &str, range: RangeInclusive<f64>) -> Result<Option<f32>> {
        let kind = format!("a number from {} to {}", range.start(), range.end());
        self.get(path, &kind, |value| {
            value.as_f64().filter(|n| range.contains(n)).map(|n| n as f32)
        })
    }

    /// A whole number in `range`. One above `usize::MAX` is read as `usize::MAX`.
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

    /// A list of strings, which may be written as one string. If it is absent, it is empty.
    pub fn strings(self, path: &str) -> Result<Vec<String>> {
        let strings = self.get(path, "a string or a list of strings", |value| {
            let all = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            all.iter().map(|item| item.as_str().map(str::to_owned)).collect()
        })?;
        Ok(strings.unwrap_or_default())
    }

    /// Refuses fields that would change the answer and are not implemented. Each name comes with
    /// the value at which it does nothing, and that value is accepted.
    pub fn refuse_unsupported(self, neutrals: &[(&str, Value)]) -> Result<()> {
        let is_set = |(key, neutral): &&(&str, Value)| match (&self.0[key], neutral.as_f64()) {
            (Value::Null, _) => false,
            (value, Some(neutral)) => value.as_f64() != Some(neutral),
            (value, None) => value != neutral,
        };
        let refusal =
            |(key, _): &(&str, Value)| Err(unsupported(*key, "this route does not support it"));
        neutrals.iter().find(is_set).map_or(Ok(()), refusal)
    }
}

/// Moves `chat_template_kwargs` out of a request, in a protocol whose prompts always lead to a reply.
pub(super) fn take_template_variables(json: &mut Value) -> Result<Value> {
    let is_true = |value: &Value| value.as_bool().filter(|&is_true| is_true);
    let path = "chat_template_kwargs.add_generation_prompt";
    Fields(json).get(path, "true, since the model's reply follows", is_true)?;
    Ok(json["chat_template_kwargs"].take())
}
