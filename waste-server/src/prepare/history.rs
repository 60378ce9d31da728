//! Rendering a conversation so that its prompt reuses the earlier ones, and the next can reuse it.

use serde_json::{Value, json};
use waste_model::Image;
use waste_model::tokenizer::{self, Request};
use waste_model::vision::Picture;

use super::prepared::PreparedRequest;
use crate::replay::{Context, DROPPED_THOUGHT, Origin, Splicer};
use crate::shared::Shared;

const THOUGHTS: &str = "reasoning_content";

/// Renders the conversation of one request, with the model's own tokens for its earlier replies.
pub(super) struct History<'a> {
    shared: &'a Shared,
    context: Context,
    /// The markup of each image.
    images: Vec<String>,
    /// What the parser of an earlier reply needs of the request.
    for_parser: Value,
    /// The most tokens in a prompt that leaves room for a reply, with one for each image.
    max_len: usize,
    max_tokens: usize,
}

impl<'a> History<'a> {
    /// `for_parser` is what the parser of the new reply needs of the request.
    pub fn new(
        shared: &'a Shared,
        request: &PreparedRequest,
        pictures: &[Picture],
        for_parser: &Value,
    ) -> Self {
        // The other keys apply to the new reply alone.
        let keys = ["tools", "thinking", "reasoning_effort", "chat_template_kwargs"];
        let expansion: usize = pictures.iter().map(|picture| picture.positions() - 1).sum();
        Self {
            shared,
            context: Context::new(&request.sampling, pictures),
            images: pictures.iter().map(|picture| Image::markup_for(picture.size())).collect(),
            for_parser: keys.into_iter().map(|key| (key, for_parser[key].clone())).collect(),
            max_len: shared.limits.context.saturating_sub(expansion + 1),
            max_tokens: request.max_tokens,
        }
    }

    /// Returns the prompt of a conversation, which is left as it was.
    pub fn prompt(&self, conversation: &mut Value) -> tokenizer::Result<Vec<u32>> {
        let Self { shared, context, for_parser, .. } = self;
        let (prompt, store) = (self.render(conversation)?, &shared.replies);
        if store.is_empty() || prompt.len() > self.max_len {
            return Ok(prompt);
        }
        // A client may have dropped thoughts in order to make room, so they never take all of it.
        let reserved = ((self.max_len - prompt.len()) / 2).min(self.max_tokens);
        let with_thoughts = self.render_with_thoughts(conversation);
        let (model, tokenizer) = (&shared.model, shared.tokenizer());
        let splicer = Splicer { model, tokenizer, store, context, request: for_parser };
        Ok(splicer.splice(&prompt, with_thoughts.as_deref(), self.max_len - reserved))
    }

    /// Describes `prompt`, so that its replies can be found again.
    pub fn origin(&self, prompt: &[u32]) -> Origin {
        Origin::new(&self.shared.replies, self.shared.tokenizer(), prompt, &self.context)
    }

    /// Returns how many tokens of `prompt` stay as they are when the user asks the next question, unless
    /// all do. The client sent the first `messages` of the conversation, and the server added the rest.
    pub fn lasting(
        &self,
        mut conversation: Value,
        messages: usize,
        prompt: &[u32],
    ) -> Option<usize> {
        let continued = usize::from(conversation["continue_final_message"] == true);
        for key in ["tool_choice", "response_format", "response_schema", "continue_final_message"] {
            conversation[key] = Value::Null;
        }
        let all = conversation["messages"].as_array_mut()?;
        all.truncate(messages.checked_sub(continued)?);
        all.extend(["assistant", "user"].map(|role| json!({"role": role, "content": "."})));
        let next = self.prompt(&mut conversation).ok()?;
        prompt.iter().zip(next).position(|(&now, next)| now != next)
    }

    fn render(&self, conversation: &Value) -> tokenizer::Result<Vec<u32>> {
        let request = Request::new(conversation).images(&self.images);
        Ok(self.shared.tokenizer().render(&request)?.into_ids())
    }

    /// Renders a conversation with a stand-in for the thoughts of each reply that lacks them, if any does.
    fn render_with_thoughts(&self, conversation: &mut Value) -> Option<Vec<u32>> {
        let continued = usize::from(conversation["continue_final_message"] == true);
        let messages =
            conversation["messages"].as_array()?.iter().enumerate().rev().skip(continued);
        let lacking = messages.filter(|(_, message)| lacks_thoughts(message)).map(|(at, _)| at);
        let lacking: Vec<_> = lacking.collect();
        if lacking.is_empty() || !self.shared.tokenizer().can_think() {
            return None;
        }
        let set = |conversation: &mut Value, thoughts: Value| {
            lacking
                .iter()
                .for_each(|&at| conversation["messages"][at][THOUGHTS] = thoughts.clone());
        };
        set(conversation, DROPPED_THOUGHT.into());
        let prompt = self.render(conversation).ok();
        set(conversation, Value::Null);
        prompt
    }
}

fn lacks_thoughts(message: &Value) -> bool {
    let is_text = |value: &Value| value.as_str().is_some_and(|text| !text.is_empty());
    let is_thought = |part: &Value| {
        is_text(&part["thinking"]) || (part["type"] == "reasoning" && is_text(&part["text"]))
    };
    message["role"] == "assistant"
        && ![THOUGHTS, "reasoning", "thinking"].iter().any(|key| is_text(&message[key]))
        && !message["content"].as_array().is_some_and(|parts| parts.iter().any(is_thought))
}
