//! Reads what a request says about thinking, and the variables that it gives to a chat template.

use serde_json::{Map, Value};

use super::{Conversation, Request, invalid_field};
use crate::Result;
use crate::chat::jinja::{EFFORT, SWITCHES};
use crate::chat::{Chat, ChatOptions, Effort};

pub(super) const KWARGS: &str = "chat_template_kwargs";

impl Request<'_> {
    /// Returns whether thinking is switched on or off, under any of the switch's names.
    pub(crate) fn thinking_switch(&self) -> Option<bool> {
        let of_template = SWITCHES.iter().find_map(|name| self.json[KWARGS][name].as_bool());
        of_template.or(self.json["thinking"].as_bool())
    }

    pub(crate) fn effort(&self) -> Result<Option<Effort>> {
        let given = ["thinking_effort", EFFORT].into_iter().find(|key| !self.json[key].is_null());
        let read = |key| match self.json[key].as_str().map(str::parse) {
            Some(Ok(effort)) => Ok(effort),
            _ => invalid_field(key, Effort::WORDS),
        };
        given.map(read).transpose()
    }

    /// Whether a model that thinks by default should do so before it answers.
    pub(crate) fn allows_thinking(&self) -> bool {
        let by_effort = || Some(self.effort().ok()??.thinks());
        self.thinking_switch().or_else(by_effort).unwrap_or(true)
    }

    /// Returns the options with which `chat` renders this request, apart from its thinking.
    pub(crate) fn chat_options(
        &self,
        conversation: &Conversation,
        chat: Chat,
    ) -> Result<ChatOptions> {
        let mut options = self.options.clone().generation_prompt(conversation.generation_prompt);
        if let Some(tools) = conversation.tools {
            options = options.variable("tools", tools.clone());
        }
        for key in ["documents", "controls"].into_iter().filter(|key| !self.json[key].is_null()) {
            options = options.variable(key, self.json[key].clone());
        }
        if !chat.is_template() {
            return Ok(options);
        }
        for (name, value) in self.variables()?.into_iter().flatten() {
            if ["messages", "tools"].contains(&name.as_str()) {
                return invalid_field(format!("{KWARGS}.{name}"), "belongs in the request itself");
            }
            options = options.variable(name, value.clone());
        }
        Ok(options)
    }

    fn variables(&self) -> Result<Option<&Map<String, Value>>> {
        match &self.json[KWARGS] {
            Value::Null => Ok(None),
            Value::Object(variables) => Ok(Some(variables)),
            _ => invalid_field(KWARGS, "must be an object"),
        }
    }
}
