//! Combining two schemas that apply to the same value, which is where choices multiply.

use std::collections::BTreeMap;

use super::Outline;
use super::shape::{Array, Kind, Object, Shape};
use crate::grammar::budget::Result;

/// The cost of one step, even if it leaves nothing behind.
const STEP_BYTES: u64 = 32;

impl<'a> Outline<'a, '_> {
    pub(super) fn intersect(&mut self, a: &Shape<'a>, b: &Shape<'a>) -> Result<Shape<'a>> {
        self.budget.spend(STEP_BYTES)?;
        match (&*a.kind, &*b.kind) {
            // llguidance copies the definition before it sees that nothing can be left of it.
            (Kind::Never, Kind::Reference(_)) => self.merge(b, a),
            (Kind::Any, _) | (_, Kind::Never) => Ok(b.clone()),
            (_, Kind::Any) | (Kind::Never, _) => Ok(a.clone()),
            _ => self.deeper(|outline| outline.merge(a, b)),
        }
    }

    /// Narrows `shape` by a choice as it is written. Each option costs a copy, even an impossible one.
    pub(super) fn with_choice(
        &mut self,
        shape: &Shape<'a>,
        options: Vec<Shape<'a>>,
        is_exclusive: bool,
    ) -> Result<Shape<'a>> {
        let mut each = Vec::new();
        for option in &options {
            let copy = if options.len() == 1 { shape.clone() } else { shape.copy(self.budget)? };
            each.push(self.intersect(option, &copy)?);
        }
        Shape::choice(each, is_exclusive, self.budget)
    }

    /// Narrows `shape` by one of `candidates`, which a property's name selects by patterns. Since the
    /// name is not matched here, the result allows each of them.
    pub(super) fn with_one_of<'s>(
        &mut self,
        shape: &Shape<'a>,
        candidates: impl Iterator<Item = &'s Shape<'a>>,
    ) -> Result<Shape<'a>>
    where
        'a: 's,
    {
        let mut results = Vec::new();
        for candidate in candidates {
            let candidate = candidate.copy(self.budget)?;
            let shape = if results.is_empty() { shape.clone() } else { shape.copy(self.budget)? };
            results.push(self.intersect(&shape, &candidate)?);
        }
        // An exclusive choice keeps its other options when one of them allows anything.
        Shape::choice(results, true, self.budget)
    }

    fn merge(&mut self, a: &Shape<'a>, b: &Shape<'a>) -> Result<Shape<'a>> {
        let kind = match (&*a.kind, &*b.kind) {
            (Kind::Reference(number), _) => {
                let Some(target) = &self.definitions[*number] else {
                    return Err("a `$ref` to a schema that contains it cannot be combined with other keywords".into());
                };
                let target = target.copy(self.budget)?;
                return self.intersect(&target, b);
            }
            (_, Kind::Reference(_)) => return self.merge(b, a),
            (Kind::Choice { options, is_exclusive }, _) => {
                return self.with_choice(b, options.clone(), *is_exclusive);
            }
            (_, Kind::Choice { .. }) => return self.merge(b, a),
            (Kind::Scalar(a), Kind::Scalar(b)) if a.of == b.of => Kind::Scalar(a.and(*b)),
            (Kind::Array(a), Kind::Array(b)) => Kind::Array(self.merge_arrays(a, b)?),
            (Kind::Object(a), Kind::Object(b)) => Kind::Object(self.merge_objects(a, b)?),
            _ => return Ok(Shape::never()),
        };
        Shape::new(kind, self.budget)
    }

    fn merge_arrays(&mut self, a: &Array<'a>, b: &Array<'a>) -> Result<Array<'a>> {
        let mut prefix = Vec::new();
        for place in 0..a.prefix.len().max(b.prefix.len()) {
            let [a, b] = [a, b].map(|array| match array.prefix.get(place) {
                Some(item) => Ok(item.clone()),
                None => array.items.copy(self.budget),
            });
            prefix.push(self.intersect(&a?, &b?)?);
        }
        let items = self.intersect(&a.items, &b.items)?;
        Ok(Array { prefix, items, count: a.count.and(b.count) })
    }

    fn merge_objects(&mut self, a: &Object<'a>, b: &Object<'a>) -> Result<Object<'a>> {
        let (mut properties, mut patterns) = (BTreeMap::new(), Vec::new());
        for (own, other) in [(a, b), (b, a)] {
            for (&name, shape) in &own.properties {
                if properties.contains_key(name) {
                    continue;
                }
                let merged = match other.properties.get(name) {
                    Some(same) => self.with_one_of(shape, std::iter::once(same))?,
                    None => self.with_one_of(shape, other.unlisted())?,
                };
                properties.insert(name, merged);
            }
            for (names, shape) in &own.patterns {
                patterns.push((*names, self.with_one_of(shape, other.unlisted())?));
            }
        }
        Ok(Object {
            properties,
            required: &a.required | &b.required,
            patterns,
            additional: self.intersect(&a.additional, &b.additional)?,
            count: a.count.and(b.count),
        })
    }
}
