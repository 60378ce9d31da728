//! The cost of the grammar for a finished outline, and the length of what it can force.

use super::shape::{Count, Kind, Object, Scalar, Shape};
use super::{MAX_DEPTH, Outline};
use crate::grammar::budget::{Budget, Result};
use crate::grammar::lark::Findings;

/// The most properties of one object. The time for each token grows with the square of their number.
const MAX_PROPERTIES: usize = 1024;
/// One symbol of the grammar with its rule, in each form that it takes while it is compiled.
const SYMBOL_BYTES: u64 = 1100;
/// One byte of a property's name, in its own terminal and in the one for all other names.
const NAME_BYTES: u64 = 24;
/// One way in which a character matches all the patterns of a string.
const OVERLAP_BYTES: u64 = 256;
/// The symbols for a value of any type, which a schema has once if it needs them.
const ANY_SYMBOLS: u64 = 32;
/// The most bytes that may be forced at once.
const MAX_FORCED: u64 = 256 << 10;
/// How often the shortest values of definitions are refined. Those that come later than their users
/// need more than one round.
const ROUNDS: usize = 16;

impl<'a> Outline<'a, '_> {
    pub(super) fn finish(self, root: &Shape<'a>) -> Result<Findings> {
        let definitions: Vec<_> = self.definitions.iter().flatten().collect();
        let mut cost = Cost { budget: self.budget, any_symbols: ANY_SYMBOLS };
        for shape in definitions.iter().copied().chain([root]) {
            cost.pay(shape)?;
        }
        // These start too high and fall with each round, so stopping early is safe.
        let mut lengths = Lengths { definitions: vec![u64::MAX; definitions.len()], longest: 0 };
        let is_settled = (0..ROUNDS).any(|_| !lengths.refine(&definitions));
        if lengths.shortest(root) == u64::MAX && is_settled {
            return Err("the schema allows no value of finite length".into());
        }
        // When a value ends, the rest of each value around it may be forced too.
        let levels = if self.is_recursive { MAX_DEPTH } else { self.deepest };
        Ok(Findings { can_force: lengths.longest.saturating_mul(levels as u64) <= MAX_FORCED })
    }
}

struct Cost<'b> {
    budget: &'b mut Budget,
    /// The symbols for a value of any type. This becomes 0 once they have been paid for.
    any_symbols: u64,
}

impl Cost<'_> {
    fn symbols(&mut self, count: u64) -> Result<()> {
        self.budget.spend(SYMBOL_BYTES * count)
    }

    fn pay(&mut self, shape: &Shape) -> Result<()> {
        match &*shape.kind {
            Kind::Never | Kind::Reference(_) => Ok(()),
            Kind::Any => {
                let count = std::mem::take(&mut self.any_symbols);
                self.symbols(count)
            }
            Kind::Scalar(scalar) => self.scalar(scalar),
            Kind::Choice { options, .. } => {
                self.symbols(2)?;
                options.iter().try_for_each(|option| self.pay(option))
            }
            Kind::Array(array) => {
                self.symbols(6 + 3 * array.prefix.len() as u64 + counting_symbols(array.count))?;
                array.prefix.iter().chain([&array.items]).try_for_each(|item| self.pay(item))
            }
            Kind::Object(object) => self.object(object),
        }
    }

    fn scalar(&mut self, scalar: &Scalar) -> Result<()> {
        self.budget.spend(scalar.lexer_bytes)?;
        self.budget.spend((scalar.overlaps - 1).saturating_mul(OVERLAP_BYTES))
    }

    fn object(&mut self, object: &Object) -> Result<()> {
        let names = Vec::from_iter(object.properties.keys().copied().chain(object.only_required()));
        if names.len() > MAX_PROPERTIES {
            let count = names.len();
            return Err(format!(
                "an object has {count} properties, which is over the limit of {MAX_PROPERTIES}"
            ));
        }
        let (all, optional) = (names.len() as u64, (names.len() - object.required.len()) as u64);
        let is_closed = matches!(*object.additional.kind, Kind::Never);
        // A bound on their number may need a sequence for each optional property.
        let is_counted = object.count.least > 0 || object.count.most.is_some();
        let sequences = if is_counted && is_closed { 1 + optional } else { 1 };
        self.symbols(sequences * (1 + all + 4 * optional))?;
        self.symbols(3 * all + if is_closed { 0 } else { 6 } + counting_symbols(object.count))?;
        let name_bytes: u64 = names.iter().map(|name| name.len() as u64).sum();
        self.budget.spend(NAME_BYTES * name_bytes + sequences * all * all)?;

        object.properties.values().try_for_each(|shape| self.pay(shape))?;
        object.patterns.iter().try_for_each(|(names, _)| self.scalar(names))?;
        // The schema of unlisted properties is compiled again for each required one.
        for _ in 0..=object.only_required().count() {
            object.unlisted().try_for_each(|shape| self.pay(shape))?;
        }
        Ok(())
    }
}

/// A repetition is built by doubling, so it has a few symbols for each bit of its bounds.
fn counting_symbols(count: Count) -> u64 {
    let bits = |number: u64| u64::from(number.checked_ilog2().unwrap_or(0));
    bits(count.least) + 8 * bits(count.most.unwrap_or(0))
}

/// The lengths of shortest values. No more can be forced within a value than its shortest form has.
struct Lengths {
    definitions: Vec<u64>,
    /// The greatest of them among all parts of the schema.
    longest: u64,
}

impl Lengths {
    /// Measures each definition again, and says whether any has changed.
    fn refine(&mut self, definitions: &[&Shape]) -> bool {
        let before = self.definitions.clone();
        self.longest = 0;
        for (number, shape) in definitions.iter().enumerate().rev() {
            self.definitions[number] = self.shortest(shape);
        }
        self.definitions != before
    }

    fn shortest(&mut self, shape: &Shape) -> u64 {
        let length = match &*shape.kind {
            Kind::Any | Kind::Never => 1,
            Kind::Reference(number) => self.definitions[*number],
            Kind::Scalar(scalar) => scalar.shortest,
            Kind::Choice { options, .. } => {
                options.iter().map(|option| self.shortest(option)).min().unwrap_or(1)
            }
            Kind::Array(array) => {
                let mut total = 2_u64;
                for (place, item) in (0..).zip(&array.prefix) {
                    let item = self.shortest(item).saturating_add(2);
                    total = total.saturating_add(if place < array.count.least { item } else { 0 });
                }
                let more = array.count.least.saturating_sub(array.prefix.len() as u64);
                let item = self.shortest(&array.items).saturating_add(2);
                total.saturating_add(more.saturating_mul(item))
            }
            Kind::Object(object) => self.shortest_object(object),
        };
        self.longest = self.longest.max(length);
        length
    }

    fn shortest_object(&mut self, object: &Object) -> u64 {
        let member = |name: u64, value: u64| value.saturating_add(name).saturating_add(6);
        let (mut total, mut unlisted) = (2_u64, 0);
        for shape in object.unlisted() {
            unlisted = unlisted.max(self.shortest(shape));
        }
        for (name, shape) in &object.properties {
            let length = member(name.len() as u64, self.shortest(shape));
            total = total.saturating_add(if object.required.contains(name) { length } else { 0 });
        }
        for name in object.only_required() {
            total = total.saturating_add(member(name.len() as u64, unlisted));
        }
        let name = object.patterns.iter().map(|(names, _)| names.shortest).max().unwrap_or(0);
        let more = object.count.least.saturating_sub(object.required.len() as u64);
        total.saturating_add(more.saturating_mul(member(name, unlisted)))
    }
}
