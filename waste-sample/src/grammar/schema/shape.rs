//! The outline of a JSON schema: as much of it as decides the cost of its grammar.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use crate::grammar::budget::{Budget, Result};

/// The memory for one schema in llguidance's own tree, apart from those inside it.
const NODE_BYTES: u64 = 320;
/// The cost of proving that two patterns of property names exclude each other.
const PATTERN_PAIR_BYTES: u64 = 16 << 10;
/// The cost of matching one byte of a property's name against one pattern.
const MATCH_BYTES: u64 = 64;

/// The outline of one schema. Outlines share their parts where llguidance would copy them, so each
/// records what such a copy costs.
#[derive(Clone)]
pub(super) struct Shape<'a> {
    pub kind: Rc<Kind<'a>>,
    pub copy_bytes: u64,
}

pub(super) enum Kind<'a> {
    Any,
    Never,
    Scalar(Scalar),
    Array(Array<'a>),
    Object(Object<'a>),
    /// `anyOf`, an `enum` or a list of types; or `oneOf`, which `is_exclusive`.
    Choice {
        options: Vec<Shape<'a>>,
        is_exclusive: bool,
    },
    /// The number of a definition.
    Reference(usize),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Type {
    Null,
    Boolean,
    Number,
    String,
}

#[derive(Clone, Copy)]
pub(super) struct Scalar {
    pub of: Type,
    /// The bytes of its constants and patterns.
    pub text_bytes: u64,
    /// The cost of compiling its constants, patterns and bounds.
    pub lexer_bytes: u64,
    /// In how many ways one character can match all of its patterns.
    pub overlaps: u64,
    /// The least length of its value.
    pub shortest: u64,
}

impl Scalar {
    pub fn plain(of: Type) -> Self {
        Self { of, text_bytes: 0, lexer_bytes: 0, overlaps: 1, shortest: 1 }
    }

    /// The scalar that meets the demands of both.
    pub fn and(self, other: Self) -> Self {
        Self {
            of: self.of,
            text_bytes: self.text_bytes.saturating_add(other.text_bytes),
            lexer_bytes: self.lexer_bytes.saturating_add(other.lexer_bytes),
            overlaps: self.overlaps.saturating_mul(other.overlaps),
            shortest: self.shortest.max(other.shortest),
        }
    }
}

pub(super) struct Array<'a> {
    pub prefix: Vec<Shape<'a>>,
    pub items: Shape<'a>,
    pub count: Count,
}

pub(super) struct Object<'a> {
    pub properties: BTreeMap<&'a str, Shape<'a>>,
    pub required: BTreeSet<&'a str>,
    /// For each of `patternProperties`, the names that it allows and their schema.
    pub patterns: Vec<(Scalar, Shape<'a>)>,
    pub additional: Shape<'a>,
    pub count: Count,
}

impl<'a> Object<'a> {
    /// The schemas that may apply to a property that is not listed.
    pub fn unlisted(&self) -> impl Iterator<Item = &Shape<'a>> {
        self.patterns.iter().map(|(_, shape)| shape).chain([&self.additional])
    }

    /// The names that are required and not listed.
    pub fn only_required(&self) -> impl Iterator<Item = &'a str> {
        self.required.iter().copied().filter(|name| !self.properties.contains_key(name))
    }
}

/// The bounds on the number of items or properties.
#[derive(Clone, Copy, Default)]
pub(super) struct Count {
    pub least: u64,
    pub most: Option<u64>,
}

impl Count {
    pub fn and(self, other: Self) -> Self {
        let most = self.most.into_iter().chain(other.most).min();
        Self { least: self.least.max(other.least), most }
    }
}

impl<'a> Shape<'a> {
    pub fn any() -> Self {
        Self { kind: Kind::Any.into(), copy_bytes: 0 }
    }

    pub fn never() -> Self {
        Self { kind: Kind::Never.into(), copy_bytes: NODE_BYTES }
    }

    /// Pays for one node. Those inside it have been paid for.
    pub fn new(kind: Kind<'a>, budget: &mut Budget) -> Result<Self> {
        fn total<'s, 'a: 's>(shapes: impl IntoIterator<Item = &'s Shape<'a>>) -> u64 {
            shapes.into_iter().map(|shape| shape.copy_bytes.max(NODE_BYTES)).sum()
        }
        let (own, inner) = match &kind {
            Kind::Any | Kind::Never | Kind::Reference(_) => (0, 0),
            Kind::Scalar(scalar) => (scalar.text_bytes, 0),
            Kind::Array(array) => {
                (16 * array.prefix.len() as u64, total(&array.prefix) + array.items.copy_bytes)
            }
            Kind::Object(object) => {
                let names = object.properties.keys().chain(&object.required);
                let names: u64 = names.map(|name| 48 + name.len() as u64).sum();
                let count = object.patterns.len() as u64;
                let patterns = object.patterns.iter().map(|(names, _)| names.lexer_bytes);
                let pairs = PATTERN_PAIR_BYTES * count * count.saturating_sub(1) / 2;
                budget.spend(pairs + patterns.sum::<u64>() + count * names * MATCH_BYTES / 8)?;
                (names, total(object.properties.values().chain(object.unlisted())))
            }
            Kind::Choice { options, is_exclusive } => {
                let inner = total(options);
                // Each part of an option of `oneOf` is compared with each part of the others.
                let nodes = if *is_exclusive { inner / NODE_BYTES } else { 0 };
                budget.spend(nodes.saturating_mul(nodes) / 16)?;
                (16 * options.len() as u64, inner)
            }
        };
        budget.spend(NODE_BYTES + own)?;
        Ok(Self { kind: kind.into(), copy_bytes: NODE_BYTES + own + inner })
    }

    /// A choice without impossible options, and with nested choices of the same kind written out.
    pub fn choice(given: Vec<Self>, is_exclusive: bool, budget: &mut Budget) -> Result<Self> {
        let mut options = Vec::new();
        for option in given {
            match &*option.kind {
                Kind::Never => {}
                Kind::Any if !is_exclusive => return Ok(option),
                Kind::Choice { options: inner, is_exclusive: same } if *same == is_exclusive => {
                    options.extend_from_slice(inner);
                }
                _ => options.push(option),
            }
        }
        match options.len() {
            0 | 1 => Ok(options.pop().unwrap_or_else(Self::never)),
            _ => Self::new(Kind::Choice { options, is_exclusive }, budget),
        }
    }

    /// Pays for a copy.
    pub fn copy(&self, budget: &mut Budget) -> Result<Self> {
        budget.spend(self.copy_bytes).map(|()| self.clone())
    }
}
