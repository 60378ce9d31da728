//! Reads the fields of a request's objects, with errors that name them by their paths.

use serde_json::Value;

use super::invalid_field;
use crate::Result;

/// A JSON object in a request, with the path that errors name it by.
#[derive(Clone, Copy)]
pub(super) struct Object<'a, 'p> {
    pub json: &'a Value,
    pub path: &'p str,
}

impl<'a> Object<'a, '_> {
    /// Returns the path of the field `key`.
    pub fn child(self, key: &str) -> String {
        if self.path.is_empty() { key.to_owned() } else { format!("{}.{key}", self.path) }
    }

    /// Reads the field `key`, unless it is absent or null. `kind` says in an error what it must be.
    pub fn field<T>(
        self,
        key: &str,
        kind: &str,
        read: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        match &self.json[key] {
            Value::Null => Ok(None),
            value => match read(value) {
                None => invalid_field(self.child(key), format!("must be {kind}")),
                found => Ok(found),
            },
        }
    }

    pub fn switch(self, key: &str) -> Result<Option<bool>> {
        self.field(key, "true or false", Value::as_bool)
    }

    /// Reads each object of the list `key`. Nulls in the list are passed over.
    pub fn objects<T>(
        self,
        key: &str,
        read: impl Fn(Object<'a, '_>) -> Result<T>,
    ) -> Result<Vec<T>> {
        let items = self.field(key, "a list", Value::as_array)?.into_iter().flatten().enumerate();
        let one =
            |(number, item): (usize, &'a Value)| match format!("{}[{number}]", self.child(key)) {
                path if item.is_object() => read(Object { json: item, path: &path }),
                path => invalid_field(path, "must be an object"),
            };
        items.filter(|(_, item)| !item.is_null()).map(one).collect()
    }

    /// Returns the list `tools`, unless it is absent or empty.
    pub fn tools(self) -> Result<Option<&'a Value>> {
        let tools = self.field("tools", "a list", Value::as_array)?;
        match tools.into_iter().flatten().position(|tool| !tool.is_object()) {
            Some(at) => {
                invalid_field(format!("{}[{at}]", self.child("tools")), "must be an object")
            }
            None => Ok(tools.filter(|tools| !tools.is_empty()).map(|_| &self.json["tools"])),
        }
    }
}

/// Returns a string that is not empty. Any other value counts as absent.
pub(super) fn text(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| !text.is_empty())
}

/// Returns an id of any JSON type as a string.
pub(super) fn id(value: &Value) -> Option<String> {
    (!value.is_null()).then(|| value.as_str().map_or_else(|| value.to_string(), str::to_owned))
}
