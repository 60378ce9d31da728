//! Typed, bounded access to a JSON object, with errors that name the field.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde_json::{Map, Value};

use crate::FieldError;

pub(crate) type Result<T> = std::result::Result<T, FieldError>;

/// The largest value of a dimension in a config.
pub(crate) const MAX_DIM: usize = 1 << 20;

/// A JSON object in which `null` counts as absent.
pub(crate) struct Fields<'a> {
    map: &'a Map<String, Value>,
    path: String,
}

impl<'a> Fields<'a> {
    /// `path` is where the object sits in its file; empty at the top.
    pub fn new(value: &'a Value, path: impl Into<String>) -> Result<Self> {
        let path = path.into();
        match value {
            Value::Object(map) => Ok(Self { map, path }),
            _ => {
                let field = if path.is_empty() { "(top level)" } else { &path };
                Err(FieldError::invalid(field, format!("must be an object, not {}", brief(value))))
            }
        }
    }

    pub fn map(&self) -> &'a Map<String, Value> {
        self.map
    }

    /// The path of `key` in its file, for a message.
    pub fn name(&self, key: &str) -> String {
        if self.path.is_empty() { key.to_owned() } else { format!("{}.{key}", self.path) }
    }

    pub fn get(&self, key: &str) -> Option<&'a Value> {
        self.map.get(key).filter(|value| !value.is_null())
    }

    /// `key`, unless only its other spelling is present.
    pub fn either<'k>(&self, key: &'k str, alias: &'k str) -> &'k str {
        if self.get(key).is_none() && self.get(alias).is_some() { alias } else { key }
    }

    /// The error for a value that no model can have.
    pub fn invalid(&self, key: &str, reason: impl Display) -> FieldError {
        FieldError::invalid(self.name(key), reason)
    }

    /// The error for a value that is sound but not implemented.
    pub fn unsupported(&self, key: &str) -> FieldError {
        let value = self.get(key).map_or("absent".to_owned(), brief);
        FieldError::Unsupported { field: self.name(key), value }
    }

    pub fn required<T>(&self, key: &str, value: Option<T>) -> Result<T> {
        value.ok_or_else(|| FieldError::Missing { field: self.name(key) })
    }

    fn typed<T>(
        &self,
        key: &str,
        wanted: impl Display,
        read: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(value) = self.get(key) else { return Ok(None) };
        let fault = || self.invalid(key, format!("must be {wanted}, not {}", brief(value)));
        read(value).map(Some).ok_or_else(fault)
    }

    pub fn object(&self, key: &str) -> Result<Option<Self>> {
        self.get(key).map(|value| Self::new(value, self.name(key))).transpose()
    }

    pub fn array(&self, key: &str) -> Result<Option<&'a Vec<Value>>> {
        self.typed(key, "a list", Value::as_array)
    }

    pub fn text(&self, key: &str) -> Result<Option<&'a str>> {
        self.typed(key, "a string", Value::as_str)
    }

    pub fn flag(&self, key: &str, default: bool) -> Result<bool> {
        Ok(self.typed(key, "true or false", Value::as_bool)?.unwrap_or(default))
    }

    pub fn number(&self, key: &str) -> Result<Option<f32>> {
        self.typed(key, "a finite number", |v| Some(v.as_f64()? as f32).filter(|x| x.is_finite()))
    }

    pub fn positive(&self, key: &str) -> Result<Option<f32>> {
        let read = |v: &Value| Some(v.as_f64()? as f32).filter(|x| x.is_normal() && *x > 0.0);
        self.typed(key, "a positive number", read)
    }

    pub fn int(&self, key: &str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
        let wanted = format_args!("an integer from {} to {}", range.start(), range.end());
        self.typed(key, wanted, |value| int_in(value, &range))
    }

    pub fn crc(&self, key: &str) -> Result<Option<u32>> {
        Ok(self.int(key, 0..=u32::MAX as usize)?.map(|crc| crc as u32))
    }

    pub fn required_int(&self, key: &str, range: RangeInclusive<usize>) -> Result<usize> {
        self.required(key, self.int(key, range)?)
    }

    /// A list of integers; a lone integer is a list of one.
    pub fn ints(&self, key: &str, range: RangeInclusive<usize>) -> Result<Option<Vec<usize>>> {
        let wanted = format_args!("integers from {} to {}", range.start(), range.end());
        self.typed(key, wanted, |value| match value {
            Value::Array(items) => items.iter().map(|item| int_in(item, &range)).collect(),
            _ => Some(vec![int_in(value, &range)?]),
        })
    }

    /// A dimension that must be present, from 1 to [`MAX_DIM`].
    pub fn dim(&self, key: &str) -> Result<usize> {
        self.required_int(key, 1..=MAX_DIM)
    }

    /// A dimension of a part that a model may lack, which absence or 0 says.
    pub fn optional_dim(&self, key: &str) -> Result<Option<usize>> {
        Ok(self.int(key, 0..=MAX_DIM)?.filter(|&n| n > 0))
    }

    /// Refuses `key` if it is present with any other value than the `only` one that is implemented.
    pub fn require(&self, key: &str, only: impl Into<Value>) -> Result<()> {
        match self.get(key) {
            Some(value) if *value != only.into() => Err(self.unsupported(key)),
            _ => Ok(()),
        }
    }

    /// Refuses each of `keys` that is present and is neither false nor 0.
    pub fn refuse(&self, keys: &[&str]) -> Result<()> {
        let on = |key: &&&str| self.get(key).is_some_and(|v| v != false && v.as_f64() != Some(0.0));
        keys.iter().find(on).map_or(Ok(()), |key| Err(self.unsupported(key)))
    }
}

fn int_in(value: &Value, range: &RangeInclusive<usize>) -> Option<usize> {
    usize::try_from(value.as_u64()?).ok().filter(|n| range.contains(n))
}

/// A value short enough for a message.
fn brief(value: &Value) -> String {
    let text = value.to_string();
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}
