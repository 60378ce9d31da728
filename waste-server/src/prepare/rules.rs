//! What a conversation demands of its reply: the tools that it may call, and the format of an answer.

use serde_json::{Value, json};
use waste_model::Constraint;
use waste_model::tokenizer::{Continued, Request};

use super::tokens::tokenizer_error;
use crate::api::{ApiError, FieldNames, Result, invalid};
use crate::shared::Shared;

/// The last tokens of a prompt that can say whether it leaves a thought open.
const END_OF_PROMPT: usize = 32;
/// The keys of a conversation that its grammar depends on, apart from its messages.
const KEYS: [&str; 7] = [
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "response_format",
    "response_schema",
    "thinking",
    "reasoning_effort",
];

/// As much of a conversation as its grammar is made from. It is kept in place of the grammar's text,
/// since a schema that does not compile has to be loosened.
pub(crate) struct ReplyRules {
    /// This is JSON text, which takes far less memory than its values.
    json: String,
    end_of_prompt: Vec<u32>,
    /// The tokens of an answer that the reply goes on with. The grammar starts before them.
    prefix: Vec<u32>,
    /// How the client spells the fields that an error of the compiler names.
    field_names: FieldNames,
}

impl ReplyRules {
    /// Checks the rules of a conversation, and returns them unless it has none.
    pub fn read(shared: &Shared, conversation: &Value) -> Result<Option<Self>> {
        // With a prompt given, the conversation is not rendered for this.
        let request = Request::new(conversation).prompt(&[]);
        if shared.tokenizer().reply_grammar(&request).map_err(refusal)?.is_none() {
            return Ok(None);
        }
        let declarations = conversation["messages"].as_array().into_iter().flatten();
        let declarations = declarations.filter(|message| message["tools"].is_array());
        let mut messages: Vec<_> =
            declarations.map(|m| json!({"role": m["role"], "tools": m["tools"]})).collect();
        let continued = continued_message(&request);
        let is_continued = continued.is_some();
        messages.extend(continued);
        let others = json!({
            "messages": messages,
            "continue_final_message": is_continued,
            "chat_template_kwargs": thinking_variables(conversation),
        });
        // The tools are written where they lie, since the budget has no room for another copy.
        let members = KEYS.map(|key| format!(r#""{key}":{},"#, conversation[key])).concat();
        let json = format!("{{{members}{}", &others.to_string()[1..]);
        let prefix = shared.tokenizer().reply_grammar_prefix(&request).map_err(refusal)?;
        Ok(Some(Self {
            json,
            end_of_prompt: Vec::new(),
            prefix,
            field_names: FieldNames::default(),
        }))
    }

    /// The same rules, for a reply that follows `prompt`.
    pub fn after(self, prompt: &[u32]) -> Self {
        Self { end_of_prompt: prompt[prompt.len().saturating_sub(END_OF_PROMPT)..].into(), ..self }
    }

    /// Has errors name their fields as `all` does. Only the names that they need are kept.
    pub fn name_fields_as(&mut self, all: &FieldNames) {
        for field in ["tools", "response_format"] {
            self.field_names.add(field, all.restate(invalid(field, "")).param.unwrap_or_default());
        }
    }

    pub fn text(&self) -> &str {
        &self.json
    }

    /// Returns `None` if nothing is demanded that needs a grammar, and none can be compiled.
    pub fn compile(&self, shared: &Shared) -> Result<Option<Constraint>> {
        self.constraint(shared).map_err(|error| self.field_names.restate(error))
    }

    fn constraint(&self, shared: &Shared) -> Result<Option<Constraint>> {
        let json: Value = serde_json::from_str(&self.json).map_err(ApiError::engine)?;
        let request = Request::new(&json).prompt(&self.end_of_prompt);
        let compile = |text: &str| shared.grammars()?.lark(text);
        let compiled = shared.tokenizer().compile_reply_grammar(&request, compile);
        let Some(mut constraint) = compiled.map_err(refusal)? else { return Ok(None) };
        if self.prefix.iter().any(|&token| constraint.accept(token).is_err()) {
            let reason = "does not allow the message that the reply is to go on with";
            return Err(invalid("response_format", reason));
        }
        Ok(Some(constraint))
    }
}

fn refusal(error: waste_model::tokenizer::Error) -> ApiError {
    tokenizer_error("messages", error)
}

/// A short message that ends in the same part as the one which the reply goes on with, if it does.
pub(super) fn continued_message(request: &Request) -> Option<Value> {
    request.continued().map(|part| match part {
        Continued::Thought => json!({"role": "assistant", "reasoning_content": "."}),
        _ => json!({"role": "assistant", "content": "."}),
    })
}

/// Those of a conversation's `chat_template_kwargs` that switch thinking.
pub(super) fn thinking_variables(conversation: &Value) -> Value {
    let variables = &conversation["chat_template_kwargs"];
    json!({
        "enable_thinking": variables["enable_thinking"].as_bool(),
        "thinking": variables["thinking"].as_bool(),
    })
}
