//! Converts the model's tool calls, and their results, into the messages that a template needs.

use serde_json::{Value, json};

use super::demands::{CallDemands, Ids, call};
use super::{named, with_reasoning};
use crate::chat::request::{Arguments, Turn};
use crate::chat::{Message, Role};

/// Converts a turn that has calls, and the `results` that follow it. `earlier` counts the calls of
/// the turns before.
pub(super) fn messages(
    turn: &Turn,
    results: &[Turn],
    earlier: usize,
    demands: &CallDemands,
) -> Vec<Message> {
    let ids: Vec<_> = (0..turn.calls.len()).map(|at| id(turn, at, earlier, demands.ids)).collect();
    let calls = turn.calls.iter().zip(&ids).enumerate();
    let calls = calls.map(|(at, (made, id))| call(id, made.name, &arguments(turn, at, demands)));
    let calls: Vec<_> = calls.collect();
    // A result that names no call answers the one in its own place.
    let results = results.iter().enumerate().map(|(place, result)| {
        let at = result.answers.unwrap_or(place).min(ids.len() - 1);
        (at, self::result(result).field("tool_call_id", ids[at].as_str().into()))
    });
    let mut results = results.peekable();

    let (mut text, mut thought) = (turn.text(), turn.reasoning.to_string());
    if !demands.takes_content_and_reasoning && !text.is_empty() && !thought.is_empty() {
        thought = format!("{thought}\n\n{}", std::mem::take(&mut text));
    }
    let mut messages = Vec::new();
    if demands.shape.has_null_content && !text.is_empty() {
        messages.push(Message::assistant(&text));
    }
    let size = if demands.one_per_message { 1 } else { calls.len() };
    for (number, group) in calls.chunks(size).enumerate() {
        let message = demands.shape.message(&std::mem::take(&mut text), group.into());
        messages.push(with_reasoning(named(message, turn), &std::mem::take(&mut thought)));
        while let Some((_, result)) = results.next_if(|(at, _)| *at < (number + 1) * size) {
            messages.push(result);
        }
    }
    messages
}

/// Converts a tool's result.
pub(super) fn result(turn: &Turn) -> Message {
    let message = named(Message::new(Role::Custom("tool".into()), turn.text()), turn);
    message.field("tool_call_id", turn.json["tool_call_id"].as_str().unwrap_or_default().into())
}

fn id(turn: &Turn, at: usize, earlier: usize, ids: Ids) -> String {
    let (call, prefix) = (&turn.calls[at], format!("functions.{}:", turn.calls[at].name));
    match (ids, &call.id) {
        (Ids::NamedByPlace, _) => format!("{prefix}{at}"),
        (_, Some(id)) if ids == Ids::Given || id.starts_with(&prefix) => id.clone(),
        (Ids::Named, _) => format!("{prefix}{}", earlier + at),
        (Ids::Given, _) => format!("call{:05}", earlier + at),
    }
}

fn arguments(turn: &Turn, at: usize, demands: &CallDemands) -> Value {
    let arguments = &turn.calls[at].arguments;
    if demands.shape.has_text_arguments {
        return turn.calls[at].spelling.map_or_else(|| arguments.text().into(), Value::from);
    }
    let object = match arguments {
        Arguments::Members(_) => serde_json::from_str(&arguments.text()).ok(),
        Arguments::Broken(_) => None,
    };
    // The template iterates over an object, so text that is not one becomes its only member.
    object.unwrap_or_else(|| json!({"arguments": arguments.text()}))
}
