//! Kimi-Linear's prompts, with tools as Kimi K2 writes them.

use super::read::{Conversation, Speaker};
use super::{KIMI, refuse};
use crate::{Mode, Result, Segment, json};

/// The markers of turns.
pub(super) const TURNS: [&str; 5] =
    ["<|im_system|>", "<|im_user|>", "<|im_assistant|>", "<|im_middle|>", "<|im_end|>"];

pub(super) fn render(conversation: &Conversation) -> Result<Vec<Segment>> {
    let [system, user, assistant, middle, end] = TURNS;
    let [calls_begin, call_begin, arguments_begin, call_end, calls_end] = KIMI;
    let (markup, text) =
        (|s: &str| Segment::new(s, Mode::Markup), |s: &str| Segment::new(s, Mode::Text));
    let header = |marker, role| markup(&format!("{marker}{role}{middle}"));

    let mut out = Vec::new();
    if let Some(tools) = conversation.tools {
        out.extend([
            header(system, "tool_declare"),
            text(&json::compact(tools, false)),
            markup(end),
        ]);
    }
    // A call's name appears only in its id, so a client's own ids are replaced.
    let (mut ids, mut calls, mut results) = (Vec::new(), 0, 0);
    for turn in &conversation.turns {
        match turn.speaker {
            Speaker::System => out.push(header(system, "system")),
            Speaker::User => out.push(header(user, "user")),
            Speaker::Assistant => {
                let numbered = turn.calls.iter().zip(calls..);
                ids = numbered.map(|(call, n)| format!("functions.{}:{n}", call.name)).collect();
                (calls, results) = (calls + ids.len(), 0);
                out.push(header(assistant, "assistant"));
            }
            Speaker::Tool => {
                let Some(id) = ids.get(turn.answers.unwrap_or(results)) else {
                    return refuse(&turn.path, "answers no call");
                };
                results += 1;
                let result = format!("## Return of {id}\n{}", turn.text());
                out.extend([header(system, "tool"), text(&result), markup(end)]);
                continue;
            }
        }
        out.push(text(&turn.text()));
        if !turn.calls.is_empty() {
            out.push(markup(calls_begin));
            for (call, id) in turn.calls.iter().zip(&ids) {
                out.extend([markup(call_begin), text(id), markup(arguments_begin)]);
                out.extend([text(&call.arguments.text()), markup(call_end)]);
            }
            out.push(markup(calls_end));
        }
        out.push(markup(end));
    }
    out.extend(conversation.generation_prompt.then(|| header(assistant, "assistant")));
    Ok(out)
}
