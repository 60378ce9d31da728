//! Prompts by a model's own `chat.json` or Jinja template, with tools as Granite writes them.

use serde_json::Value;

use super::read::{Arguments, Call, Conversation, Speaker, Turn};
use super::{GRANITE, Request, lacks};
use crate::{Chat, Message, Prompt, Result, Role};

const NO_TOOLS: &str = "this model's chat format has no tools";

pub(super) fn render(
    chat: Chat,
    conversation: &Conversation,
    request: &Request,
    has_tools: bool,
) -> Result<Prompt> {
    let mut options = request.options.clone().generation_prompt(conversation.generation_prompt);
    if let Some(tools) = conversation.tools {
        if !has_tools {
            return lacks("tools", NO_TOOLS);
        }
        options = options.variable("tools", tools.clone());
    }
    for key in ["documents", "controls"].into_iter().filter(|key| !request.json[key].is_null()) {
        options = options.variable(key, request.json[key].clone());
    }
    let message = |turn: &Turn| {
        let role = match turn.speaker {
            _ if !has_tools && !turn.calls.is_empty() => return lacks(&turn.path, NO_TOOLS),
            Speaker::Tool if !has_tools => return lacks(&turn.path, NO_TOOLS),
            Speaker::Tool => Role::Custom("tool_response".into()),
            Speaker::System => Role::System,
            Speaker::User => Role::User,
            Speaker::Assistant => Role::Assistant,
        };
        let message = Message::new(role, turn.text());
        let calls: Vec<_> = turn.calls.iter().map(call).collect();
        Ok(match calls.is_empty() {
            true => message,
            false => message.markup(GRANITE).text(format!("[{}]", calls.join(", "))),
        })
    };
    chat.render(&conversation.turns.iter().map(message).collect::<Result<Vec<_>>>()?, &options)
}

fn call(call: &Call) -> String {
    let arguments = match &call.arguments {
        Arguments::Broken(text) => Value::from(*text).to_string(),
        members => members.text(),
    };
    format!(r#"{{"name": {}, "arguments": {arguments}}}"#, Value::from(call.name))
}
