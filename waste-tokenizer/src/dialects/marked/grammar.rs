//! The grammar of a reply: a thought, and then an answer, calls or both.

use super::arguments::tagged_arguments;
use super::{Body, Calls, END_THINK, MAX_GAP, Start, Syntax, THINK};
use crate::Result;
use crate::chat::request::{Tool, unsupported_field};
use crate::dialects::arguments::json_object;
use crate::dialects::grammar::{ANY_TEXT, GrammarBuilder, ReplySyntax, json_matching};

pub(super) fn syntax(
    syntax: &Syntax,
    start: Start,
    grammar: &mut GrammarBuilder,
) -> Result<ReplySyntax> {
    let line_feeds =
        |most: usize| if most == 0 { String::new() } else { format!(r"/\n{{0,{most}}}/") };
    let before_answer = match start {
        Start::InThought => grammar.text_until(ANY_TEXT, END_THINK)?,
        Start::MayThink => {
            let open = grammar.text_until(&line_feeds(MAX_GAP), THINK)?;
            format!("({open} {})?", grammar.text_until(ANY_TEXT, END_THINK)?)
        }
        Start::AfterThought | Start::NeverThinks => String::new(),
    };
    let constraints = grammar.constraints;
    let gap = if syntax.pads_thoughts && start != Start::NeverThinks { MAX_GAP } else { 0 };
    let mut choices = Vec::new();
    if let Some(calls) = &syntax.calls {
        let opening = calls.section.map_or(calls.open, |[open, _]| open);
        if let Some(rest) = after_opening(calls, grammar)? {
            let may_answer_first = !constraints.must_call && constraints.answer.is_none();
            let lead = line_feeds(calls.lead.clamp(gap, MAX_GAP));
            let before = if may_answer_first { ANY_TEXT } else { &lead };
            choices.push(format!("{} {rest}", grammar.text_until(before, opening)?));
        }
        if !constraints.must_call && constraints.answer.is_none() {
            choices.push(grammar.text_without(&[opening])?);
        }
    } else if constraints.must_call {
        return unsupported_field("tools", "this model's chat format has no tools");
    } else if constraints.answer.is_none() {
        choices.push(grammar.text_without(&[])?);
    }
    if let Some(schema) = constraints.answer.as_ref().filter(|_| !constraints.must_call) {
        choices.push(format!("{} {}", line_feeds(gap), json_matching(schema)));
    }
    Ok(ReplySyntax { before_answer, body: Some(choices.join(" | ")), ..ReplySyntax::default() })
}

/// Returns the expression for the calls after their first marker, or `None` if none is allowed.
fn after_opening(calls: &Calls, grammar: &mut GrammarBuilder) -> Result<Option<String>> {
    let Calls { section, section_gap, open, separator, .. } = calls;
    let next = grammar.markup(&format!("{separator}{open}"));
    let bodies = grammar.calls(&next, |grammar, tool| after_open(calls, grammar, tool))?;
    Ok(bodies.map(|bodies| match section {
        None => bodies,
        Some([_, close]) => {
            let [first, last] = [open, close].map(|m| grammar.markup(&format!("{section_gap}{m}")));
            format!("{first} {bodies} {last}")
        }
    }))
}

/// Returns the expression for a call of `tool` after its opening marker.
fn after_open(calls: &Calls, grammar: &mut GrammarBuilder, tool: &Tool) -> Result<String> {
    match &calls.body {
        Body::Json(body) => {
            let head = (body.head)(grammar, tool.name);
            let arguments = json_object(grammar, &tool.parameters)?;
            let tail = grammar.markup(&format!("{}{}", body.tail, calls.close));
            Ok(format!("{head} {arguments} {tail}"))
        }
        Body::Tagged(tags) => {
            let spaced = |marker: &str| match marker {
                "" => String::new(),
                _ => format!("{}{marker}", tags.gap),
            };
            let name = grammar.around(&spaced(tags.name[0]), tool.name, tags.name[1]);
            let arguments = tagged_arguments(tags, tool, grammar)?;
            let tail = spaced(tags.end) + &spaced(calls.close);
            let mut rest = format!("{arguments} {}", grammar.markup(&tail));
            let required = tool.parameters.json["required"].as_array();
            if tags.pads_empty && required.is_none_or(Vec::is_empty) {
                rest = format!("({rest} | {})", grammar.markup(&spaced(&tail)));
            }
            Ok(format!("{name} {rest}"))
        }
    }
}
