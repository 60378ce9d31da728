//! Mends conversations that a chat format refuses, so that one odd message never blocks them.
//!
//! Formats refuse different things, and say so only in their own words. So the repairs are tried in
//! turn, from the least to the most invasive, and a conversation that renders is never changed.

use serde_json::Value;

use super::request::{Speaker, Turn};
use super::{Chat, ChatOptions, Message, Prompt, Role};
use crate::text::Mode;
use crate::{Error, Result};

/// Each repair is applied on top of those before it.
const REPAIRS: [fn(&mut Vec<Message>); 5] = [
    |_| {},
    |messages| stray_results_to_user(messages),
    start_with_user,
    |messages| alternate(messages, true),
    |messages| alternate(messages, false),
];

impl Chat<'_> {
    /// Renders `messages`, with the first repair that the format accepts if it refuses them as they
    /// are. If none helps, the error is that of the messages as they are.
    pub(crate) fn render_repaired(
        self,
        mut messages: Vec<Message>,
        options: &ChatOptions,
    ) -> Result<Prompt> {
        let refusal = match self.render(&messages, options) {
            Err(refusal @ Error::Conversation(_)) => refusal,
            other => return other,
        };
        for repair in REPAIRS {
            let before = messages.clone();
            repair(&mut messages);
            let is_changed = messages != before;
            drop(before);
            if is_changed && let Ok(prompt) = self.render(&messages, options) {
                return Ok(prompt);
            }
            let broken: Vec<_> = messages.iter().map(break_markers).collect();
            if broken != messages
                && let Ok(prompt) = self.render(&broken, options)
            {
                return Ok(prompt);
            }
        }
        Err(refusal)
    }
}

/// Converts a turn for a format that has no tools. Its calls or its result become plain text.
pub(crate) fn without_tools(turn: &Turn) -> Message {
    let text = turn.text();
    match turn.speaker {
        Speaker::System => Message::system(text),
        Speaker::User => Message::user(text),
        Speaker::Tool => Message::user(RESULT).text(text),
        Speaker::Assistant => {
            let calls = turn.calls.iter();
            let calls =
                calls.map(|call| format!("Tool call: {} {}", call.name, call.arguments.text()));
            let lines = Some(text).filter(|text| !text.is_empty()).into_iter().chain(calls);
            Message::assistant(lines.collect::<Vec<_>>().join("\n"))
        }
    }
}

/// What precedes a tool's result in a message of the user.
const RESULT: &str = "Tool result:\n";

fn has_calls(message: &Message) -> bool {
    message.fields.contains_key("tool_calls")
}

/// Turns the results that follow no call into messages of the user.
fn stray_results_to_user(messages: &mut [Message]) {
    let mut follows_call = false;
    for message in messages {
        match message.role() {
            Role::Custom(_) if follows_call => {}
            Role::Custom(_) => *message = joined(Message::user(RESULT), message),
            _ => follows_call = has_calls(message),
        }
    }
}

/// Adds an empty question to a conversation that does not start with one.
fn start_with_user(messages: &mut Vec<Message>) {
    let start = messages.iter().take_while(|message| *message.role() == Role::System).count();
    if messages.get(start).is_none_or(|first| *first.role() != Role::User) {
        messages.insert(start, Message::user(""));
    }
}

/// Gives the user all system messages but those at the start, and those too unless the format
/// `has_system_role`. Then it joins neighbours of one role.
fn alternate(messages: &mut Vec<Message>, has_system_role: bool) {
    for mut message in std::mem::take(messages) {
        let may_stay = has_system_role && messages.iter().all(|m| *m.role() == Role::System);
        if *message.role() == Role::System && !may_stay {
            message = joined(Message::user(""), &message);
        }
        let is_result = matches!(message.role(), Role::Custom(_));
        let can_join = |last: &mut Message| last.role() == message.role() && !has_calls(last);
        if let Some(mut last) = messages.pop_if(|last| !is_result && can_join(last)) {
            if [&last, &message].iter().all(|m| m.parts.iter().any(|part| !part.text.is_empty())) {
                last.push_text("\n\n");
            }
            last.fields.append(&mut message.fields);
            message = joined(last, &message);
        }
        messages.push(message);
    }
}

/// Appends the content of `more` to `message`.
fn joined(mut message: Message, more: &Message) -> Message {
    message.parts.extend_from_slice(&more.parts);
    message
}

/// Puts a space into text that looks like a marker. It could never become one, but some templates
/// refuse it.
fn break_markers(message: &Message) -> Message {
    let mut message = message.clone();
    let parts = message.parts.iter_mut().filter(|part| part.mode == Mode::Text);
    let fields = message.fields.values_mut().filter_map(|field| match field {
        Value::String(text) => Some(text),
        _ => None,
    });
    for text in parts.map(|part| &mut part.text).chain(fields) {
        *text = text.replace("<|", "< |").replace("<｜", "< ｜");
    }
    message
}
