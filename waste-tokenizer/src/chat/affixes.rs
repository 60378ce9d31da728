//! `chat.json`: a prefix and a suffix for each role.

use std::path::Path;

use serde::Deserialize;

use super::{Renderer, Role, Segment, Turns};
use crate::encoder::{Encoder, Mode};
use crate::load::read_json;
use crate::{Error, Result};

#[derive(Deserialize)]
struct File {
    #[serde(alias = "System", alias = "SYSTEM")]
    system: Option<[String; 2]>,
    #[serde(alias = "User", alias = "USER")]
    user: Option<[String; 2]>,
    #[serde(alias = "Assistant", alias = "ASSISTANT")]
    assistant: Option<[String; 2]>,
    #[serde(alias = "Open", alias = "OPEN")]
    open: Option<String>,
}

pub(super) struct Affixes {
    system: Option<[String; 2]>,
    user: [String; 2],
    assistant: [String; 2],
    open: String,
}

impl Affixes {
    /// Gives `None` for a file that describes no turn.
    pub fn read(path: &Path, encoder: &Encoder, controls_are_named: bool) -> Result<Option<Self>> {
        let File { system, user, assistant, open } = read_json(path)?;
        let user = user.unwrap_or_default();
        let assistant = assistant.unwrap_or([open.clone().unwrap_or_default(), String::new()]);
        let open = open.filter(|open| !open.is_empty()).unwrap_or_else(|| assistant[0].clone());
        if user[0].is_empty() && open.is_empty() {
            return Ok(None);
        }
        let affixes = Self { system, user, assistant, open };
        match affixes.unknown_marker(encoder) {
            None => Ok(Some(affixes)),
            Some(marker) if controls_are_named => {
                Err(Error::unsupported(path, format!("{marker} is not a token of this model")))
            }
            Some(marker) => Err(Error::damaged(
                &path.with_file_name("specials.json"),
                format!("the file is missing, and chat.json needs it for {marker}"),
            )),
        }
    }

    /// A `<|...|>` that would be spelled out, which a model takes for text.
    fn unknown_marker<'a>(&'a self, encoder: &'a Encoder) -> Option<&'a str> {
        let roles = self.system.iter().chain([&self.user, &self.assistant]).flatten();
        let mut stretches = roles.chain([&self.open]).flat_map(|s| encoder.controls.split(s));
        stretches.find_map(|(text, _)| {
            let marker = &text[text.find("<|")?..];
            Some(&marker[..marker.find("|>")? + 2])
        })
    }

    fn of(&self, role: &Role) -> Result<&[String; 2]> {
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

impl Renderer for Affixes {
    fn render(&self, _: &Encoder, turns: &Turns<'_>) -> Result<Vec<Segment>> {
        if let Some(name) = turns.options.variables.keys().next() {
            return Err(Error::Conversation(format!("chat.json has no variable {name:?}")));
        }
        let markup = |text: &String| Segment::new(text, Mode::Markup);
        let mut segments = Vec::from_iter(turns.after_reply.then(|| markup(&self.assistant[1])));
        for message in turns.messages {
            let [prefix, suffix] = self.of(message.role())?;
            segments.push(markup(prefix));
            segments.extend_from_slice(&message.parts);
            segments.push(markup(suffix));
        }
        segments.extend(turns.options.generation_prompt.then(|| markup(&self.open)));
        Ok(segments)
    }
}
