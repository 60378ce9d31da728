//! The methods of Python's strings that minijinja lacks or has in another form.
//!
//! Those that search find a template's marker in a user's text, although the marker is masked. They
//! return only pieces of the searched text, so it stays text.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use minijinja::value::{Object, Tuple, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};

use super::print::charge;
use super::{ControlMask, bind, integer, invalid, is_true, text};

/// Whether Python takes a character for white space.
pub(super) fn is_space(character: char) -> bool {
    character.is_whitespace() || matches!(character, '\x1c'..='\x1f')
}

/// Prepares the right operand of `in`.
pub(super) fn searchable(mask: &ControlMask, value: Value) -> Value {
    match value.kind() {
        ValueKind::String => Value::from_object(Substrings { mask: mask.clone(), text: value }),
        _ => value,
    }
}

/// A map whose keys are the substrings of a text.
struct Substrings {
    mask: ControlMask,
    text: Value,
}

impl Object for Substrings {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let (haystack, needle) = (self.text.as_str()?, key.as_str()?);
        haystack.contains(&*self.mask.spelling(needle, haystack)).then(|| true.into())
    }
}

impl fmt::Debug for Substrings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

/// A string that a method is called on.
pub(super) struct Receiver<'a> {
    pub mask: &'a ControlMask,
    pub text: &'a str,
}

impl Receiver<'_> {
    /// Calls a method, or returns `None` if it is left to minijinja.
    pub fn call(
        &self,
        state: &State,
        method: &str,
        args: &[Value],
    ) -> Result<Option<Value>, Error> {
        let whole = self.text;
        Ok(Some(match method {
            "strip" | "lstrip" | "rstrip" => strip(whole, method, args)?.into(),
            "split" | "rsplit" => self.split(method == "rsplit", args)?,
            "splitlines" => {
                let [keeps_ends] = bind(args, ["keepends"])?;
                lines(whole, is_true(&keeps_ends)).collect()
            }
            "startswith" | "endswith" => self.has_affix(method == "endswith", args)?.into(),
            "find" | "rfind" | "index" | "rindex" | "count" => self.search(method, args)?.into(),
            "partition" | "rpartition" | "removeprefix" | "removesuffix" => {
                let [needle] = bind(args, ["sep"])?;
                cut(whole, method, &self.needle(&needle)?)
            }
            "replace" => self.replace(state, args)?.into(),
            "ljust" | "rjust" | "center" | "zfill" => {
                let [width, fill] = bind(args, ["width", "fillchar"])?;
                pad(state, whole, method, integer(&width)?.unwrap_or(0), text(&fill)?)?.into()
            }
            "title" => title(whole).into(),
            "swapcase" => Value::from(String::from_iter(whole.chars().map(|c| {
                if c.is_uppercase() {
                    c.to_lowercase().to_string()
                } else {
                    c.to_uppercase().collect()
                }
            }))),
            "isspace" => (!whole.is_empty() && whole.chars().all(is_space)).into(),
            _ => return Ok(None),
        }))
    }

    fn needle<'a>(&self, argument: &'a Option<Value>) -> Result<Cow<'a, str>, Error> {
        Ok(self.mask.spelling(text(argument)?.ok_or(ErrorKind::MissingArgument)?, self.text))
    }

    fn split(&self, from_end: bool, args: &[Value]) -> Result<Value, Error> {
        let [separator, most] = bind(args, ["sep", "maxsplit"])?;
        let count = limit(&most)?.saturating_add(1);
        let mut pieces: Vec<_> = match text(&separator)? {
            None => words(self.text, count, from_end),
            Some("") => return Err(invalid("the separator is empty")),
            Some(_) if from_end => self.text.rsplitn(count, &*self.needle(&separator)?).collect(),
            Some(_) => self.text.splitn(count, &*self.needle(&separator)?).collect(),
        };
        if from_end {
            pieces.reverse();
        }
        Ok(pieces.into_iter().collect())
    }

    fn has_affix(&self, at_end: bool, args: &[Value]) -> Result<bool, Error> {
        let [affixes, start, end] = bind(args, ["prefix", "start", "end"])?;
        let Some((_, part)) = slice(self.text, &start, &end)? else { return Ok(false) };
        let affixes = match affixes {
            Some(many) if many.kind() == ValueKind::Seq => many.try_iter()?.map(Some).collect(),
            one => vec![one],
        };
        for affix in &affixes {
            let affix = &*self.needle(affix)?;
            if if at_end { part.ends_with(affix) } else { part.starts_with(affix) } {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn search(&self, method: &str, args: &[Value]) -> Result<i64, Error> {
        let [needle, start, end] = bind(args, ["sub", "start", "end"])?;
        let (needle, part) = (&*self.needle(&needle)?, slice(self.text, &start, &end)?);
        if method == "count" {
            return Ok(part.map_or(0, |(_, part)| part.matches(needle).count() as i64));
        }
        let found = part.and_then(|(skipped, part)| {
            let at = if method.starts_with('r') { part.rfind(needle) } else { part.find(needle) };
            Some((skipped + part[..at?].chars().count()) as i64)
        });
        let absent = method.ends_with("find").then_some(-1);
        found.or(absent).ok_or_else(|| invalid("the substring is not found"))
    }

    pub fn replace(&self, state: &State, args: &[Value]) -> Result<String, Error> {
        let [old, new, most] = bind(args, ["old", "new", "count"])?;
        let new = text(&new)?.ok_or(ErrorKind::MissingArgument)?;
        // Text that spells a marker must not be replaced by a control token.
        let old = match self.mask.is_in(new) {
            true => text(&old)?.ok_or(ErrorKind::MissingArgument)?.into(),
            false => self.needle(&old)?,
        };
        let count = self.text.matches(&*old).take(limit(&most)?).count();
        charge(state, count.saturating_mul(new.len()))?;
        Ok(self.text.replacen(&*old, new, count))
    }
}

/// Reads the most times to do something. A negative number means no limit.
fn limit(argument: &Option<Value>) -> Result<usize, Error> {
    Ok(integer(argument)?.and_then(|most| most.try_into().ok()).unwrap_or(usize::MAX))
}

/// Returns `whole[start:end]` and the number of characters before it, unless the bounds cross.
fn slice<'a>(
    whole: &'a str,
    start: &Option<Value>,
    end: &Option<Value>,
) -> Result<Option<(usize, &'a str)>, Error> {
    let len = whole.chars().count() as i64;
    let place = |index: i64| (if index < 0 { (index + len).max(0) } else { index }) as usize;
    let (start, end) = (integer(start)?.unwrap_or(0), integer(end)?.unwrap_or(len).min(len));
    let (start, end) = (place(start), place(end));
    let offset = |place| whole.char_indices().nth(place).map_or(whole.len(), |(at, _)| at);
    Ok((start <= end).then(|| (start, &whole[offset(start)..offset(end)])))
}

pub(super) fn strip<'a>(whole: &'a str, method: &str, args: &[Value]) -> Result<&'a str, Error> {
    let [characters] = bind(args, ["chars"])?;
    let characters = text(&characters)?;
    let is_stripped = |c: char| characters.map_or_else(|| is_space(c), |all| all.contains(c));
    Ok(match method {
        "lstrip" => whole.trim_start_matches(is_stripped),
        "rstrip" => whole.trim_end_matches(is_stripped),
        _ => whole.trim_matches(is_stripped),
    })
}

/// Splits at runs of white space into at most `count` pieces, in the order in which they are found.
fn words(mut rest: &str, count: usize, from_end: bool) -> Vec<&str> {
    let mut words = Vec::new();
    loop {
        let split;
        (rest, split) = if from_end {
            let rest = rest.trim_end_matches(is_space);
            (rest, rest.rsplit_once(is_space).map(|(rest, word)| (word, rest)))
        } else {
            let rest = rest.trim_start_matches(is_space);
            (rest, rest.split_once(is_space))
        };
        let Some((word, others)) = split.filter(|_| words.len() + 1 < count) else {
            words.extend(Some(rest).filter(|rest| !rest.is_empty()));
            return words;
        };
        words.push(word);
        rest = others;
    }
}

pub(super) fn lines(mut rest: &str, keeps_ends: bool) -> impl Iterator<Item = &str> {
    let is_end =
        |c| matches!(c, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    std::iter::from_fn(move || {
        let (at, end) = rest.match_indices(is_end).next().unwrap_or((rest.len(), ""));
        let len = at + if rest[at..].starts_with("\r\n") { 2 } else { end.len() };
        let line = &rest[..if keeps_ends { len } else { at }];
        rest = &rest[len..];
        (len > 0).then_some(line)
    })
}

fn cut(whole: &str, method: &str, needle: &str) -> Value {
    let around = |(before, after)| [before, needle, after];
    let parts = match method {
        "removeprefix" => return whole.strip_prefix(needle).unwrap_or(whole).into(),
        "removesuffix" => return whole.strip_suffix(needle).unwrap_or(whole).into(),
        "partition" => whole.split_once(needle).map_or([whole, "", ""], around),
        _ => whole.rsplit_once(needle).map_or(["", "", whole], around),
    };
    Tuple::from(parts.map(Value::from)).into()
}

pub(super) fn pad(
    state: &State,
    whole: &str,
    method: &str,
    width: i64,
    fill: Option<&str>,
) -> Result<String, Error> {
    let (width, fill) = (width.max(0) as usize, fill.unwrap_or(" "));
    let room = width.saturating_sub(whole.chars().count());
    charge(state, room.saturating_mul(fill.len().max(1)))?;
    let left = match method {
        "zfill" => {
            let (sign, digits) = whole.split_at(whole.starts_with(['+', '-']).into());
            return Ok([sign, &"0".repeat(room), digits].concat());
        }
        "ljust" => 0,
        "rjust" => room,
        // An odd character goes to the left if the width is odd too.
        _ => room / 2 + room % 2 * (width % 2),
    };
    Ok([&fill.repeat(left), whole, &fill.repeat(room - left)].concat())
}

/// Starts each run of letters with a capital. Jinja's filter of this name has other words.
fn title(whole: &str) -> String {
    let (mut out, mut is_in_word) = (String::new(), false);
    for c in whole.chars() {
        if is_in_word {
            out.extend(c.to_lowercase())
        } else {
            out.extend(c.to_uppercase())
        }
        is_in_word = c.is_lowercase() || c.is_uppercase();
    }
    out
}
