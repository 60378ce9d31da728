//! The cost of a regular expression.

use regex_syntax::ast::parse::Parser;
use regex_syntax::ast::{Ast, Flag, Flags, RepetitionKind, RepetitionRange};

use super::budget::{Budget, Result};

/// The lexer's work at one place grows with the cube of the optional parts that follow one another.
const MAX_OPTIONAL: u64 = 128;
/// The memory for one byte of an expression, as a syntax tree and then in the lexer.
const SOURCE_BYTES: u64 = 256;
/// The cost of a class that Unicode defines, such as `\p{L}`, which has hundreds of ranges.
const UNICODE_CLASS_BYTES: u64 = 64 << 10;
/// The cost of ignoring case in a class, which may visit each character of Unicode.
const FOLDED_CLASS_BYTES: u64 = 512 << 10;

/// What the lexer's work depends on, for a part of a terminal.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Extent {
    /// The characters in its longest alternative, with each repeated part counted once.
    pub length: u64,
    /// The characters in its shortest match.
    pub shortest: u64,
    /// The optional parts at its start.
    leading: u64,
    /// The optional parts at its end.
    trailing: u64,
}

impl Extent {
    pub fn text(length: u64) -> Self {
        Self { length, shortest: length, leading: 0, trailing: 0 }
    }

    pub fn sequence(parts: &[Self]) -> Result<Self> {
        parts.iter().try_fold(Self::default(), |first, next| {
            let run = first.trailing + next.leading;
            if run > MAX_OPTIONAL {
                return Err(format!(
                    "it is over the limit of {MAX_OPTIONAL} optional parts in a row"
                ));
            }
            Ok(Self {
                length: first.length.saturating_add(next.length),
                shortest: first.shortest.saturating_add(next.shortest),
                leading: if first.shortest == 0 { run } else { first.leading },
                trailing: if next.shortest == 0 { run } else { next.trailing },
            })
        })
    }

    pub fn choice(options: &[Self]) -> Self {
        let most = |field: fn(&Self) -> u64| options.iter().map(field).max().unwrap_or(0);
        let longest = Self {
            length: most(|option| option.length),
            shortest: options.iter().map(|option| option.shortest).min().unwrap_or(0),
            leading: most(|option| option.leading),
            trailing: most(|option| option.trailing),
        };
        longest.repeat(1)
    }

    /// The part repeated `least` times or more.
    pub fn repeat(self, least: u64) -> Self {
        let shortest = self.shortest.saturating_mul(least);
        let optional = u64::from(shortest == 0 && self.length > 0);
        let (leading, trailing) = (self.leading.max(optional), self.trailing.max(optional));
        Self { shortest, leading, trailing, ..self }
    }
}

/// A regular expression that has been measured.
#[derive(Clone, Copy, Default)]
pub(super) struct Pattern {
    /// The cost of compiling it once.
    pub bytes: u64,
    /// The characters in its shortest match.
    pub shortest: u64,
    /// Its classes of characters. They may overlap, so they multiply with those of another pattern
    /// for the same string.
    pub classes: u64,
}

impl Pattern {
    /// Measures `source`, and pays for compiling it once. A malformed one is left to llguidance to refuse.
    pub fn measure(source: &str, budget: &mut Budget) -> Result<Self> {
        let source_bytes = SOURCE_BYTES * source.len() as u64;
        budget.spend(source_bytes)?;
        let mut walk = Walk::default();
        let extent = match Parser::new().parse(source) {
            Ok(tree) => walk.extent(&tree)?,
            Err(_) => Extent::default(),
        };
        let unicode = [r"\p", r"\P", r"\w", r"\W"].map(|class| source.matches(class).count());
        // Only escapes and other alphabets can make a class large before it is negated.
        let is_folded = walk.ignores_case && (source.contains('\\') || !source.is_ascii());
        let classes =
            ["[", r"\p", r"\P", "&&", "--", "~~"].map(|mark| source.matches(mark).count());
        let folded = if is_folded { classes.iter().sum::<usize>() as u64 } else { 0 };
        let class_bytes = UNICODE_CLASS_BYTES * unicode.iter().sum::<usize>() as u64
            + FOLDED_CLASS_BYTES * folded;
        budget.spend(class_bytes)?;
        let bytes = source_bytes + class_bytes;
        Ok(Self { bytes, shortest: extent.shortest, classes: walk.classes })
    }
}

/// A walk over the syntax tree of a regular expression, with what it has found so far.
#[derive(Default)]
struct Walk {
    classes: u64,
    ignores_case: bool,
}

impl Walk {
    /// The parser refuses a tree of over 250 levels, which bounds this recursion.
    fn extent(&mut self, tree: &Ast) -> Result<Extent> {
        Ok(match tree {
            Ast::Empty(_) | Ast::Assertion(_) => Extent::default(),
            Ast::Flags(set) => {
                self.note(&set.flags);
                Extent::default()
            }
            Ast::Literal(_) => Extent::text(1),
            Ast::Dot(_) | Ast::ClassUnicode(_) | Ast::ClassPerl(_) | Ast::ClassBracketed(_) => {
                self.classes += 1;
                Extent::text(1)
            }
            Ast::Repetition(repetition) => {
                use RepetitionRange::{AtLeast, Bounded, Exactly};
                let least = match repetition.op.kind {
                    RepetitionKind::ZeroOrOne | RepetitionKind::ZeroOrMore => 0,
                    RepetitionKind::OneOrMore => 1,
                    RepetitionKind::Range(Exactly(n) | AtLeast(n) | Bounded(n, _)) => n,
                };
                self.extent(&repetition.ast)?.repeat(least.into())
            }
            Ast::Group(group) => {
                group.flags().inspect(|flags| self.note(flags));
                self.extent(&group.ast)?
            }
            Ast::Alternation(options) => Extent::choice(&self.each(&options.asts)?),
            Ast::Concat(parts) => Extent::sequence(&self.each(&parts.asts)?)?,
        })
    }

    fn each(&mut self, trees: &[Ast]) -> Result<Vec<Extent>> {
        trees.iter().map(|tree| self.extent(tree)).collect()
    }

    fn note(&mut self, flags: &Flags) {
        self.ignores_case |= flags.flag_state(Flag::CaseInsensitive) == Some(true);
    }
}
