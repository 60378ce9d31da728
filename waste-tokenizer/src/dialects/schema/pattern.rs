//! Translates a schema's regular expression, as JavaScript or Python reads it, for the lexer.

use std::ops::RangeInclusive;

use regex_syntax::ast::parse::Parser;

/// The size from which a pattern is too costly for any grammar, so that it is not worth reading.
const MAX_BYTES: usize = 64 << 10;
const ANY_CHARACTER: &str = "(?s:.)";
const SURROGATES: RangeInclusive<u32> = 0xd800..=0xdfff;

/// A pattern in the syntax of Rust's `regex`.
pub(super) struct Translated {
    pub source: String,
    /// If this is false, it also matches some texts that the original does not.
    pub is_exact: bool,
}

/// Translates `pattern`, or returns `None` if it is malformed or cannot be expressed.
///
/// A lexer cannot look around or refer back. So such assertions are left out, and a back-reference
/// matches any text.
pub(super) fn translate(pattern: &str) -> Option<Translated> {
    let mut reader = Reader { rest: Some(pattern).filter(|text| text.len() <= MAX_BYTES)? };
    let (mut source, mut is_exact) = (String::new(), true);
    // For each open group, where it starts in `source` if it is to be left out.
    let mut groups = Vec::new();
    while let Some(character) = reader.next() {
        match character {
            '(' if ["?=", "?!", "?<=", "?<!"].iter().any(|sign| reader.eat(sign)) => {
                is_exact = false;
                groups.push(Some(source.len()));
            }
            '(' => {
                groups.push(None);
                source.push('(');
            }
            ')' => match groups.pop()? {
                Some(start) => source.truncate(start),
                None => source.push(')'),
            },
            '[' => source += &reader.class()?,
            '{' => source += &reader.repetition().unwrap_or_else(|| r"\{".into()),
            '}' | ']' => source.extend(['\\', character]),
            '\\' if reader.eat("A") => source.push('^'),
            '\\' if reader.eat("Z") || reader.eat("z") => source.push('$'),
            '\\' if reader.eat("b") || reader.eat("B") => is_exact = false,
            '\\' if reader.back_reference() => {
                is_exact = false;
                source += "(?s:.*)";
            }
            '\\' => match reader.escape()? {
                Item::Code(code) => source += &spell(char::from_u32(code)?),
                Item::Set(set) => source += &set,
            },
            _ => source.push(character),
        }
    }
    let is_sound = groups.is_empty() && Parser::new().parse(&source).is_ok();
    is_sound.then_some(Translated { source, is_exact })
}

/// Writes a character so that it means only itself, inside a class or outside.
fn spell(character: char) -> String {
    match character {
        _ if character.is_control() || character == '/' => {
            format!(r"\x{{{:x}}}", u32::from(character))
        }
        _ if regex_syntax::is_meta_character(character) => format!(r"\{character}"),
        _ => character.into(),
    }
}

/// What an escape or a member of a class stands for.
enum Item {
    /// One code point, which may be half of a surrogate pair.
    Code(u32),
    /// A set of characters, such as `\d`.
    Set(String),
}

struct Reader<'a> {
    rest: &'a str,
}

impl<'a> Reader<'a> {
    fn next(&mut self) -> Option<char> {
        let character = self.rest.chars().next()?;
        self.rest = &self.rest[character.len_utf8()..];
        Some(character)
    }

    fn eat(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    /// Moves past `end`, and returns the text before it.
    fn until(&mut self, end: char) -> Option<&'a str> {
        let (text, rest) = self.rest.split_once(end)?;
        self.rest = rest;
        Some(text)
    }

    fn hex(&mut self, len: usize) -> Option<u32> {
        (0..len).try_fold(0, |code, _| Some(code << 4 | self.next()?.to_digit(16)?))
    }

    /// Reads the counts after `{`, unless the brace is an ordinary character.
    fn repetition(&mut self) -> Option<String> {
        let rest = self.rest.trim_start_matches(|c: char| c.is_ascii_digit() || c == ',');
        let counts = &self.rest[..self.rest.len() - rest.len()];
        let is_sound = counts.matches(',').count() < counts.len().min(2);
        self.rest = rest.strip_prefix('}').filter(|_| is_sound)?;
        Some(format!("{{{}{counts}}}", if counts.starts_with(',') { "0" } else { "" }))
    }

    /// Moves past a reference to a group, if one follows the backslash.
    fn back_reference(&mut self) -> bool {
        let is_numbered = self.rest.starts_with(|c| ('1'..='9').contains(&c));
        if is_numbered {
            self.rest = self.rest.trim_start_matches(|c: char| c.is_ascii_digit());
        }
        is_numbered || (self.eat("k<") && self.until('>').is_some())
    }

    /// Reads what follows a backslash.
    fn escape(&mut self) -> Option<Item> {
        let code = match self.next()? {
            set @ ('d' | 'D' | 'w' | 'W' | 's' | 'S') => {
                return Some(Item::Set(format!(r"\{set}")));
            }
            set @ ('p' | 'P') => {
                let name =
                    if self.eat("{") { self.until('}')?.to_owned() } else { self.next()?.into() };
                return Some(Item::Set(format!(r"\{set}{{{name}}}")));
            }
            'x' | 'u' if self.eat("{") => u32::from_str_radix(self.until('}')?, 16).ok()?,
            'x' => self.hex(2)?,
            'u' => self.code_unit()?,
            'U' => self.hex(8)?,
            'c' => u32::from(self.next().filter(char::is_ascii_alphabetic)?) % 32,
            '0' if !self.rest.starts_with(|c: char| c.is_ascii_digit()) => 0,
            'b' => 8,
            't' => 9,
            'n' => 10,
            'v' => 11,
            'f' => 12,
            'r' => 13,
            unknown if unknown.is_ascii_alphanumeric() => return None,
            itself => itself.into(),
        };
        Some(Item::Code(code))
    }

    /// Reads the digits after `\u`, and those of the second half if it starts a surrogate pair.
    fn code_unit(&mut self) -> Option<u32> {
        let first = self.hex(4)?;
        let mut ahead = Reader { rest: self.rest };
        match (first, ahead.eat(r"\u").then(|| ahead.hex(4)).flatten()) {
            (0xd800..=0xdbff, Some(second @ 0xdc00..=0xdfff)) => {
                self.rest = ahead.rest;
                Some(0x10000 + ((first - 0xd800) << 10) + (second - 0xdc00))
            }
            _ => Some(first),
        }
    }

    /// Reads a class after its `[`.
    fn class(&mut self) -> Option<String> {
        let (is_negated, mut members) = (self.eat("^"), String::new());
        // To Python a `]` at the start is a member, and to JavaScript it ends an empty class.
        let closes_later = |rest: &str| rest.split('[').next().is_some_and(|s| s.contains(']'));
        if self.rest.strip_prefix(']').is_some_and(closes_later) && self.eat("]") {
            members += r"\]";
        }
        while !self.eat("]") {
            let first = match self.member()? {
                Item::Code(code) => code,
                Item::Set(set) => {
                    members += &set;
                    continue;
                }
            };
            let mut ahead = Reader { rest: self.rest };
            let is_range = !ahead.rest.starts_with("-]") && ahead.eat("-");
            let last = match is_range.then(|| ahead.member()).flatten() {
                Some(Item::Code(last)) => {
                    self.rest = ahead.rest;
                    last
                }
                _ => first,
            };
            // No text has a surrogate. Only a negated class means the same without them.
            match [first, last].map(|code| SURROGATES.contains(&code)) {
                [true, true] if is_negated => {}
                [true, true] => return None,
                [moves_first, moves_last] => {
                    let first = if moves_first { SURROGATES.end() + 1 } else { first };
                    let last = if moves_last { SURROGATES.start() - 1 } else { last };
                    members += &spell(char::from_u32(first)?);
                    if last != first {
                        members += &format!("-{}", spell(char::from_u32(last)?));
                    }
                }
            }
        }
        match (members.is_empty(), is_negated) {
            (true, _) => is_negated.then(|| ANY_CHARACTER.into()),
            (false, true) => Some(format!("[^{members}]")),
            (false, false) => Some(format!("[{members}]")),
        }
    }

    fn member(&mut self) -> Option<Item> {
        if let Some(rest) = self.rest.strip_prefix("[:") {
            let after_name = rest.trim_start_matches(|c: char| c.is_ascii_lowercase());
            if after_name.starts_with(":]") {
                return Some(Item::Set(format!("{}]", self.until(']')?)));
            }
        }
        match self.next()? {
            '\\' => self.escape(),
            character => Some(Item::Code(character.into())),
        }
    }
}
