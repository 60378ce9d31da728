//! Measuring a JSON schema before llguidance compiles it.
//!
//! A short schema can be costly: references nest it deeper than its text, and keywords that apply
//! together multiply their choices. So its outline is built in the same steps that llguidance takes,
//! and each step is paid for from the budget.

mod cost;
mod intersect;
mod read;
mod shape;

use std::collections::HashMap;

use referencing::{Draft, Registry};
use serde_json::Value;

use self::shape::Shape;
use super::budget::{Budget, Result};
use super::lark::Findings;
use super::pattern::Pattern;

/// The most levels of arrays and objects in a schema's own text.
pub(super) const MAX_NESTING: usize = 127;
/// The most schemas inside one another, where a `$ref` leads one level down the first time that its
/// target is met.
const MAX_DEPTH: usize = 256;
/// The compiler's stack for one level.
const LEVEL_BYTES: u64 = 8 << 10;
/// Each schema has its own registry, and its own terminals for punctuation.
const FIXED_BYTES: u64 = 12 << 10;
/// llguidance's address for a schema that has no `$id`.
const ROOT_URI: &str = "json-schema:///";

/// The state of reading one schema.
struct Outline<'a, 'b> {
    budget: &'b mut Budget,
    /// The number of each definition, by its address.
    numbers: HashMap<String, usize>,
    /// A definition has no shape while it is being read.
    definitions: Vec<Option<Shape<'a>>>,
    depth: usize,
    deepest: usize,
    is_recursive: bool,
}

impl Outline<'_, '_> {
    /// Runs `work` one level further down.
    fn deeper<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.depth == MAX_DEPTH {
            return Err(format!(
                "the schema is nested over the limit of {MAX_DEPTH} levels, once each `$ref` is followed"
            ));
        } else if self.depth == self.deepest {
            self.deepest += 1;
            self.budget.spend(LEVEL_BYTES)?;
        }
        self.depth += 1;
        let result = work(self);
        self.depth -= 1;
        result
    }
}

/// Charges the cost of compiling `schema` to `budget`.
pub(super) fn check(mut schema: Value, budget: &mut Budget) -> Result<Findings> {
    budget.spend(FIXED_BYTES)?;
    // These are llguidance's options, which it takes out of the schema.
    let options = schema.as_object_mut().and_then(|keywords| keywords.shift_remove("x-guidance"));
    let options = options.unwrap_or_default();
    for key in ["item_separator", "key_separator", "whitespace_pattern"] {
        let pattern = options[key].as_str().unwrap_or_default();
        Pattern::measure(pattern, budget)?;
    }
    let resource = draft_of(&schema, Draft::Draft202012).create_resource(schema);
    let address = resource.id().unwrap_or(ROOT_URI).to_owned();
    let registry = Registry::try_new(&address, resource).map_err(unresolved)?;
    let resolver = registry.try_resolver(&address).map_err(unresolved)?;
    let (root, _, draft) = resolver.lookup(&address).map_err(unresolved)?.into_inner();

    let mut outline = Outline {
        budget,
        numbers: HashMap::new(),
        definitions: Vec::new(),
        depth: 0,
        deepest: 0,
        is_recursive: false,
    };
    let root = outline.schema(root, &read::Scope { resolver, draft })?;
    outline.finish(&root)
}

fn draft_of(schema: &Value, outer: Draft) -> Draft {
    outer.detect(schema).unwrap_or(Draft::Draft202012)
}

fn unresolved(cause: referencing::Error) -> String {
    format!("a reference in the schema cannot be resolved: {cause}")
}
