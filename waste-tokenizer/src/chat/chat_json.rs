//! `chat.json`, a chat format that puts a prefix and a suffix around the messages of each role.

use std::path::Path;

use serde::Deserialize;
use serde_json::{Value, json};

use super::{Effort, Renderer, Role, Segment, Turns};
use crate::text::load::read_json;
use crate::text::{Encoder, Mode};
use crate::{Error, Result};

#[derive(Deserialize)]
struct File {
    #[serde(alias = "System", alias = "SYSTEM")]
    system: Option<Affixes>,
    #[serde(alias = "User", alias = "USER")]
    user: Option<Affixes>,
    #[serde(alias = "Assistant", alias = "ASSISTANT")]
    assistant: Option<Affixes>,
    #[serde(alias = "Open", alias = "OPEN")]
    open: Option<String>,
    efforts: Option<Vec<String>>,
}

/// The markup around a message. The file has it as a list of two strings.
#[derive(Default, Deserialize)]
#[serde(from = "[String; 2]")]
pub(crate) struct Affixes {
    pub prefix: String,
    pub suffix: String,
}

impl From<[String; 2]> for Affixes {
    fn from([prefix, suffix]: [String; 2]) -> Self {
        Self { prefix, suffix }
    }
}

/// The contents of a `chat.json`.
pub(crate) struct ChatJson {
    system: Option<Affixes>,
    user: Affixes,
    assistant: Affixes,
    /// The generation prompt, which opens the model's turn.
    open: String,
    /// The efforts at which the model thinks, if they are not those of its dialect.
    efforts: Vec<Effort>,
}

impl ChatJson {
    /// Makes a format whose generation prompt is the assistant's prefix.
    pub fn new(system: Affixes, user: Affixes, assistant: Affixes) -> Self {
        let open = assistant.prefix.clone();
        Self { system: Some(system), user, assistant, open, efforts: Vec::new() }
    }

    pub fn to_json(&self) -> Value {
        let pair = |affixes: &Affixes| json!([affixes.prefix, affixes.suffix]);
        json!({
            "system": self.system.as_ref().map(pair),
            "user": pair(&self.user),
            "assistant": pair(&self.assistant),
            "open": self.open,
        })
    }

    /// Reads the file, or returns `None` if it describes no turn.
    pub fn read(path: &Path, encoder: &Encoder, controls_are_named: bool) -> Result<Option<Self>> {
        let File { system, user, assistant, open, efforts } = read_json(path)?;
        let user = user.unwrap_or_default();
        let assistant = assistant
            .unwrap_or(Affixes { prefix: open.clone().unwrap_or_default(), suffix: String::new() });
        let open = open.filter(|open| !open.is_empty()).unwrap_or_else(|| assistant.prefix.clone());
        if user.prefix.is_empty() && open.is_empty() {
            return Ok(None);
        }
        let level = |word: &String| {
            let unknown = || Error::unsupported(path, format!("{word:?} in `efforts`"));
            word.parse().ok().filter(|effort: &Effort| effort.thinks()).ok_or_else(unknown)
        };
        let efforts = efforts.iter().flatten().map(level).collect::<Result<_>>()?;
        let format = Self { system, user, assistant, open, efforts };
        match format.unknown_marker(encoder) {
            None => Ok(Some(format)),
            Some(marker) if controls_are_named => {
                Err(Error::unsupported(path, format!("{marker} is not a token of this model")))
            }
            Some(marker) => Err(Error::damaged(
                &path.with_file_name("specials.json"),
                format!("the file is missing, and chat.json needs it for {marker}"),
            )),
        }
    }

    /// Finds a `<|...|>` that is not a control token, and would reach the model as ordinary text.
    fn unknown_marker<'a>(&'a self, encoder: &'a Encoder) -> Option<&'a str> {
        let roles = self
            .system
            .iter()
            .chain([&self.user, &self.assistant])
            .flat_map(|a| [&a.prefix, &a.suffix]);
        let mut stretches = roles.chain([&self.open]).flat_map(|s| encoder.controls.split(s));
        stretches.find_map(|(text, _)| {
            let marker = &text[text.find("<|")?..];
            Some(&marker[..marker.find("|>")? + 2])
        })
    }

    fn of(&self, role: &Role) -> Result<&Affixes> {
        let affixes = match role {
            Role::System => self.system.as_ref(),
            Role::User => Some(&self.user),
            Role::Assistant => Some(&self.assistant),
            Role::Custom(_) => None,
        };
        let lacks = || Error::Conversation(format!("chat.json has no role {:?}", role.as_str()));
        affixes.ok_or_else(lacks)
    }
}

impl Renderer for ChatJson {
    fn efforts(&self) -> &[Effort] {
        &self.efforts
    }

    fn render(&self, _: &Encoder, turns: &Turns<'_>) -> Result<Vec<Segment>> {
        if let Some(name) = turns.options.variables.keys().next() {
            return Err(Error::Conversation(format!("chat.json has no variable {name:?}")));
        }
        if let Some(name) = turns.messages.iter().flat_map(|message| message.fields.keys()).next() {
            return Err(Error::Conversation(format!("chat.json has no field {name:?}")));
        }
        if turns.options.thinking.or(turns.options.effort.map(Effort::thinks)) == Some(true) {
            return Err(Error::Conversation("chat.json has no thinking switch".into()));
        }
        let markup = |text: &String| Segment::new(text, Mode::Markup);
        let mut segments =
            Vec::from_iter(turns.after_reply.then(|| markup(&self.assistant.suffix)));
        for message in turns.messages {
            let Affixes { prefix, suffix } = self.of(message.role())?;
            segments.push(markup(prefix));
            segments.extend_from_slice(&message.parts);
            segments.push(markup(suffix));
        }
        segments.extend(turns.options.generation_prompt.then(|| markup(&self.open)));
        Ok(segments)
    }
}
