//! Renders conversations into prompts by a model's chat format, which is a [`chat_json`] file or a
//! [`jinja`] template. [`built_in`] has templates for models that are released without one.
//! [`request`] reads conversations from OpenAI's JSON, and [`adapter`] puts them into the shape that a
//! template needs. [`repair`] mends those that a format refuses.

mod adapter;
pub(crate) mod built_in;
mod chat_json;
mod effort;
mod jinja;
mod message;
mod repair;
pub(crate) mod request;

use std::path::PathBuf;
use std::sync::OnceLock;
use std::{fmt, io};

pub use effort::Effort;
pub use message::{ChatOptions, Message, Prompt, Role, Segment};

use self::adapter::Demands;
pub(crate) use self::chat_json::{Affixes, ChatJson};
use self::jinja::Template;
pub(crate) use self::jinja::random_digits;
pub(crate) use self::repair::without_tools;
use crate::text::Encoder;
use crate::text::load::{Config, Files, read_text};
use crate::{Error, Result};

/// A kind of chat format, which turns messages into segments.
trait Renderer: Send + Sync {
    fn render(&self, encoder: &Encoder, turns: &Turns<'_>) -> Result<Vec<Segment>>;

    /// Returns the text of the template, if the format is one.
    fn source(&self) -> Option<&str> {
        None
    }

    /// Returns the efforts that the format lists for a dialect which writes its prompts itself.
    fn efforts(&self) -> &[Effort] {
        &[]
    }

    /// Returns the efforts that the format itself accepts, from the lowest.
    fn own_efforts(&self, _: &Encoder) -> Vec<Effort> {
        Vec::new()
    }
}

/// The messages that a [`Renderer`] is to render.
struct Turns<'a> {
    /// Whether the output continues from the end of a reply, instead of starting a conversation.
    after_reply: bool,
    messages: &'a [Message],
    options: &'a ChatOptions,
}

/// A model's chat format, or the reason why it cannot be used.
pub(crate) enum ChatFormat {
    Usable(UsableFormat),
    Unusable { path: PathBuf, what: String },
    Missing { path: PathBuf },
}

pub(crate) struct UsableFormat {
    renderer: Box<dyn Renderer>,
    /// Whether it stands in for a file that the model lacks.
    is_built_in: bool,
    /// The segments and ids that end one of the model's turns.
    closing: Prompt,
    stop_ids: Vec<u32>,
    stop_text: Option<String>,
    /// What the template demands of a request. It is found out when the first one comes.
    demands: OnceLock<Demands>,
}

impl ChatFormat {
    pub fn read(
        files: &Files,
        config: &Config,
        encoder: &Encoder,
        eos: Option<u32>,
    ) -> Result<Option<Self>> {
        let usable = read_renderer(files, config, encoder).and_then(|renderer| {
            let is_built_in = renderer.is_none();
            let renderer = renderer.map(Ok).or_else(|| built_in_renderer(config, encoder));
            let format = renderer.map(|renderer| UsableFormat::new(renderer?, encoder, eos));
            Ok(format.transpose()?.map(|format| UsableFormat { is_built_in, ..format }))
        });
        match usable {
            Err(Error::Unsupported { path, what }) => Ok(Some(Self::Unusable { path, what })),
            other => Ok(other?.map(Self::Usable)),
        }
    }

    pub fn is_built_in(&self) -> bool {
        matches!(self, Self::Usable(format) if format.is_built_in)
    }

    pub fn bind<'a>(&'a self, encoder: &'a Encoder) -> Result<Chat<'a>> {
        match self {
            Self::Usable(format) => Ok(Chat { format, encoder }),
            Self::Unusable { path, what } => Err(Error::unsupported(path, what)),
            Self::Missing { path } => {
                let reason = "missing, and it holds the model's chat format; copy it again, or \
                              repeat the conversion";
                Err(Error::io(path, io::Error::new(io::ErrorKind::NotFound, reason)))
            }
        }
    }
}

fn read_renderer(
    files: &Files,
    config: &Config,
    encoder: &Encoder,
) -> Result<Option<Box<dyn Renderer>>> {
    if let Some(path) = &files.chat_json
        && let Some(chat_json) = ChatJson::read(path, encoder, files.names_controls())?
    {
        return Ok(Some(Box::new(chat_json)));
    }
    let (path, source) = match (&files.template, &files.config, config.chat_template()) {
        (Some(path), ..) => (path, read_text(path)?),
        (None, Some(path), Some(source)) => (path, source.into()),
        _ => return Ok(None),
    };
    Ok(Some(Box::new(Template::new(path, &source, config, encoder)?)))
}

fn built_in_renderer(config: &Config, encoder: &Encoder) -> Option<Result<Box<dyn Renderer>>> {
    let source = built_in::template(&|name| encoder.controls.id(name).is_some())?;
    let template = Template::new(built_in::NAME.as_ref(), source, config, encoder);
    Some(template.map(|template| Box::new(template) as _))
}

impl UsableFormat {
    fn new(renderer: Box<dyn Renderer>, encoder: &Encoder, eos: Option<u32>) -> Result<Self> {
        let options = &probe_options().generation_prompt(false);
        let closing =
            prompt(&*renderer, encoder, &Turns { after_reply: true, messages: &[], options })?;
        // The rest of the closing is certain after its first control token, and it is far cheaper
        // to feed it with the next turn than to generate it.
        let first = closing.ids.iter().copied().find(|&id| encoder.controls.contains(id));
        let mut stop_ids: Vec<_> = first.into_iter().chain(eos).collect();
        stop_ids.dedup();
        let stop_text = Some(closing.text()).filter(|text| first.is_none() && !text.is_empty());
        let demands = OnceLock::new();
        Ok(Self { renderer, is_built_in: false, closing, stop_ids, stop_text, demands })
    }
}

/// Options for the trial renderings at load. They have a fixed date, so they never read the clock.
fn probe_options() -> ChatOptions {
    ChatOptions::new().date(2000, 1, 1)
}

fn prompt(renderer: &dyn Renderer, encoder: &Encoder, turns: &Turns<'_>) -> Result<Prompt> {
    Prompt::encode(renderer.render(encoder, turns)?, encoder)
}

/// A model's chat format, from [`Tokenizer::chat`](crate::Tokenizer::chat).
///
/// Control tokens come only from the format itself and from [`Message::markup`]. No other text can
/// become one, however a template cuts, joins or rewrites it.
#[derive(Clone, Copy)]
pub struct Chat<'a> {
    format: &'a UsableFormat,
    encoder: &'a Encoder,
}

impl<'a> Chat<'a> {
    /// Renders a conversation from its start.
    ///
    /// # Errors
    ///
    /// [`Error::Conversation`] if there is no message or the format refuses one, and the errors of
    /// [`Tokenizer::encode`](crate::Tokenizer::encode).
    pub fn render(&self, messages: &[Message], options: &ChatOptions) -> Result<Prompt> {
        if messages.is_empty() {
            return Err(Error::Conversation("it has no messages".into()));
        }
        self.prompt(&Turns { after_reply: false, messages, options })
    }

    /// Returns the ids to append to a model's state to close its reply and add `messages`.
    ///
    /// `seen` ends with the last ids that the state holds: the reply, or the whole conversation. The
    /// reply may have been cut short or have ended on one of the [`stop_ids`](Self::stop_ids), and
    /// whatever part of the closing it lacks is supplied.
    ///
    /// # Errors
    ///
    /// As [`render`](Self::render), except that `messages` may be empty.
    pub fn follow_up(
        &self,
        seen: &[u32],
        messages: &[Message],
        options: &ChatOptions,
    ) -> Result<Vec<u32>> {
        let mut ids = self.prompt(&Turns { after_reply: true, messages, options })?.ids;
        let closing = ids.iter().zip(&self.format.closing.ids).take_while(|(a, b)| a == b).count();
        let held = match closing {
            0 => self.holds_separator(seen, &ids).into(),
            _ => self.already_closed(seen, &ids[..closing]),
        };
        ids.drain(..held);
        Ok(ids)
    }

    /// The ids that end a reply and are no part of its text: the first control token after a turn
    /// of the model, and [`Tokenizer::eos_id`](crate::Tokenizer::eos_id).
    pub fn stop_ids(&self) -> &'a [u32] {
        &self.format.stop_ids
    }

    /// The text that ends a reply, if the format closes the model's turn without a control token.
    pub fn stop_text(&self) -> Option<&'a str> {
        self.format.stop_text.as_deref()
    }

    /// Whether the format is a Jinja template. Only that takes variables and a thinking switch.
    pub fn is_template(&self) -> bool {
        self.template().is_some()
    }

    /// The text of the Jinja template, if the format is one.
    pub(crate) fn template(&self) -> Option<&'a str> {
        self.format.renderer.source()
    }

    /// The efforts that a `chat.json` lists.
    pub(crate) fn efforts(&self) -> &'a [Effort] {
        self.format.renderer.efforts()
    }

    /// The efforts that a template accepts, from the lowest.
    pub(crate) fn own_efforts(&self) -> Vec<Effort> {
        self.format.renderer.own_efforts(self.encoder)
    }

    fn prompt(&self, turns: &Turns<'_>) -> Result<Prompt> {
        prompt(&*self.format.renderer, self.encoder, turns)
    }

    /// Whether `seen` ends with the control token that `next` starts with, or with one that takes its
    /// place. GLM ends a reply by opening the user's turn, and gpt-oss ends its last reply with
    /// another token than the earlier ones.
    fn holds_separator(&self, seen: &[u32], next: &[u32]) -> bool {
        let ending = match &self.format.closing.ids[..] {
            [] => &next[..next.len().min(1)],
            closing => closing,
        };
        next.first().is_some_and(|&id| self.encoder.controls.contains(id)) && seen.ends_with(ending)
    }

    /// Returns how many of the first ids of `closing` can be left out, because `seen` ends with them.
    fn already_closed(&self, seen: &[u32], closing: &[u32]) -> usize {
        let start = closing.iter().position(|&id| self.encoder.controls.contains(id)).unwrap_or(0);
        let in_order =
            (start + 1..=closing.len()).rfind(|&end| seen.ends_with(&closing[start..end]));
        let skipped_ahead = || {
            let stop = seen.last().filter(|id| self.stop_ids().contains(id))?;
            Some(closing.iter().position(|id| id == stop)? + 1)
        };
        in_order.or_else(skipped_ahead).unwrap_or(0)
    }
}

impl fmt::Debug for Chat<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Chat").field("stop_ids", &self.stop_ids()).finish_non_exhaustive()
    }
}
