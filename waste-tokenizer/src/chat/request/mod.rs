//! Chat requests in OpenAI's JSON. This module checks them, and a dialect renders them.

mod calls;
mod constraints;
mod content;
mod continued;
mod conversation;
mod fields;
mod results;
mod tool_choice;
mod variables;

use serde_json::Value;

pub(crate) use self::calls::{Arguments, Call, UNKNOWN_TOOL};
pub(crate) use self::constraints::{MAX_SCHEMA_BYTES, ReplyConstraints, Schema, Tool};
pub(crate) use self::content::Part;
pub use self::continued::Continued;
pub(crate) use self::conversation::{Conversation, Speaker, Turn};
use self::tool_choice::{ToolChoice, tool_name};
use super::ChatOptions;
use crate::nesting::{MAX_DEPTH, SHALLOW_DEPTH, is_deeper, with_stack};
use crate::{Error, Result};

/// A chat request in JSON, with the settings that only the calling program may choose.
///
/// | Key | Meaning |
/// |---|---|
/// | `messages` | As in OpenAI's API, with `reasoning_content` or `reasoning` for the model's turns |
/// | `tools` | The tools to declare |
/// | `add_generation_prompt` | Whether to open the model's turn; true by default |
/// | `continue_final_message` | Whether the reply [goes on with](Self::continued) the last message, which is the model's |
/// | `thinking` | Whether the model thinks first; by default, as its chat format has it |
/// | `reasoning_effort` | An [`Effort`](crate::Effort), of which the model gets the nearest that it has |
/// | `thinking_effort` | The same, but Kimi K3 takes only `low`, `high` and `max` here, and K3.1 also `medium` |
/// | `chat_template_kwargs` | Variables for a Jinja template. Its `enable_thinking` or `thinking` is the switch of any model |
/// | `tool_choice`, `response_format`, `response_schema` | Kimi K3's prompt announces them. The [grammar](crate::Tokenizer::reply_grammar) enforces them, and `parallel_tool_calls`, for any model |
/// | `documents`, `controls` | For a Jinja template |
///
/// Other keys are ignored. No string in the JSON can become a control token.
#[derive(Clone, Debug)]
#[must_use]
pub struct Request<'a> {
    pub(crate) json: &'a Value,
    pub(crate) options: ChatOptions,
    pub(crate) images: Option<Vec<String>>,
    pub(crate) placeholders: bool,
    /// The last ids of the rendered prompt, if the caller has given it.
    pub(crate) end_of_prompt: Option<Vec<u32>>,
}

impl<'a> Request<'a> {
    /// Makes a request with no images and today's date. It is checked when it is rendered.
    pub fn new(json: &'a Value) -> Self {
        Self {
            json,
            options: ChatOptions::new(),
            images: None,
            placeholders: false,
            end_of_prompt: None,
        }
    }

    /// Sets the date that templates see, as [`ChatOptions::date`] does.
    pub fn date(self, year: i16, month: i8, day: i8) -> Self {
        Self { options: self.options.date(year, month, day), ..self }
    }

    /// Sets the markup for each image, in the order of the prompt. Never pass a user's text.
    pub fn images(self, blocks: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { images: Some(blocks.into_iter().map(Into::into).collect()), ..self }
    }

    /// Whether `<|kimi_image_placeholder|>` in a text takes one of the [`images`](Self::images), as
    /// in Moonshot's encoder. By default it stays text.
    pub fn placeholders(self, take_images: bool) -> Self {
        Self { placeholders: take_images, ..self }
    }

    /// Gives the prompt that the reply follows. Its end tells the reply's parser and grammar whether a
    /// thought is open, which they would otherwise find out by rendering the request.
    pub fn prompt(self, ids: &[u32]) -> Self {
        const ENOUGH: usize = 32;
        Self { end_of_prompt: Some(ids[ids.len().saturating_sub(ENOUGH)..].into()), ..self }
    }

    /// The parts of messages that are images, in the order of the prompt. Each comes with its path,
    /// such as `messages[1].content[0]`.
    ///
    /// # Errors
    ///
    /// [`Error::Request`] if a message is malformed.
    pub fn image_parts(&self) -> Result<Vec<(String, &'a Value)>> {
        self.within_limits(|| self.find_images())
    }

    /// The message that the user has just sent, unless the conversation has gone on since. Only in
    /// that one is a recording or a file refused. Elsewhere the prompt has a note in its place.
    pub fn newest_question(&self) -> Option<&'a Value> {
        conversation::newest_question(self.json)
    }

    /// Runs `work`, which may recurse over the JSON, unless that is nested too deep.
    pub(crate) fn within_limits<T: Send>(
        &self,
        work: impl FnOnce() -> Result<T> + Send,
    ) -> Result<T> {
        let is_deep = is_deeper(self.json, SHALLOW_DEPTH);
        let mut fields = self.json.as_object().filter(|_| is_deep).into_iter().flatten();
        match fields.find(|(_, value)| is_deeper(value, MAX_DEPTH - 1)) {
            Some((key, _)) => {
                invalid_field(key, format!("is nested over the limit of {MAX_DEPTH} levels"))
            }
            None => with_stack(is_deep, work),
        }
    }

    fn find_images(&self) -> Result<Vec<(String, &'a Value)>> {
        let mut images = Vec::new();
        // The content of a turn that declares tools is not rendered.
        for turn in Conversation::read(self.json)?.turns.iter().filter(|turn| turn.tools.is_none())
        {
            for part in &turn.parts {
                if let &Part::Image(number) = part {
                    images.push((
                        format!("{}.content[{number}]", turn.path),
                        &turn.json["content"][number],
                    ));
                }
            }
        }
        Ok(images)
    }

    pub(crate) fn allows_calls(&self) -> bool {
        self.json["tool_choice"] != "none"
    }

    /// Whether the answer has to be JSON.
    pub(crate) fn wants_json(&self) -> bool {
        let format = &self.json["response_format"];
        match format.as_str().or(format["type"].as_str()) {
            Some(kind) => kind != "text",
            None => !self.json["response_schema"].is_null(),
        }
    }

    /// Returns the names of the declared tools that `tool_choice` lets the model call.
    pub(crate) fn callable_tools(&self) -> Vec<String> {
        let Ok(choice) = ToolChoice::read(&self.json["tool_choice"]) else { return Vec::new() };
        let tools = self.json["tools"].as_array().into_iter().flatten();
        tools.filter_map(tool_name).filter(|name| choice.allows(name)).map(Into::into).collect()
    }
}

/// Returns the schema of a `response_format` whose type is `json_schema`.
pub(crate) fn response_schema(request: &Value) -> &Value {
    let wrapper = &request["response_format"]["json_schema"];
    let places = [&request["response_schema"], &wrapper["schema"], &wrapper["json_schema"]];
    places.into_iter().find(|schema| !schema.is_null()).unwrap_or(wrapper)
}

/// Refuses a field that is malformed.
pub(crate) fn invalid_field<T>(field: impl Into<String>, reason: impl Into<String>) -> Result<T> {
    Err(Error::Request { field: field.into(), reason: reason.into(), is_unsupported: false })
}

/// Refuses a field that is well formed, but asks for something that this model lacks.
pub(crate) fn unsupported_field<T>(field: impl Into<String>, reason: &str) -> Result<T> {
    Err(Error::Request { field: field.into(), reason: reason.into(), is_unsupported: true })
}
