//! Finds out, by trial renderings, which shape of messages a template needs.

use serde_json::{Value, json};

use crate::chat::{Chat, Message, Role, Segment, probe_options};

/// Texts that no template writes by itself.
const TEXT: &str = "trial_text";
const NAME: &str = "trial_name";
const VALUE: &str = "trial_value";

/// What a template needs so that it loses nothing of a conversation.
pub(in crate::chat) struct Demands {
    /// It is `None` if the template does not write calls.
    pub(super) calls: Option<CallDemands>,
    /// Whether it writes a system message that is not the first message.
    pub(super) writes_later_system: bool,
    pub(super) writes_tools: bool,
    /// Whether it fails on a tool without a description.
    pub(super) needs_descriptions: bool,
    /// Whether it fails on a choice of values whose default is not a string.
    pub(super) needs_text_defaults: bool,
}

/// What a template needs of a message that has tool calls.
pub(super) struct CallDemands {
    pub shape: CallShape,
    /// Whether it writes only the first call of a message.
    pub one_per_message: bool,
    /// Whether it takes both content and reasoning beside the calls.
    pub takes_content_and_reasoning: bool,
    pub ids: Ids,
}

/// The types of the parts of a message that has tool calls.
#[derive(Clone, Copy)]
pub(super) struct CallShape {
    /// Whether `arguments` is JSON text, and not an object.
    pub has_text_arguments: bool,
    /// Whether `content` has to be null.
    pub has_null_content: bool,
}

/// Which ids the calls and their results have in a prompt.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ids {
    /// Any will do.
    Given,
    /// A tool's name appears only in the id, which has to be `functions.NAME:NUMBER`.
    Named,
    /// The template makes such ids for the calls, and numbers them within their message. It takes
    /// those of the results as they are given.
    NamedByPlace,
}

impl CallShape {
    /// Returns a message of the model with `calls`, and with `text` if the shape allows content.
    pub fn message(self, text: &str, calls: Vec<Value>) -> Message {
        let message = Message::assistant(text).field("tool_calls", calls.into());
        if self.has_null_content { message.field("content", Value::Null) } else { message }
    }

    /// Returns a message that calls each of `names` with the one argument `key`.
    fn sample(self, text: &str, names: &[&str], key: &str, value: &str) -> Message {
        let arguments = match self.has_text_arguments {
            true => format!(r#"{{"{key}": "{value}"}}"#).into(),
            false => json!({key: value}),
        };
        self.message(text, names.iter().map(|name| call("call00000", name, &arguments)).collect())
    }
}

/// Returns an item of `tool_calls`.
pub(super) fn call(id: &str, name: &str, arguments: &Value) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}

impl Demands {
    pub fn probe(chat: Chat) -> Self {
        let with_tool = |function: Value| {
            let tools = json!([{"type": "function", "function": function}]);
            chat.render(&[Message::user("Hello")], &probe_options().variable("tools", tools)).ok()
        };
        let with_property = |property: Value| {
            let parameters = json!({"type": "object", "properties": {"key": property}});
            with_tool(json!({"name": NAME, "description": TEXT, "parameters": parameters}))
        };
        let plain = with_property(json!({"type": "string", "description": TEXT}));
        let choice = json!({"type": "integer", "description": TEXT, "enum": [1], "default": 1});
        let later_system = [Message::assistant("Hello"), Message::system(TEXT)];
        Self {
            calls: CallDemands::probe(chat),
            writes_later_system: trial(chat, later_system).is_some_and(|text| text.contains(TEXT)),
            writes_tools: plain.is_some_and(|prompt| prompt.text().contains(NAME)),
            needs_descriptions: with_tool(json!({"name": NAME, "parameters": {}})).is_none(),
            needs_text_defaults: with_property(choice).is_none(),
        }
    }
}

impl CallDemands {
    fn probe(chat: Chat) -> Option<Self> {
        let answered = |message| {
            let result = Message::new(Role::Custom("tool".into()), "Done");
            trial(chat, [message, result.field("tool_call_id", "call00000".into())])
        };
        let shapes = [(false, false), (true, false), (false, true), (true, true)];
        let (shape, one) =
            shapes.into_iter().find_map(|(has_text_arguments, has_null_content)| {
                let shape = CallShape { has_text_arguments, has_null_content };
                let text = answered(shape.sample("", &[NAME], "key", VALUE))?;
                text.contains(VALUE).then_some((shape, text))
            })?;
        let two = answered(shape.sample("", &[NAME; 2], "key", VALUE));
        let both = super::with_reasoning(shape.sample(TEXT, &[NAME], "key", VALUE), TEXT);
        Some(Self {
            shape,
            one_per_message: two.is_none_or(|text| text.matches(VALUE).count() < 2),
            takes_content_and_reasoning: answered(both).is_some(),
            ids: match one.contains(NAME) {
                false => Ids::Named,
                true if one.contains(&format!("functions.{NAME}:0")) => Ids::NamedByPlace,
                true => Ids::Given,
            },
        })
    }

    /// Returns two calls as the template writes them, to show to the model.
    pub fn example(&self, chat: Chat) -> Option<Vec<Segment>> {
        let question = Message::user("Hello");
        let calls = self.shape.sample("", &["FIRST_TOOL", "SECOND_TOOL"], "PARAMETER", "VALUE");
        let options = probe_options().thinking(false);
        let asked = chat.render(std::slice::from_ref(&question), &options).ok()?.segments;
        let whole =
            chat.render(&[question, calls], &options.generation_prompt(false)).ok()?.segments;
        let reply = &whole[whole.iter().zip(&asked).take_while(|(a, b)| a == b).count()..];
        Some(reply.strip_suffix(chat.format.closing.segments()).unwrap_or(reply).into())
    }
}

/// Returns the prompt for a question and then `messages`, unless the template refuses them.
fn trial(chat: Chat, messages: [Message; 2]) -> Option<String> {
    let messages: Vec<_> = [Message::user("Hello")].into_iter().chain(messages).collect();
    chat.render(&messages, &probe_options()).ok().map(|prompt| prompt.text())
}
