//! Builds the grammar of the replies that a request allows, in llguidance's variant of Lark.
//!
//! A reply is an answer, tool calls, or both. This module decides which of those the request
//! allows, and the dialect supplies the markers around them as a [`ReplySyntax`].

use serde_json::{Value, json};

use super::Dialect;
use crate::Result;
use crate::chat::request::{ReplyConstraints, Request, Schema, Tool, invalid_field};
use crate::chat::{Prompt, Segment};
use crate::text::Encoder;

pub(super) const MAX_GRAMMAR_BYTES: usize = 1 << 20;
/// The terminal for free text. It never matches a control token.
const TEXT: &str = "TEXT: /(?s:.+)/";

/// A dialect's parts of a grammar. Each is a Lark expression, which is empty by default.
#[derive(Default)]
pub(crate) struct ReplySyntax {
    /// What comes before the answer, such as reasoning.
    pub before_answer: String,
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
    encoder: &Encoder,
    request: &Request,
) -> Result<Option<String>> {
    let constraints = &ReplyConstraints::read(request.json)?;
    if !constraints.needs_grammar {
        return Ok(None);
    }
    let mut builder = GrammarBuilder { constraints, encoder, rules: String::new() };
    let ReplySyntax { before_answer, after_answer, calls, ending, alternative, forbidden_text } =
        dialect.syntax(request, &mut builder)?;

    let answer = constraints.answer.as_ref().map_or("TEXT?".into(), json_matching);
    let body = match (&calls, &constraints.answer) {
        (None, _) => format!("{answer} {after_answer}"),
        (Some(calls), _) if constraints.must_call => format!("{after_answer} {calls}"),
        (Some(calls), Some(_)) => format!("{answer} {after_answer} | {after_answer} {calls}"),
        (Some(calls), None) => format!("{answer} {after_answer} ({calls})?"),
    };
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
    encoder: &'a Encoder,
    rules: String,
}

impl GrammarBuilder<'_> {
    /// Adds a rule whose size depends on the request, and returns the name that it is given.
    pub(super) fn add(&mut self, body: &str) -> Result<String> {
        if self.rules.len() + body.len() > MAX_GRAMMAR_BYTES {
            let reason =
                format!("their grammar is over the limit of {} MiB", MAX_GRAMMAR_BYTES >> 20);
            return invalid_field("tools", reason);
        }
        let name = format!("r{}", self.rules.len());
        self.define(&name, body);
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
        let ids = Prompt::encode(segments, self.encoder)?.into_ids();
        Ok(ids.iter().map(|id| format!("<[{id}]>")).collect::<Vec<_>>().join(" "))
    }
}
