//! The grammar of Kimi K3's replies.

use super::arguments::{Argument, Form, typed_arguments};
use super::{closing, opening};
use crate::Result;
use crate::chat::request::{Schema, Tool};
use crate::dialects::grammar::{GrammarBuilder, ReplySyntax, json_matching};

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

fn call(grammar: &mut GrammarBuilder, Tool { name, parameters }: &Tool) -> Result<String> {
    // The header's last three segments are the index, its closing quote and the separator. The
    // model chooses the index, so a pattern takes its place.
    let mut header = opening("call", &[("tool", name), ("index", "1")]);
    let rest = header.split_off(header.len() - 3).split_off(1);
    let (header, rest) = (grammar.tokens(header)?, grammar.tokens(rest)?);
    let arguments = arguments(grammar, parameters)?;
    Ok(format!("{header} /[1-9][0-9]?/ {rest} {arguments} {}", grammar.tokens(closing("call"))?))
}

/// Returns the expression for a call's `argument` elements, or for one `json` element if those
/// cannot express the schema.
fn arguments(grammar: &mut GrammarBuilder, schema: &Schema) -> Result<String> {
    let Some(arguments) = typed_arguments(schema) else {
        let open = grammar.tokens(opening("json", &[("type", "object")]))?;
        return Ok(format!(
            "{open} {} {}",
            json_matching(schema),
            grammar.tokens(closing("json"))?
        ));
    };
    let (mut all, close) = (String::new(), grammar.tokens(closing("argument"))?);
    for Argument { key, is_required, forms } in arguments {
        let mut choices = Vec::new();
        for Form { kind, value } in forms {
            let open = grammar.tokens(opening("argument", &[("key", key), ("type", kind)]))?;
            choices.push(grammar.add(&format!("{open} {value} {close}"))?);
        }
        all += &format!("({}){} ", choices.join(" | "), if is_required { "" } else { "?" });
    }
    Ok(all)
}
