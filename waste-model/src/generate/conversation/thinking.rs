//! Turns in which a model whose prompts are built in, as Kimi K3's are, thinks before it answers.

use serde_json::{Value, json};
use waste_tokenizer::{ReplyParser, Request, Tokenizer};

use crate::Result;

/// The chat format of a conversation that thinks, and what it must remember between turns.
#[derive(Clone, Debug)]
pub(super) struct Thinking {
    effort: Option<String>,
    /// The tokens that close the last reply, if it was cut short. The next prompt starts with them.
    pub closing: Vec<u32>,
}

impl Thinking {
    pub fn new(tokenizer: &Tokenizer, effort: Option<&str>) -> Result<Self> {
        let thinking = Self { effort: effort.map(str::to_owned), closing: Vec::new() };
        thinking.prompt(tokenizer, None, Vec::new(), "", &[]).map(|_| thinking)
    }

    pub fn effort(&self) -> Option<&str> {
        self.effort.as_deref()
    }

    /// The same settings, for a conversation whose last reply is complete.
    pub fn closed(self) -> Self {
        Self { closing: Vec::new(), ..self }
    }

    pub fn to_json(&self) -> Value {
        json!({"effort": self.effort, "closing": self.closing})
    }

    pub fn from_json(json: &Value) -> Option<Self> {
        let closing = serde_json::from_value(json["closing"].clone()).ok()?;
        Some(Self { effort: json["effort"].as_str().map(Into::into), closing })
    }

    /// The tokens that follow `earlier` to add a turn of the user, with the markup of its `images`.
    pub fn prompt(
        &self,
        tokenizer: &Tokenizer,
        system: Option<&str>,
        images: Vec<String>,
        text: &str,
        earlier: &[u32],
    ) -> Result<Vec<u32>> {
        let (system, effort, closing) = match earlier {
            [] => (system, self.effort.as_deref(), &[][..]),
            _ => (None, None, &self.closing[..]),
        };
        let parts = images.iter().map(|_| json!({"type": "image"}));
        let parts: Vec<_> = parts.chain([json!({"type": "text", "text": text})]).collect();
        let system = system.map(|text| json!({"role": "system", "content": text}));
        let user = json!({"role": "user", "content": parts});
        let messages: Vec<_> = system.into_iter().chain([user]).collect();
        let request = json!({"messages": messages, "thinking": true, "thinking_effort": effort});
        Ok([closing, tokenizer.render(&Request::new(&request).images(images))?.ids()].concat())
    }

    /// A parser that separates the thoughts of a reply from its answer.
    pub fn parser(tokenizer: &Tokenizer) -> ReplyParser<'_> {
        tokenizer.reply_parser(&Request::new(&json!({"thinking": true})))
    }
}
