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
    /// A regular expression that free text must not match.
    pub forbidden_text: Option<String>,
}

/// Returns the grammar for `request`, or `None` if the request allows any reply.
pub(crate) fn reply_grammar(
    dialect: &dyn Dialect,
    model: ModelText,
    request: &Request,
) -> Result<Option<String>> {
    let constraints = &ReplyConstraints::read(request.json)?;
    if !constraints.needs_grammar {
        return Ok(None);
    }
    let mut builder =
        GrammarBuilder { constraints, model, rules: String::new(), lexemes: HashMap::new() };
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
    let exception = forbidden_text.map(|regex| format!("& ~/{regex}/")).unwrap_or_default();
    Ok(Some(format!(
        "start: {before_answer} ({body} {alternative}) {ending}\n{TEXT} {exception}\n{}",
        builder.rules
    )))
}

/// Returns the expression for JSON that matches a schema.
///
/// The JSON is spaced as prompts space it. Without optional white space, a model cannot pad its
/// reply for ever, and more of the tokens are forced.
pub(super) fn json_matching(Schema { json, is_strict }: &Schema) -> String {
    let mut schema = json.clone();
    schema["x-guidance"] = json!({
        "whitespace_flexible": false, "item_separator": ", ", "key_separator": ": ",
        "lenient": !is_strict, "coerce_one_of": !is_strict,
    });
    format!("%json {schema}")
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
    /// The names of the lexemes that have been added, by their definitions.
    lexemes: HashMap<(String, bool), String>,
}

impl GrammarBuilder<'_> {
    /// Adds a rule whose size depends on the request, and returns the name that it is given.
    pub(super) fn add(&mut self, body: &str) -> Result<String> {
        self.add_named("r", "", body)
    }

    fn add_named(&mut self, prefix: &str, attributes: &str, body: &str) -> Result<String> {
        if self.rules.len() + body.len() > MAX_GRAMMAR_BYTES {
            let reason =
                format!("their grammar is over the limit of {} MiB", MAX_GRAMMAR_BYTES >> 20);
            return invalid_field("tools", reason);
        }
        let name = format!("{prefix}{}", self.rules.len());
        self.define(&format!("{name}{attributes}"), body);
        Ok(name)
    }

    /// Adds a short rule under a name of the caller's choice.
    pub(super) fn define(&mut self, name: &str, body: &str) {
        self.rules += &format!("{name}: {body}\n");
    }

    /// Returns the expression for as many calls as the request allows, joined by `separator`, or
    /// `None` if it allows none. `call` gives the expression for one call of a tool.
    pub(super) fn calls(
        &mut self,
        separator: &str,
        call: impl Fn(&mut Self, &Tool) -> Result<String>,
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
        let one = self.add(&choices.join(" | "))?;
        Ok(Some(if constraints.is_parallel { format!("{one} ({separator} {one})*") } else { one }))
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
        let lexeme = self.lexeme(format!("{pattern} {}", self.markup(text)), rest.is_empty())?;
        Ok(format!("{lexeme} {}", self.markup(rest)))
    }

    /// Returns the expression for any text that has none of `markers`.
    pub(super) fn text_without(&mut self, markers: &[&str]) -> Result<String> {
        let limits = markers.iter().filter_map(|marker| self.lacking(marker));
        let limits: String = limits.map(|limit| format!(" & {limit}")).collect();
        self.lexeme(format!("{ANY_TEXT}{limits}"), false)
    }

    /// Returns the pattern for text that does not contain `marker`, or `None` if no text can, because
    /// the marker has a control token.
    pub(super) fn lacking(&self, marker: &str) -> Option<String> {
        let is_text = self.model.encoder.controls.split(marker).all(|(_, id)| id.is_none());
        is_text.then(|| format!("~({ANY_TEXT} {} {ANY_TEXT})", literal(marker)))
    }

    /// Returns the name of a lexeme. A lazy one takes the shortest match instead of the longest.
    fn lexeme(&mut self, pattern: String, is_lazy: bool) -> Result<String> {
        let key = (pattern, is_lazy);
        if let Some(name) = self.lexemes.get(&key) {
            return Ok(name.clone());
        }
        let (prefix, attributes) = if is_lazy { ("r", "[lazy]") } else { ("T", "") };
        let name = self.add_named(prefix, attributes, &key.0)?;
        self.lexemes.insert(key, name.clone());
        Ok(name)
    }
}
