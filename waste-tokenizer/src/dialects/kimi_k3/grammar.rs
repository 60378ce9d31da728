//! The grammar of Kimi K3's replies.

use super::arguments::{Argument, Form, typed_arguments};
use super::{closing, opening};
use crate::Result;
use crate::chat::Segment;
use crate::chat::request::{Schema, Tool};
use crate::dialects::arguments::{Element, elements, json_object};
use crate::dialects::grammar::{GrammarBuilder, ReplySyntax};

/// The place of the first attribute's value among the segments that open an element.
const FIRST_VALUE: usize = 4;

pub(super) fn syntax(grammar: &mut GrammarBuilder, thinking: bool) -> Result<ReplySyntax> {
    let calls = grammar.calls("", call)?;
    let open = |tag| grammar.tokens(opening(tag, &[]));
    let close = |tag| grammar.tokens(closing(tag));
    let reasoning = format!("TEXT? {} {}", close("think")?, open("response")?);
    Ok(ReplySyntax {
        before_answer: if thinking { reasoning } else { String::new() },
        after_answer: close("response")?,
        calls: match calls {
            Some(calls) => Some(format!("{} {calls} {}", open("tools")?, close("tools")?)),
            None => None,
        },
        ending: close("message")?,
        ..ReplySyntax::default()
    })
}

/// Returns a rule for the tokens of `segments`, which all tools that have them share.
fn shared(grammar: &mut GrammarBuilder, segments: &[Segment]) -> Result<String> {
    grammar.add(&grammar.tokens(segments.into())?)
}

fn call(grammar: &mut GrammarBuilder, Tool { name, parameters }: &Tool) -> Result<String> {
    // The header's last three segments are the index, its closing quote and the separator. The
    // model chooses the index, so a pattern takes its place.
    let header = opening("call", &[("tool", name), ("index", "1")]);
    let index = header.len() - 3;
    let start = shared(grammar, &header[..FIRST_VALUE])?;
    let name = grammar.tokens(header[FIRST_VALUE..=FIRST_VALUE].into())?;
    let before = grammar.tokens(header[FIRST_VALUE + 1..index].into())?;
    let after = grammar.tokens(header[index + 1..].into())?;
    let rest = grammar.add(&format!("{before} /[1-9][0-9]?/ {after}"))?;
    let arguments = arguments(grammar, parameters)?;
    Ok(format!("{start} {name} {rest} {arguments} {}", shared(grammar, &closing("call"))?))
}

/// Returns the expression for a call's `argument` elements, or for one `json` element if those
/// cannot express the schema.
fn arguments(grammar: &mut GrammarBuilder, schema: &Schema) -> Result<String> {
    let Some(arguments) = typed_arguments(schema) else {
        let open = grammar.tokens(opening("json", &[("type", "object")]))?;
        let object = json_object(grammar, schema)?;
        return Ok(format!("{open} {object} {}", grammar.tokens(closing("json"))?));
    };
    let (mut all, close) = (Vec::new(), shared(grammar, &closing("argument"))?);
    for Argument { key, is_required, forms } in arguments {
        let header = |kind| opening("argument", &[("key", key), ("type", kind)]);
        let mut choices = Vec::new();
        for Form { kind, value, is_terminal } in forms {
            let value = if is_terminal { grammar.terminal(&value)? } else { value };
            choices.push(format!("{} {value}", shared(grammar, &header(kind)[FIRST_VALUE + 1..])?));
        }
        let value = grammar.add(&format!("({}) {close}", choices.join(" | ")))?;
        let start = shared(grammar, &header("")[..FIRST_VALUE])?;
        let key = grammar.tokens(header("")[FIRST_VALUE..=FIRST_VALUE].into())?;
        all.push(Element { expression: format!("{start} {key} {value}"), is_required });
    }
    elements(grammar, schema, all, None)
}
