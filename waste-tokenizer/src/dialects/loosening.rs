//! Finds the tightest grammar for a request that compiles.
//!
//! Only the compiler knows whether a schema contradicts itself or is too costly. So when a grammar is
//! refused, its schemas are tried apart. A strict one that is at fault is named, and any other is
//! loosened, one [`Level`] and then one property at a time.

use std::cmp::Reverse;

use serde_json::Value;

use super::schema::{self, Level};
use super::{Dialect, ModelText, grammar};
use crate::chat::request::{ReplyConstraints, Request, Schema, Tool, invalid_field};
use crate::{Error, Result};

/// The most grammars that are compiled to find faults and to spare their neighbours. After that, the
/// largest schemas are loosened until the whole compiles.
const MAX_TRIALS: usize = 48;

/// Compiles a grammar, or gives the reason why it cannot.
pub(crate) type Compile<'a, T> = &'a mut dyn FnMut(&str) -> Result<T, String>;

/// Compiles the grammar for `request`, or returns `None` if its reply needs none.
pub(crate) fn compile_reply_grammar<T>(
    dialect: &dyn Dialect,
    model: ModelText,
    request: &Request,
    compile: Compile<T>,
) -> Result<Option<T>> {
    let constraints = &ReplyConstraints::read(request.json)?;
    if !constraints.needs_grammar && constraints.tools.is_empty() {
        return Ok(None);
    }
    let tools = constraints.tools.iter().map(|tool| Part::new(Some(tool.name), &tool.parameters));
    let answer = constraints.answer.iter().filter(|_| !constraints.must_call);
    let answer = answer.map(|schema| Part::new(None, schema));
    let mut parts = tools.chain(answer).collect::<Result<Vec<_>>>()?;

    let mut search = Search { dialect, model, request, constraints, compile, trials: 0 };
    match search.try_parts(&parts) {
        Ok(compiled) => return Ok(Some(compiled)),
        Err(error @ Error::Request { is_unsupported: true, .. }) => return Err(error),
        Err(error) => search.mend(&mut parts, error)?,
    }
    if !constraints.must_call || parts.iter().any(|part| !part.is_impossible) {
        parts.retain(|part| !part.is_impossible);
    }
    loop {
        match search.try_parts(&parts) {
            Ok(compiled) => return Ok(Some(compiled)),
            Err(_) if loosen_largest(&mut parts) => {}
            Err(_) if !constraints.needs_grammar => return Ok(None),
            Err(error) => return Err(error),
        }
    }
}

/// The parameters of a tool, or the schema of the answer.
struct Part<'a> {
    /// The name of the tool.
    tool: Option<&'a str>,
    given: &'a Schema,
    /// The place of its level in [`Level::ALL`].
    level: usize,
    /// What is enforced of it.
    json: Value,
    /// Whether no grammar can call the tool, as when the model's syntax cannot spell its name.
    is_impossible: bool,
}

impl<'a> Part<'a> {
    fn new(tool: Option<&'a str>, given: &'a Schema) -> Result<Self> {
        let mut part = Self { tool, given, level: 0, json: Value::Null, is_impossible: false };
        if given.is_strict {
            part.json = schema::exact(&given.json).map_err(|error| part.blame(error))?;
        } else {
            part.move_to(0);
        }
        Ok(part)
    }

    /// Moves to the first level from `first` on that is not too large to write, if there is one.
    fn move_to(&mut self, first: usize) -> bool {
        let mut levels = Level::ALL.into_iter().enumerate().skip(first);
        let found = levels.find_map(|(n, level)| Some((n, self.at(level)?)));
        found.map(|found| (self.level, self.json) = found).is_some()
    }

    fn at(&self, level: Level) -> Option<Value> {
        schema::loosened(&self.given.json, level)
    }

    fn can_loosen(&self) -> bool {
        !self.given.is_strict && self.level + 1 < Level::ALL.len()
    }

    fn loosen(&mut self) -> bool {
        self.can_loosen() && self.move_to(self.level + 1)
    }

    /// Rewords an error so that it names this part.
    fn blame(&self, mut error: Error) -> Error {
        if let Error::Request { field, reason, .. } = &mut error {
            match self.tool {
                Some(name) => *reason = format!("in the tool `{name}`, {reason}"),
                None => *field = "response_format".into(),
            }
        }
        error
    }
}

/// Loosens the largest quarter of `parts` by a level, and returns whether any could be loosened.
fn loosen_largest(parts: &mut [Part]) -> bool {
    let count = parts.len().div_ceil(4);
    let mut candidates: Vec<_> = parts.iter_mut().filter(|part| part.can_loosen()).collect();
    candidates.sort_by_cached_key(|part| Reverse(part.json.to_string().len()));
    candidates.into_iter().take(count).fold(false, |any, part| part.loosen() | any)
}

struct Search<'a, 'c, T> {
    dialect: &'a dyn Dialect,
    model: ModelText<'a>,
    request: &'a Request<'a>,
    constraints: &'a ReplyConstraints<'a>,
    compile: Compile<'c, T>,
    trials: usize,
}

impl<T> Search<'_, '_, T> {
    /// Compiles the grammar that the request would have with only these parts.
    fn try_parts(&mut self, parts: &[Part]) -> Result<T> {
        self.trials += 1;
        let schema =
            |part: &Part| Schema { json: part.json.clone(), is_strict: part.given.is_strict };
        let tools =
            parts.iter().filter_map(|p| Some(Tool { name: p.tool?, parameters: schema(p) }));
        let constraints = ReplyConstraints {
            tools: tools.collect(),
            answer: parts.iter().find(|part| part.tool.is_none()).map(schema),
            ..*self.constraints
        };
        let text = grammar::write(self.dialect, self.model, self.request, &constraints)?;
        let field = if constraints.tools.is_empty() { "response_format" } else { "tools" };
        (self.compile)(&text).or_else(|reason| invalid_field(field, reason))
    }

    fn compiles_alone(&mut self, part: &Part) -> bool {
        self.try_parts(std::slice::from_ref(part)).is_ok()
    }

    /// Loosens those of `parts` that do not compile alone. Together they have failed with `error`.
    fn mend(&mut self, parts: &mut [Part], error: Error) -> Result<()> {
        match parts {
            [] => {}
            [part] if part.given.is_strict => return Err(part.blame(error)),
            [part] => self.loosen_until_it_compiles(part),
            _ => {
                let (first, second) = parts.split_at_mut(parts.len() / 2);
                for half in [first, second] {
                    if self.trials < MAX_TRIALS
                        && let Err(error) = self.try_parts(half)
                    {
                        self.mend(half, error)?;
                    }
                }
            }
        }
        Ok(())
    }

    fn loosen_until_it_compiles(&mut self, part: &mut Part) {
        while part.loosen() {
            if self.compiles_alone(part) {
                return self.tighten_properties(part);
            }
        }
        part.is_impossible = part.tool.is_some();
    }

    /// Gives each property of a loosened part the tightest level at which the part still compiles.
    fn tighten_properties(&mut self, part: &mut Part) {
        let tighter: Vec<_> = Level::ALL[..part.level].iter().filter_map(|&l| part.at(l)).collect();
        let properties = part.json["properties"].as_object().into_iter().flatten();
        for key in Vec::from_iter(properties.map(|(key, _)| key.clone())) {
            for tight in &tighter {
                if self.trials >= MAX_TRIALS {
                    return;
                }
                let Some(mixed) = schema::with_property(&part.json, &key, tight) else { break };
                let before = std::mem::replace(&mut part.json, mixed);
                if self.compiles_alone(part) {
                    break;
                }
                part.json = before;
            }
        }
    }
}
