//! Builds the grammar of the replies that a request allows, in llguidance's variant of Lark.
//!
//! A reply is an answer, tool calls, or both. This module decides which of those the request
//! allows, and the dialect supplies the markers around them as a [`ReplySyntax`].

use std::collections::HashMap;

use serde_json::{Value, json};

use super::{Dialect, ModelText};
use crate::Result;
use crate::chat::request::{ReplyConstraints, Request, Schema, Tool, invalid_field};
use crate::chat::{Prompt, Segment};

pub(super) const MAX_GRAMMAR_BYTES: usize = 1 << 20;
/// The most bytes of rules that are written for one grammar, counting those that it already has.
const MAX_WRITTEN_BYTES: usize = 4 * MAX_GRAMMAR_BYTES;
/// The option with which a reply goes on freely, instead of failing, if it outgrows its grammar's limits.
const BEST_EFFORT: &str = "%llguidance {\"best_effort\": true}\n";
/// The terminal for free text. It never matches a control token.
const TEXT: &str = "TEXT: /(?s:.+)/";
/// The pattern for any text, even an empty one.
pub(super) const ANY_TEXT: &str = "/(?s:.*)/";

/// A dialect's parts of a grammar. Each is a Lark expression, which is empty by default.
#[derive(Default)]
pub(crate) struct ReplySyntax {
    /// What comes before the answer, such as reasoning.
    pub before_answer: String,
    /// The answer and the calls together, if they cannot be put together from the next two parts.
    pub body: Option<String>,
    /// What closes the answer, even an empty one.
    pub after_answer: String,
    /// One or more tool calls, or `None` if no tool can be called.
    pub calls: Option<String>,
    /// What comes last, before the end-of-text token.
    pub ending: String,
    /// Another form that the answer and the calls together may take.
    pub alternative: Option<String>,
    /// A terminal's expression that free text must not match.
    pub forbidden_text: Option<String>,
}

/// Returns the grammar that holds the reply to `request` to `constraints`, whose schemas have been
/// rewritten.
pub(super) fn write(
    dialect: &dyn Dialect,
    model: ModelText,
    request: &Request,
    constraints: &ReplyConstraints,
) -> Result<String> {
    let (rules, names) = (String::new(), HashMap::new());
    let mut builder = GrammarBuilder { constraints, model, rules, names, written: 0 };
    let ReplySyntax {
        before_answer,
        body,
        after_answer,
        calls,
        ending,
        alternative,
        forbidden_text,
    } = dialect.syntax(request, &mut builder)?;

    let answer = constraints.answer.as_ref().map_or("TEXT?".into(), json_matching);
    let body = body.unwrap_or_else(|| match (&calls, &constraints.answer) {
        (None, _) => format!("{answer} {after_answer}"),
        (Some(calls), _) if constraints.must_call => format!("{after_answer} {calls}"),
        (Some(calls), Some(_)) => format!("{answer} {after_answer} | {after_answer} {calls}"),
        (Some(calls), None) => format!("{answer} {after_answer} ({calls})?"),
    });
    let alternative = alternative.map(|form| format!("| {form}")).unwrap_or_default();
    let exception = forbidden_text.map(|text| format!("& ~({text})")).unwrap_or_default();
    let mut schemas = constraints.tools.iter().map(|t| &t.parameters).chain(&constraints.answer);
    let options = if schemas.any(|schema| schema.is_strict) { "" } else { BEST_EFFORT };
    Ok(format!(
        "{options}start: {before_answer} ({body} {alternative}) {ending}\n{TEXT} {exception}\n{}",
        builder.rules
    ))
}

/// Returns the expression for JSON that matches a schema.
///
/// The JSON is spaced as prompts space it. Without optional white space, a model cannot pad its
/// reply for ever, and more of the tokens are forced.
pub(super) fn json_matching(Schema { json, is_strict }: &Schema) -> String {
    let options = json!({
        "whitespace_flexible": false, "item_separator": ", ", "key_separator": ": ",
        "lenient": !is_strict, "coerce_one_of": !is_strict,
    });
    // The schema is written from where it lies, since a copy of a large one takes megabytes.
    let keywords = json.as_object().into_iter().flatten().filter(|(key, _)| *key != "x-guidance");
    let keywords: String =
        keywords.map(|(key, value)| format!("{}:{value},", Value::from(&**key))).collect();
    format!("%json {{{keywords}\"x-guidance\":{options}}}")
}

/// Returns the expression for exactly this text.
pub(super) fn literal(text: &str) -> String {
    // Lark accepts JSON's escapes, but not the raw DEL that JSON allows.
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}

/// Collects the named rules of a grammar.
pub(crate) struct GrammarBuilder<'a> {
    pub(super) constraints: &'a ReplyConstraints<'a>,
    pub(super) model: ModelText<'a>,
    rules: String,
    /// The names of the rules that have been added, by their definitions. Tools share equal ones.
    names: HashMap<String, String>,
    /// The bytes of all rules that have been offered.
    written: usize,
}

impl GrammarBuilder<'_> {
    /// Adds a rule whose size depends on the request, and returns the name that it is given.
    pub(super) fn add(&mut self, body: &str) -> Result<String> {
        self.add_named("r", "", body)
    }

    fn add_named(&mut self, prefix: &str, attributes: &str, body: &str) -> Result<String> {
        self.written += body.len();
        if self.rules.len() + body.len() > MAX_GRAMMAR_BYTES || self.written > MAX_WRITTEN_BYTES {
            let reason =
                format!("the grammar is over the limit of {} MiB", MAX_GRAMMAR_BYTES >> 20);
            return invalid_field("tools", reason);
        }
        let definition = format!("{prefix}{attributes}: {body}");
        if let Some(name) = self.names.get(&definition) {
            return Ok(name.clone());
        }
        let name = self.new_name(prefix);
        self.define(&format!("{name}{attributes}"), body);
        self.names.insert(definition, name.clone());
        Ok(name)
    }

    /// Returns a name with this prefix that no rule has yet.
    pub(super) fn new_name(&self, prefix: &str) -> String {
        format!("{prefix}{}", self.rules.len())
    }

    /// Adds a rule under a name of the caller's choice.
    pub(super) fn define(&mut self, name: &str, body: &str) {
        self.rules += &format!("{name}: {body}\n");
    }

    /// Returns the expression for as many calls as the request allows, joined by `separator`, or
    /// `None` if it allows none. `call` gives the expression for one call of a tool.
    pub(super) fn calls(
        &mut self,
        separator: &str,
        call: impl FnMut(&mut Self, &Tool) -> Result<String>,
    ) -> Result<Option<String>> {
        Ok(self.one_call(call)?.map(|one| format!("{one} {}", self.more_calls(separator, &one))))
    }

    /// Returns the expression for the calls that may follow the first, each of which is `one`.
    pub(super) fn more_calls(&self, separator: &str, one: &str) -> String {
        if self.constraints.is_parallel { format!("({separator} {one})*") } else { String::new() }
    }

    /// As [`calls`](Self::calls), for exactly one call.
    pub(super) fn one_call(
        &mut self,
        mut call: impl FnMut(&mut Self, &Tool) -> Result<String>,
    ) -> Result<Option<String>> {
        let constraints = self.constraints;
        if constraints.tools.is_empty() {
            return Ok(None);
        }
        let mut choices = Vec::new();
        for tool in &constraints.tools {
            let body = call(self, tool)?;
            choices.push(self.add(&body)?);
        }
        self.add(&choices.join(" | ")).map(Some)
    }

    /// Returns the expression for exactly the tokens that a prompt would have for `segments`,
    /// since those are the ones that the model was trained on.
    pub(super) fn tokens(&self, segments: Vec<Segment>) -> Result<String> {
        let ids = Prompt::encode(segments, self.model.encoder)?.into_ids();
        Ok(ids.iter().map(|id| format!("<[{id}]>")).collect::<Vec<_>>().join(" "))
    }

    /// Returns the expression for `markup`, in which the name of a control token stands for it.
    pub(super) fn markup(&self, markup: &str) -> String {
        self.around(markup, "", "")
    }

    /// Returns the expression for a plain `text` between two pieces of markup. Adjacent text becomes
    /// one literal, since the lexer cannot go back when one literal is the start of another.
    pub(super) fn around(&self, before: &str, text: &str, after: &str) -> String {
        let controls = &self.model.encoder.controls;
        let (mut atoms, mut run) = (Vec::new(), String::new());
        let pieces = controls.split(before).chain([(text, None)]).chain(controls.split(after));
        for (text, control) in pieces {
            run += text;
            if let Some(id) = control {
                atoms.extend((!run.is_empty()).then(|| literal(&std::mem::take(&mut run))));
                atoms.push(format!("<[{id}]>"));
            }
        }
        atoms.extend((!run.is_empty()).then(|| literal(&run)));
        atoms.join(" ")
    }

    /// Returns the expression for a key between two markers. The key matches `pattern`, and is not one
    /// of the properties of the schema `object`.
    pub(super) fn other_key(
        &mut self,
        [before, after]: [&str; 2],
        pattern: &str,
        object: &Value,
    ) -> Result<String> {
        let listed = object["properties"].as_object().into_iter().flatten();
        let listed: Vec<_> = listed.map(|(key, _)| literal(key)).collect();
        let exception = match listed.is_empty() {
            true => String::new(),
            false => format!("& ~({})", listed.join(" | ")),
        };
        // As in `around`, the text next to the key is part of its lexeme.
        let controls = &self.model.encoder.controls;
        let last = controls.split(before).last().filter(|(_, control)| control.is_none());
        let (start, lead) = before.split_at(before.len() - last.map_or(0, |(text, _)| text.len()));
        let (tail, end) = after.split_at(controls.split(after).next().map_or(0, |(t, _)| t.len()));
        let key = format!("{} ({pattern} {exception}) {}", self.markup(lead), self.markup(tail));
        let key = self.terminal(&key)?;
        Ok(format!("{} {key} {}", self.markup(start), self.markup(end)))
    }

    /// Returns the expression for text that matches `pattern`, and then `marker`. The pattern is a
    /// terminal's expression, or is empty.
    ///
    /// The marker's text up to its first control token is part of the same lexeme, because free text
    /// would swallow it. A marker that is all text ends the lexeme where it first occurs.
    pub(super) fn text_until(&mut self, pattern: &str, marker: &str) -> Result<String> {
        if pattern.is_empty() {
            return Ok(self.markup(marker));
        }
        let first = self.model.encoder.controls.split(marker).next();
        let (text, rest) = marker.split_at(first.map_or(0, |(text, _)| text.len()));
        let pattern = format!("{pattern} {}", self.markup(text));
        // A lazy lexeme takes the shortest match instead of the longest.
        let lexeme = match rest.is_empty() {
            true => self.add_named("r", "[lazy]", &pattern)?,
            false => self.terminal(&pattern)?,
        };
        Ok(format!("{lexeme} {}", self.markup(rest)))
    }

    /// Returns the expression for any text that has none of `markers`.
    pub(super) fn text_without(&mut self, markers: &[&str]) -> Result<String> {
        let limits = markers.iter().filter_map(|marker| self.lacking(marker));
        let limits: String = limits.map(|limit| format!(" & {limit}")).collect();
        self.terminal(&format!("{ANY_TEXT}{limits}"))
    }

    /// Returns the pattern for text that does not contain `marker`, or `None` if no text can, because
    /// the marker has a control token.
    pub(super) fn lacking(&self, marker: &str) -> Option<String> {
        let is_text = self.model.encoder.controls.split(marker).all(|(_, id)| id.is_none());
        is_text.then(|| format!("~({ANY_TEXT} {} {ANY_TEXT})", literal(marker)))
    }

    /// Adds a terminal, which is matched as one lexeme, and returns its name.
    pub(super) fn terminal(&mut self, pattern: &str) -> Result<String> {
        self.add_named("T", "", pattern)
    }
}
