//! Giving a conversation the server's system text and template variables, where it has none of its own.

use serde_json::{Value, json};

use crate::Settings;
use crate::api::{ApiError, Chat, FieldNames, Thinking};

/// The variables with which a template is told whether and how hard to think.
const THINKING_VARIABLES: [&str; 3] = ["enable_thinking", "thinking", "reasoning_effort"];

/// What has been added to a conversation.
pub(super) struct Added {
    system_message: bool,
}

/// Adds the defaults of `settings` to `chat`. A malformed conversation is left for its reader to refuse.
pub(super) fn apply(settings: &Settings, chat: &mut Chat) -> Added {
    let json = &mut chat.conversation;
    // Front ends with a text box for a variable send the switch as a string, which Jinja takes as true.
    for name in ["enable_thinking", "thinking"] {
        let text = json["chat_template_kwargs"][name].as_str().map(str::to_ascii_lowercase);
        if let Some(is_on) = text.and_then(|text| text.parse::<bool>().ok()) {
            json["chat_template_kwargs"][name] = is_on.into();
        }
    }
    let given = &json["chat_template_kwargs"];
    let sets_thinking = chat.thinking != Thinking::Default
        || THINKING_VARIABLES.iter().any(|name| !given[name].is_null());
    for (name, value) in &settings.template_variables {
        let given = &mut json["chat_template_kwargs"];
        let is_overruled = sets_thinking && THINKING_VARIABLES.contains(&name.as_str());
        if (given.is_object() || given.is_null()) && given[name].is_null() && !is_overruled {
            given[name] = value.clone();
        }
    }

    let lacks_system = |messages: &&mut Vec<Value>| {
        let is_system = |first: &Value| first["role"] == "system" || first["role"] == "developer";
        messages.first().is_some_and(|first| !is_system(first))
    };
    let Some((text, messages)) =
        settings.system.as_ref().zip(json["messages"].as_array_mut().filter(lacks_system))
    else {
        return Added { system_message: false };
    };
    messages.insert(0, json!({"role": "system", "content": text}));
    Added { system_message: true }
}

impl Added {
    /// Makes an error count the messages as the client does.
    pub fn restate(&self, error: ApiError) -> ApiError {
        let number = |param: &str| param.strip_prefix("messages[")?.split_once(']')?.0.parse().ok();
        let number: Option<usize> = error.param.as_deref().and_then(number);
        let mut names = FieldNames::default();
        if let Some(number @ 1..) = number.filter(|_| self.system_message) {
            names.add(format!("messages[{number}]"), format!("messages[{}]", number - 1));
        }
        names.restate(error)
    }
}
