//! Thinking in a conversation whose chat format is a Jinja template.

use serde_json::{Value, json};
use waste_tokenizer::{ChatOptions, Effort, ReplyParser, Request, Tokenizer};

/// What a conversation tells its template about thinking, and must remember between turns.
#[derive(Clone, Debug, Default)]
pub(super) struct TemplateThinking {
    /// Whether the model is asked to think, at the template's own effort unless `effort` is set.
    pub is_on: bool,
    pub effort: Option<Effort>,
    /// The tokens that close a thought in which the last reply was cut short.
    pub closing: Vec<u32>,
}

impl TemplateThinking {
    /// Adds the switch and the effort to `options`.
    pub fn apply(&self, options: ChatOptions) -> ChatOptions {
        match self.effort {
            Some(effort) => options.effort(effort),
            None if self.is_on => options.thinking(true),
            None => options,
        }
    }

    /// Keeps the tokens that close a reply, but for the last. That ends the turn, which the template
    /// does in its own way.
    pub fn keep_closing(&mut self, mut closing: Vec<u32>) {
        closing.pop();
        self.closing = closing;
    }

    pub fn to_json(&self) -> Value {
        json!({"on": self.is_on, "effort": self.effort.map(Effort::as_str), "closing": self.closing})
    }

    pub fn from_json(json: &Value) -> Self {
        Self {
            is_on: json["on"] == true,
            effort: json["effort"].as_str().and_then(|word| word.parse().ok()),
            closing: serde_json::from_value(json["closing"].clone()).unwrap_or_default(),
        }
    }

    /// A parser that separates the thoughts of the reply to `prompt` from its answer.
    pub fn parser<'t>(tokenizer: &'t Tokenizer, prompt: &[u32]) -> ReplyParser<'t> {
        tokenizer.reply_parser(&Request::new(&json!({"tool_choice": "none"})).prompt(prompt))
    }
}
