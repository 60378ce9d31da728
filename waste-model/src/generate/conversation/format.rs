//! How a conversation writes its prompts and reads its replies.

use serde_json::{Value, json};
use waste_tokenizer::{Chat, ChatOptions, Effort, Message, Mode, ReplyParser, Tokenizer};

use super::templated::TemplateThinking;
use super::thinking::Thinking;
use crate::generate::generator::common_len;
use crate::{Generation, Image, Model, ReplyInProgress, Result, Session};

/// A chat format with a conversation's settings, and what the last reply has left open.
#[derive(Clone, Debug)]
pub(super) struct Format<'m> {
    pub tokenizer: &'m Tokenizer,
    pub chat: Option<Chat<'m>>,
    pub system: Option<String>,
    pub options: ChatOptions,
    /// The format of a model that thinks, if that is not a template. `chat` is then `None`.
    pub thinking: Option<Thinking>,
    pub templated: TemplateThinking,
}

impl<'m> Format<'m> {
    pub fn raw(tokenizer: &'m Tokenizer) -> Self {
        let (options, templated) = (ChatOptions::new(), TemplateThinking::default());
        Self { tokenizer, chat: None, system: None, options, thinking: None, templated }
    }

    /// The model's chat format with this one's system text and options. Its template decides on thinking.
    pub fn with_chat(&self) -> Result<Self> {
        let (chat, templated) = (Some(self.tokenizer.chat()?), TemplateThinking::default());
        Ok(Self { chat, thinking: None, templated, ..self.clone() })
    }

    pub fn with_thinking(&self, effort: Option<&str>) -> Result<Self> {
        let tokenizer = self.tokenizer;
        if tokenizer.can_think() && tokenizer.chat().is_ok_and(|chat| chat.is_template()) {
            let effort = effort.map(str::parse::<Effort>).transpose()?;
            let templated = TemplateThinking { is_on: true, effort, closing: Vec::new() };
            return Ok(Self { templated, ..self.with_chat()? });
        }
        let thinking = Some(Thinking::new(tokenizer, effort)?);
        Ok(Self { chat: None, thinking, templated: TemplateThinking::default(), ..self.clone() })
    }

    pub fn without_thinking(&self) -> Result<Self> {
        let templated = TemplateThinking { effort: Some(Effort::None), ..Default::default() };
        Ok(Self { templated, ..self.with_chat()? })
    }

    pub fn is_raw(&self) -> bool {
        self.chat.is_none() && self.thinking.is_none()
    }

    pub fn is_template(&self) -> bool {
        self.chat.is_some_and(|chat| chat.is_template())
    }

    pub fn template_may_think(&self) -> bool {
        self.tokenizer.can_think() && self.is_template()
    }

    /// Whether a reply may have thoughts.
    pub fn may_think(&self) -> bool {
        self.thinking.is_some() || self.template_may_think()
    }

    /// Whether the prompts depend on a setting for thinking.
    pub fn has_switch(&self) -> bool {
        self.tokenizer.can_think() && !self.is_raw()
    }

    /// The tokens that follow `earlier` to add a turn of the user, and open the turn of the model.
    pub fn render(&self, text: &str, images: &[Image], earlier: &[u32]) -> Result<Vec<u32>> {
        let blocks: Vec<_> = images.iter().map(Image::markup).collect();
        if let Some(thinking) = &self.thinking {
            let system = self.system.as_deref();
            return thinking.prompt(self.tokenizer, system, blocks, text, earlier);
        }
        let user = blocks.iter().fold(Message::user(""), Message::markup).text(text);
        let options = self.templated.apply(self.options.clone());
        Ok(match (self.chat, earlier) {
            (None, _) => self.tokenizer.encode(&(blocks.concat() + text), Mode::Markup)?,
            (Some(chat), []) => {
                let messages: Vec<_> =
                    self.system.iter().map(Message::system).chain([user]).collect();
                chat.render(&messages, &options)?.into_ids()
            }
            // A state that the C engine saved already holds the tokens that close its last reply.
            (Some(chat), [.., Session::UNKNOWN_TOKEN]) => {
                chat.follow_up(&self.closing(chat, &[])?, &[user], &options)?
            }
            (Some(chat), seen) => {
                let closing = &self.templated.closing[..];
                let ids = match closing {
                    [] => chat.follow_up(seen, &[user], &options)?,
                    _ if chat.is_template() => chat.follow_up(closing, &[user], &options)?,
                    // The last reply was in the built-in format for thinking, which has closed it all.
                    _ => chat.follow_up(&self.closing(chat, &[])?, &[user], &options)?,
                };
                [closing, &ids].concat()
            }
        })
    }

    /// The tokens with which `chat` ends a turn of the model, but for any that `seen` ends with.
    pub fn closing(&self, chat: Chat, seen: &[u32]) -> Result<Vec<u32>> {
        let options = self.templated.apply(self.options.clone());
        Ok(chat.follow_up(seen, &[], &options.generation_prompt(false))?)
    }

    /// Remembers the tokens that close the markup which the last reply has left open.
    pub fn keep_closing(&mut self, closing: Vec<u32>) {
        let is_template = self.is_template();
        match &mut self.thinking {
            Some(thinking) => thinking.closing = closing,
            None if is_template => self.templated.keep_closing(closing),
            None => self.templated.closing = closing,
        }
    }

    /// The markup around the message of a first prompt.
    pub fn frame(&self) -> Result<Frame> {
        let (one, other) = (self.render("a", &[], &[])?, self.render("1", &[], &[])?);
        let same_end = one.iter().rev().zip(other.iter().rev()).take_while(|(a, b)| a == b).count();
        let ending = &one[one.len() - same_end..];
        // Text that directly follows a message may share a token with it.
        let control = ending.iter().position(|&id| self.tokenizer.is_control(id)).unwrap_or(0);
        Ok(Frame { head: one[..common_len(&one, &other)].into(), ending: ending[control..].into() })
    }

    /// This format as it was set for thinking when it wrote `prompt`, and the tokens that end its prompts.
    /// It is `None` if the format has no such setting, or if the prompt does not show it.
    pub fn as_it_wrote(&self, prompt: &[u32]) -> Option<(Self, Vec<u32>)> {
        if !self.has_switch() {
            return None;
        }
        // The last wins among those that end in the same way.
        let settings = [self.with_chat(), self.without_thinking(), self.with_thinking(None)];
        let formats = settings.into_iter().flatten().chain([self.clone()]);
        let endings = formats.filter_map(|format| format.frame().ok().map(|f| (format, f.ending)));
        endings.filter(|(_, ending)| prompt.ends_with(ending)).max_by_key(|(_, end)| end.len())
    }

    /// The format that reads the reply to `prompt`. A template's parser needs only the prompt itself.
    pub fn for_reply_to(&self, prompt: &[u32]) -> Self {
        let earlier = if self.is_template() { None } else { self.as_it_wrote(prompt) };
        earlier.map_or_else(|| self.clone(), |(format, _)| format)
    }

    /// An empty reply to `prompt` that also ends where the chat format ends a turn.
    pub fn start_reply(
        &self,
        model: &'m Model,
        generation: &Generation,
        prompt: &[u32],
    ) -> Result<ReplyInProgress<'m>> {
        let mut generation = generation.clone();
        if let Some(chat) = self.chat {
            generation = generation.stop_ids(chat.stop_ids());
            generation = generation.stop_text(chat.stop_text().unwrap_or_default());
        }
        let reply = ReplyInProgress::new(model, &generation)?;
        Ok(self.parser(prompt).into_iter().fold(reply, ReplyInProgress::parser))
    }

    /// What separates the thoughts of the reply to `prompt` from its answer, if it may have any.
    pub fn parser(&self, prompt: &[u32]) -> Option<ReplyParser<'m>> {
        match self.thinking {
            Some(_) => Some(Thinking::parser(self.tokenizer)),
            None => {
                self.template_may_think().then(|| TemplateThinking::parser(self.tokenizer, prompt))
            }
        }
    }

    pub fn to_note(&self) -> Value {
        let thinking = self.thinking.as_ref().map(Thinking::to_json);
        let mut note = json!({"raw": self.is_raw(), "system": self.system, "thinking": thinking});
        if self.template_may_think() || !self.templated.closing.is_empty() {
            note["template"] = self.templated.to_json();
        }
        note
    }

    /// Takes the settings of a saved conversation. It keeps its own if that has none, or has not begun.
    pub fn read_note(&mut self, note: &Value, has_begun: bool) {
        self.thinking = match note["raw"].as_bool().filter(|_| has_begun) {
            None => {
                self.templated.closing.clear();
                self.thinking.take().map(Thinking::closed)
            }
            Some(is_raw) => {
                self.system = note["system"].as_str().map(Into::into);
                self.templated = TemplateThinking::from_json(&note["template"]);
                let thinking = Thinking::from_json(&note["thinking"]);
                self.chat = self.tokenizer.chat().ok().filter(|_| !is_raw && thinking.is_none());
                thinking
            }
        };
    }
}

/// What a format puts around the first message.
pub(super) struct Frame {
    /// All that goes before it, with the system turn and perhaps the effort of thinking.
    pub head: Vec<u32>,
    /// What opens the reply, and perhaps its thoughts.
    pub ending: Vec<u32>,
}
