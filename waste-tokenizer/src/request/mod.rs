//! Requests in OpenAI's JSON, with tools, results and reasoning, to prompts.

pub(crate) mod grammar;
mod kimi;
mod read;
mod results;
mod template;
pub(crate) mod xtml;

use serde_json::Value;

use crate::nesting::{FEW_LEVELS, MOST_LEVELS, is_deeper, with_stack};
use crate::{ChatOptions, Error, Prompt, Result, Tokenizer};
use read::Conversation;

/// A chat request in JSON, and what only its caller may decide.
///
/// | Key | Meaning |
/// |---|---|
/// | `messages` | As in OpenAI's API, with `reasoning_content` or `reasoning` for the model's turns |
/// | `tools` | The tools to declare |
/// | `add_generation_prompt` | Whether to open the model's turn; true by default |
/// | `thinking` | Whether the model thinks first; by default, if it can |
/// | `thinking_effort` | Kimi K3: `low`, `high` or `max` |
/// | `tool_choice`, `response_format`, `response_schema` | Kimi K3 is told of them. The [grammar](Tokenizer::reply_grammar) holds any model to them, and to `parallel_tool_calls` |
/// | `documents`, `controls` | For a Jinja template |
///
/// Other keys are passed over. No string in the JSON can become a control token.
#[derive(Clone, Debug)]
#[must_use]
pub struct Request<'a> {
    json: &'a Value,
    options: ChatOptions,
    images: Option<Vec<String>>,
    placeholders: bool,
}

impl<'a> Request<'a> {
    /// A request with no images, dated by the clock. It is checked when it is rendered.
    pub fn new(json: &'a Value) -> Self {
        Self { json, options: ChatOptions::new(), images: None, placeholders: false }
    }

    /// As [`ChatOptions::date`].
    pub fn date(self, year: i16, month: i8, day: i8) -> Self {
        Self { options: self.options.date(year, month, day), ..self }
    }

    /// The markup that stands for each image, in the order of the prompt. Never pass a user's text.
    pub fn images(self, blocks: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { images: Some(blocks.into_iter().map(Into::into).collect()), ..self }
    }

    /// Whether `<|kimi_image_placeholder|>` in a text takes one of the [`images`](Self::images), as
    /// in Moonshot's encoder. By default it stays text.
    pub fn placeholders(self, take_images: bool) -> Self {
        Self { placeholders: take_images, ..self }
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

    /// Runs `work`, which may recurse over the JSON, unless that is nested too deep.
    pub(crate) fn within_limits<T: Send>(
        &self,
        work: impl FnOnce() -> Result<T> + Send,
    ) -> Result<T> {
        let is_deep = is_deeper(self.json, FEW_LEVELS);
        let mut fields = self.json.as_object().filter(|_| is_deep).into_iter().flatten();
        match fields.find(|(_, value)| is_deeper(value, MOST_LEVELS - 1)) {
            Some((key, _)) => {
                refuse(key, format!("is nested over the limit of {MOST_LEVELS} levels"))
            }
            None => with_stack(is_deep, work),
        }
    }

    fn find_images(&self) -> Result<Vec<(String, &'a Value)>> {
        let mut images = Vec::new();
        // A turn that declares tools shows nothing else.
        for turn in Conversation::read(self.json)?.turns.iter().filter(|turn| turn.tools.is_none())
        {
            for (number, part) in turn.parts.iter().enumerate() {
                if matches!(part, read::Part::Image) {
                    images.push((
                        format!("{}.content[{number}]", turn.path),
                        &turn.json["content"][number],
                    ));
                }
            }
        }
        Ok(images)
    }
}

/// How a model writes tools and thoughts, which its control tokens reveal.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Dialect {
    /// Kimi K3: the ids of [`XTML`].
    Xtml([u32; 4]),
    /// Kimi-Linear and K2: the ids of [`KIMI`].
    Kimi([u32; 5]),
    /// Granite: the id of [`GRANITE`].
    Granite(u32),
    /// No tools.
    Plain,
}

const XTML: [&str; 4] = ["<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"];
const KIMI: [&str; 5] = [
    "<|tool_calls_section_begin|>",
    "<|tool_call_begin|>",
    "<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
    "<|tool_calls_section_end|>",
];
const GRANITE: &str = "<|tool_call|>";
/// Plain text that Granite writes in place of that marker.
pub(crate) const GRANITE_TAGS: [&str; 2] = ["<function_call>", "<tool_call>"];

impl Dialect {
    pub fn of(tokenizer: &Tokenizer) -> Self {
        fn ids<const N: usize>(tokenizer: &Tokenizer, names: [&str; N]) -> Option<[u32; N]> {
            let ids = names.map(|name| tokenizer.control_id(name));
            ids.iter().all(Option::is_some).then(|| ids.map(Option::unwrap_or_default))
        }
        let kimi = || ids(tokenizer, kimi::TURNS).and(ids(tokenizer, KIMI)).map(Self::Kimi);
        let granite = || tokenizer.control_id(GRANITE).map(Self::Granite);
        ids(tokenizer, XTML).map(Self::Xtml).or_else(kimi).or_else(granite).unwrap_or(Self::Plain)
    }
}

pub(crate) fn render(tokenizer: &Tokenizer, request: &Request) -> Result<Prompt> {
    let (conversation, dialect) = (Conversation::read(request.json)?, Dialect::of(tokenizer));
    if !matches!(dialect, Dialect::Xtml(_)) {
        conversation
            .require_text_only(request.images.as_ref().is_some_and(|all| !all.is_empty()))?;
    }
    let segments = match dialect {
        Dialect::Xtml(_) => xtml::render(&conversation, request)?,
        Dialect::Kimi(_) => kimi::render(&conversation)?,
        Dialect::Granite(_) | Dialect::Plain => {
            let has_tools = matches!(dialect, Dialect::Granite(_));
            return template::render(tokenizer.chat()?, &conversation, request, has_tools);
        }
    };
    Prompt::encode(segments, tokenizer.encoder())
}

/// What a reply's parser must know of the request.
pub(crate) struct Expectation {
    pub thinking: bool,
    /// The names of the declared tools.
    pub tools: Vec<String>,
}

impl Request<'_> {
    pub(crate) fn expectation(&self) -> Expectation {
        let tools = self.json["tools"].as_array().into_iter().flatten();
        let name =
            |tool: &Value| Some(tool.get("function").unwrap_or(tool)["name"].as_str()?.into());
        Expectation {
            thinking: self.json["thinking"] != false,
            tools: tools.filter_map(name).collect(),
        }
    }
}

/// The schema of a `response_format` whose type is `json_schema`.
fn response_schema(request: &Value) -> &Value {
    let wrapper = &request["response_format"]["json_schema"];
    let places = [&request["response_schema"], &wrapper["schema"], &wrapper["json_schema"]];
    places.into_iter().find(|schema| !schema.is_null()).unwrap_or(wrapper)
}

fn refuse<T>(field: impl Into<String>, reason: impl Into<String>) -> Result<T> {
    Err(Error::Request { field: field.into(), reason: reason.into(), is_unsupported: false })
}

/// Refuses a field that is sound, and that another model would take.
fn lacks<T>(field: impl Into<String>, reason: &str) -> Result<T> {
    Err(Error::Request { field: field.into(), reason: reason.into(), is_unsupported: true })
}
