//! Reading a request for `/api/generate`.

use std::sync::Arc;

use serde_json::{Value, json};
use waste_model::tokenizer::{self, Error::NoChatFormat};

use super::context::{Context, Kind};
use super::messages::{content, take_images, take_list, take_text};
use super::options;
use super::response::{Endpoint, Envelope};
use crate::api::{Chat, Completion, FieldNames, Input, Prompt, Result, unsupported};
use crate::protocols::fields::{Fields, take_template_variables};
use crate::protocols::protocol::Outcome;
use crate::protocols::thinking;
use crate::shared::Shared;

/// The one of Ollama's templates that this server follows. It gives the model the prompt as it is.
pub(super) const RAW_TEMPLATE: &str = "{{ .Prompt }}";

pub(super) fn read(shared: &Arc<Shared>, mut json: Value) -> Result<Outcome> {
    let mut envelope = Envelope::new(shared, Fields(&json), Endpoint::Generate)?;
    let question = Question::take(shared, &mut json)?;
    let variables = take_template_variables(&mut json)?;
    let fields = Fields(&json);
    if question.prompt.is_empty() && question.suffix.is_empty() && question.images.is_empty() {
        return Ok(envelope.loaded(fields));
    }
    // These ask for an image to be drawn.
    fields.refuse_unsupported(&[("width", json!(0)), ("height", json!(0)), ("steps", json!(0))])?;
    let is_raw = is_raw(fields)?;
    let mut names = FieldNames::default();
    let input = if is_raw || !question.suffix.is_empty() || !can_chat(shared) {
        Input::Completion(question.into_completion(is_raw)?)
    } else {
        let (mut conversation, context) = question.into_conversation(shared, &mut names);
        conversation["chat_template_kwargs"] = variables;
        envelope.context = Some(context);
        Input::Chat(Chat { conversation, thinking: thinking::read(fields)? })
    };
    Ok(envelope.generation(options::request(shared, fields, input, names)?))
}

/// Whether the client has put the prompt into the chat format itself.
fn is_raw(fields: Fields) -> Result<bool> {
    let is_raw = fields.boolean("raw")? == Some(true);
    match fields.get("template", "a string", Value::as_str)? {
        None | Some("") => Ok(is_raw),
        Some(RAW_TEMPLATE | "{{.Prompt}}") => Ok(true),
        Some(_) => {
            let reason =
                "the server has only the model's own; with `raw`, the prompt can be in any";
            Err(unsupported("template", reason))
        }
    }
}

/// Whether the model has a chat format. A base model has none, and just continues the prompt.
pub(super) fn can_chat(shared: &Shared) -> bool {
    // A dialect may have a format built in, which only a rendering shows.
    let trial = json!({"messages": [{"role": "user", "content": "Hi"}]});
    let render = || shared.tokenizer().render(&tokenizer::Request::new(&trial));
    shared.tokenizer().chat().is_ok() || !matches!(render(), Err(NoChatFormat))
}

/// The fields that say what the model is given, and in which form it answers.
struct Question {
    prompt: String,
    suffix: String,
    system: String,
    images: Vec<Value>,
    context: Context,
    response_format: Value,
}

impl Question {
    fn take(shared: &Shared, json: &mut Value) -> Result<Self> {
        Ok(Self {
            prompt: take_text(json, "prompt")?,
            suffix: take_text(json, "suffix")?,
            system: take_text(json, "system")?,
            images: take_images(json)?,
            context: Context::read(shared, &take_list(json, "context")?)?,
            response_format: options::response_format(json["format"].take())?,
        })
    }

    /// A prompt for the model to continue, outside any chat format.
    fn into_completion(self, is_raw: bool) -> Result<Completion> {
        // Editors send their usual system text along with a suffix, and Ollama leaves it out too.
        let needing_chat = [
            ("system", !self.system.is_empty() && self.suffix.is_empty()),
            ("context", !self.context.numbers().is_empty()),
            ("format", !self.response_format.is_null()),
        ];
        if let Some((name, _)) = needing_chat.into_iter().find(|&(_, is_given)| is_given) {
            let reason = "needs the model's chat format, and so cannot go with `raw` or `suffix`";
            return Err(unsupported(name, reason));
        }
        Ok(Completion {
            images: self.images,
            suffix: Some(self.suffix).filter(|suffix| !suffix.is_empty()),
            parse_special: is_raw.then_some(true),
            ..Completion::new(Prompt::Text(self.prompt))
        })
    }

    /// The library's conversation, and the same turns as the context that the response adds to.
    fn into_conversation(self, shared: &Shared, names: &mut FieldNames) -> (Value, Context) {
        let Self { prompt, system, images, mut context, response_format, .. } = self;
        let mut messages = context.messages(shared);
        if !system.is_empty() {
            context.set_system(shared, &system);
            messages.retain(|message| message["role"] != "system");
            messages.insert(0, Value::from_iter([("role", "system".into()), ("content", system)]));
        }
        context.push(shared, Kind::Prompt, &prompt);
        names.add("messages", "prompt");
        names.add(format!("messages[{}].content", messages.len()), "images");
        let content = content(images, prompt);
        messages.push(Value::from_iter([("role", "user".into()), ("content", content)]));
        let members = [("messages", messages.into()), ("response_format", response_format)];
        (Value::from_iter(members), context)
    }
}
