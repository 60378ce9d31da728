//! From a schema's keywords to its outline. Malformed keywords are left to llguidance to refuse.

use std::collections::BTreeMap;

use llguidance::regex_to_lark;
use referencing::{Draft, Resolver};
use serde_json::{Map, Value};

use super::shape::{Array, Count, Kind, Object, Scalar, Shape, Type};
use super::{Outline, draft_of, unresolved};
use crate::grammar::budget::Result;
use crate::grammar::pattern::Pattern;

const TYPES: [&str; 6] = ["null", "boolean", "number", "string", "array", "object"];
/// The keywords that apply other schemas to the same value.
const APPLICATORS: [&str; 6] = ["const", "enum", "allOf", "anyOf", "oneOf", "$ref"];
/// The keywords that never constrain a value.
const ANNOTATIONS: [&str; 15] = [
    "$anchor",
    "$comment",
    "$defs",
    "$id",
    "$schema",
    "contentEncoding",
    "contentMediaType",
    "default",
    "definitions",
    "description",
    "examples",
    "id",
    "readOnly",
    "title",
    "writeOnly",
];
/// The cost of proving that some string matches a pattern or a format.
const PATTERN_BYTES: u64 = 8 << 10;
/// The cost of one byte of a constant string.
const CONSTANT_BYTES: u64 = 16;
/// The pattern for a bound on a number grows with the square of its digits, by this much.
const DIGIT_BYTES: u64 = 96;

/// What a reference is resolved against.
pub(super) struct Scope<'a> {
    pub resolver: Resolver<'a>,
    pub draft: Draft,
}

/// Keywords that follow one another with no applicator between, which llguidance reads as one schema.
type Group<'a> = BTreeMap<&'a str, &'a Value>;

fn list(value: Option<&Value>) -> &[Value] {
    value.and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

fn members(value: Option<&Value>) -> impl Iterator<Item = (&str, &Value)> {
    value.and_then(Value::as_object).into_iter().flatten().map(|(key, value)| (&**key, value))
}

fn count(group: &Group, least: &str, most: &str) -> Count {
    let get = |key| group.get(key).and_then(|value| value.as_u64());
    Count { least: get(least).unwrap_or(0), most: get(most) }
}

fn number<'v>(bounds: impl IntoIterator<Item = &'v Value>) -> Scalar {
    let digits = bounds.into_iter().filter_map(Value::as_f64).map(|n| n.to_string().len() as u64);
    let lexer_bytes = digits.map(|digits| DIGIT_BYTES * digits * digits).sum();
    Scalar { lexer_bytes, ..Scalar::plain(Type::Number) }
}

impl<'a> Outline<'a, '_> {
    pub(super) fn schema(&mut self, schema: &'a Value, outer: &Scope<'a>) -> Result<Shape<'a>> {
        let Some(keywords) = schema.as_object() else {
            return Ok(if *schema == false { Shape::never() } else { Shape::any() });
        };
        let draft = draft_of(schema, outer.draft);
        let resource = draft.create_resource_ref(schema);
        let resolver = outer.resolver.in_subresource(resource).map_err(unresolved)?;
        // Relative addresses add up, and each distinct one is kept.
        let address = resource.id().map_or(0, |_| resolver.base_uri().as_str().len());
        self.budget.spend((4 * address + 16 * keywords.len()) as u64)?;
        self.deeper(|outline| outline.keywords(keywords, &Scope { resolver, draft }))
    }

    fn keywords(&mut self, all: &'a Map<String, Value>, scope: &Scope<'a>) -> Result<Shape<'a>> {
        let is_ignored =
            |key: &str| ANNOTATIONS.contains(&key) || !scope.draft.is_known_keyword(key);
        let (mut shape, mut group) = (Shape::any(), Group::new());
        if all.keys().all(|key| is_ignored(key)) {
            return Ok(shape);
        }
        for (key, value) in all.iter().filter(|(key, _)| !ANNOTATIONS.contains(&key.as_str())) {
            if APPLICATORS.contains(&key.as_str()) {
                shape = self.with_group(shape, std::mem::take(&mut group), all, scope)?;
                shape = self.apply(shape, key, value, scope)?;
            } else {
                group.insert(key, value);
            }
        }
        self.with_group(shape, group, all, scope)
    }

    fn apply(
        &mut self,
        shape: Shape<'a>,
        key: &str,
        value: &'a Value,
        scope: &Scope<'a>,
    ) -> Result<Shape<'a>> {
        let mut parts = list(Some(value)).iter();
        let other = match key {
            "const" => self.constant(value)?,
            "enum" => {
                let options = parts.map(|value| self.constant(value)).collect::<Result<_>>()?;
                return self.with_choice(&shape, options, false);
            }
            "allOf" => {
                return parts.try_fold(shape, |shape, part| {
                    let part = self.schema(part, scope)?;
                    self.intersect(&shape, &part)
                });
            }
            "$ref" => self.reference(value.as_str().unwrap_or("#"), scope)?,
            _ => {
                let options = parts.map(|part| self.schema(part, scope)).collect::<Result<_>>()?;
                return self.with_choice(&shape, options, key == "oneOf");
            }
        };
        self.intersect(&shape, &other)
    }

    /// Reads the target of a reference, unless it has been met before.
    fn reference(&mut self, reference: &str, scope: &Scope<'a>) -> Result<Shape<'a>> {
        let base = scope.resolver.base_uri();
        self.budget.spend(8 * (base.as_str().len() + reference.len()) as u64)?;
        let address = scope.resolver.resolve_against(&base.borrow(), reference);
        let address = address.map_err(unresolved)?.normalize().into_string();
        let number = match self.numbers.get(&address) {
            Some(&number) => {
                self.is_recursive |= self.definitions[number].is_none();
                number
            }
            None => {
                let target = scope.resolver.lookup(&address).map_err(unresolved)?.contents();
                let number = self.definitions.len();
                self.numbers.insert(address, number);
                self.definitions.push(None);
                self.definitions[number] = Some(self.schema(target, scope)?);
                number
            }
        };
        Shape::new(Kind::Reference(number), self.budget)
    }

    fn constant(&mut self, value: &'a Value) -> Result<Shape<'a>> {
        let kind = match value {
            Value::Null => Kind::Scalar(Scalar::plain(Type::Null)),
            Value::Bool(_) => Kind::Scalar(Scalar::plain(Type::Boolean)),
            Value::Number(n) => {
                let digits = n.as_f64().unwrap_or(0.0).to_string().len() as u64;
                let lexer_bytes = DIGIT_BYTES * digits;
                Kind::Scalar(Scalar {
                    lexer_bytes,
                    shortest: digits,
                    ..Scalar::plain(Type::Number)
                })
            }
            Value::String(text) => {
                let len = text.len() as u64;
                Kind::Scalar(Scalar {
                    text_bytes: len,
                    lexer_bytes: CONSTANT_BYTES * len,
                    shortest: len + 2,
                    ..Scalar::plain(Type::String)
                })
            }
            Value::Array(items) => Kind::Array(Array {
                prefix: items.iter().map(|item| self.constant(item)).collect::<Result<_>>()?,
                items: Shape::never(),
                count: Count { least: items.len() as u64, most: None },
            }),
            Value::Object(all) => {
                let each = all.iter().map(|(key, value)| Ok((&**key, self.constant(value)?)));
                Kind::Object(Object {
                    properties: each.collect::<Result<_>>()?,
                    required: all.keys().map(String::as_str).collect(),
                    patterns: Vec::new(),
                    additional: Shape::never(),
                    count: Count::default(),
                })
            }
        };
        Shape::new(kind, self.budget)
    }

    /// Narrows `shape` by a group of keywords, which is a part of `all`, the keywords of one schema.
    fn with_group(
        &mut self,
        shape: Shape<'a>,
        group: Group<'a>,
        all: &'a Map<String, Value>,
        scope: &Scope<'a>,
    ) -> Result<Shape<'a>> {
        if group.is_empty() {
            return Ok(shape);
        }
        let types = match all.get("type") {
            Some(Value::String(name)) => vec![name.as_str()],
            Some(Value::Array(names)) => names.iter().filter_map(Value::as_str).collect(),
            _ => TYPES.to_vec(),
        };
        let mut options = Vec::new();
        for name in types {
            let kind = match name {
                "null" => Kind::Scalar(Scalar::plain(Type::Null)),
                "boolean" => Kind::Scalar(Scalar::plain(Type::Boolean)),
                "string" => Kind::Scalar(self.string(&group)?),
                "array" => Kind::Array(self.array(&group, all, scope)?),
                "object" => Kind::Object(self.object(&group, all, scope)?),
                _ => {
                    let bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"];
                    Kind::Scalar(number(bounds.iter().filter_map(|key| group.get(key).copied())))
                }
            };
            options.push(Shape::new(kind, self.budget)?);
        }
        self.with_choice(&shape, options, false)
    }

    fn string(&mut self, group: &Group) -> Result<Scalar> {
        let length = count(group, "minLength", "maxLength");
        let mut string = Scalar { shortest: length.least.max(1), ..Scalar::plain(Type::String) };
        if let Some(source) = group.get("pattern").and_then(|pattern| pattern.as_str()) {
            string = string.and(self.pattern(source)?);
        }
        if group.contains_key("format") {
            let format = Scalar::plain(Type::String);
            string = string.and(Scalar { lexer_bytes: PATTERN_BYTES, overlaps: 2, ..format });
        }
        Ok(string)
    }

    fn pattern(&mut self, source: &str) -> Result<Scalar> {
        let pattern = Pattern::measure(&regex_to_lark(source, "dw"), self.budget)?;
        Ok(Scalar {
            of: Type::String,
            text_bytes: source.len() as u64,
            lexer_bytes: PATTERN_BYTES + pattern.bytes,
            overlaps: pattern.classes + 2,
            shortest: pattern.shortest,
        })
    }

    fn optional(&mut self, schema: Option<&'a Value>, scope: &Scope<'a>) -> Result<Shape<'a>> {
        schema.map_or(Ok(Shape::any()), |schema| self.schema(schema, scope))
    }

    fn array(
        &mut self,
        group: &Group<'a>,
        all: &'a Map<String, Value>,
        scope: &Scope<'a>,
    ) -> Result<Array<'a>> {
        let get = |key| group.get(key).copied();
        let has_old_form = scope.draft <= Draft::Draft201909 || get("additionalItems").is_some();
        let (prefix, items) = match get("items") {
            tuple @ Some(Value::Array(_)) => (tuple, get("additionalItems")),
            items if has_old_form => (None, items),
            items => (get("prefixItems"), items),
        };
        let prefix = list(prefix).iter().map(|item| self.schema(item, scope));
        let mut prefix = prefix.collect::<Result<Vec<_>>>()?;
        // `items` does not apply to the items that are listed in another group.
        if prefix.is_empty() && items.is_some() && !has_old_form {
            prefix.resize(list(all.get("prefixItems")).len(), Shape::any());
        }
        let items = self.optional(items, scope)?;
        Ok(Array { prefix, items, count: count(group, "minItems", "maxItems") })
    }

    fn object(
        &mut self,
        group: &Group<'a>,
        all: &'a Map<String, Value>,
        scope: &Scope<'a>,
    ) -> Result<Object<'a>> {
        let get = |key| group.get(key).copied();
        let (mut properties, mut patterns) = (BTreeMap::new(), Vec::new());
        // `additionalProperties` does not apply to the properties that are listed in another group.
        if get("additionalProperties").is_some() {
            properties.extend(members(all.get("properties")).map(|(name, _)| (name, Shape::any())));
        }
        for (name, schema) in members(get("properties")) {
            properties.insert(name, self.schema(schema, scope)?);
        }
        for (source, schema) in members(get("patternProperties")) {
            patterns.push((self.pattern(source)?, self.schema(schema, scope)?));
        }
        if !patterns.is_empty() {
            for shape in properties.values_mut() {
                *shape = self.with_one_of(
                    shape,
                    patterns.iter().map(|(_, shape)| shape).chain([&Shape::any()]),
                )?;
            }
        }
        Ok(Object {
            properties,
            required: list(get("required")).iter().filter_map(Value::as_str).collect(),
            patterns,
            additional: self.optional(get("additionalProperties"), scope)?,
            count: count(group, "minProperties", "maxProperties"),
        })
    }
}
