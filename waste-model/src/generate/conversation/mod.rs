//! Taking turns with a model.

mod dropping;
mod history;
mod recovery;
mod resuming;
mod templated;
mod thinking;
mod transcript;

use std::ops::ControlFlow;
use std::path::Path;

use serde_json::{Value, json};
use waste_tokenizer::{Chat, ChatOptions, Effort, Message, Mode, ReplyParser, Tokenizer};

use self::history::{Contents, History, Prompt, Turn};
use self::templated::TemplateThinking;
use self::thinking::Thinking;
use super::generator::Generator;
#[cfg(feature = "grammar")]
use super::grammar::Grammars;
use super::output::{Reply, ReplyDelta};
use super::reply::ReplyInProgress;
use super::settings::Generation;
use crate::persist::session_file::save::{Destination, SessionFile};
use crate::{Error, Image, Model, Observer, Result, Session};

/// A user's turns and a model's replies, on one session. Each turn computes only its new tokens.
///
/// ```
/// use std::ops::ControlFlow;
/// use waste_model::{Conversation, Generation, Model, Options, format::synth};
///
/// # let dir = tempfile::tempdir()?;
/// # let (dir, shape) = (dir.path(), synth::Shape::Tiny);
/// # synth::write(dir, &shape.config(), &shape.settings(), 1)?;
/// let model = Model::open(dir, &Options::default())?;
/// let mut conversation = Conversation::new(&model)?.system("Be brief.");
/// let generation = Generation::new().max_tokens(4);
/// for question in ["Why is the sky blue?", "And at sunset?"] {
///     let reply = conversation.say(question, &generation, &mut (), |_| ControlFlow::Continue(()))?;
///     assert!(conversation.tokens().ends_with(&reply.tokens));
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Conversation<'m> {
    model: &'m Model,
    generator: Generator<'m>,
    tokenizer: &'m Tokenizer,
    chat: Option<Chat<'m>>,
    system: Option<String>,
    options: ChatOptions,
    /// The format of a model that thinks, if that is not a template. `chat` is then `None`.
    thinking: Option<Thinking>,
    templated: TemplateThinking,
    /// The images that go into the next message.
    images: Vec<Image>,
    /// The history of the generator's tokens.
    history: History,
    /// Whether it drops its oldest turns when the context is full.
    drops: bool,
    /// The conversation as it was, if it has dropped turns for a message that is not answered yet. The
    /// generator stays with the shorter one, so that sending the message again repeats no work.
    before_drop: Option<Contents>,
}

impl<'m> Conversation<'m> {
    /// A conversation in the model's chat format. What the user says stays text, whatever control
    /// tokens it spells. With a Jinja template, the model thinks if the template has it do so by default.
    ///
    /// # Errors
    ///
    /// [`Error::Tokenizer`] if the model has no tokenizer or no usable chat format.
    pub fn new(model: &'m Model) -> Result<Self> {
        let chat = Some(model.tokenizer()?.chat()?);
        Ok(Self { chat, ..Self::raw(model)? })
    }

    /// A conversation with no format: each turn is appended as markup, and the model continues it.
    pub fn raw(model: &'m Model) -> Result<Self> {
        Ok(Self {
            model,
            tokenizer: model.tokenizer()?,
            generator: Generator::new(model)?,
            chat: None,
            system: None,
            options: ChatOptions::new(),
            thinking: None,
            templated: TemplateThinking::default(),
            images: Vec::new(),
            history: History::default(),
            drops: false,
            before_drop: None,
        })
    }

    /// A conversation in which the model thinks before each answer, and keeps its earlier thoughts.
    /// Thoughts are delivered as [`ReplyDelta::reasoning`], and stop texts do not apply to them.
    /// `effort` is the word of an [`Effort`], of which a template gets the nearest that it has. Kimi K3
    /// takes only `low`, `high` and `max`, and K3.1 also `medium`.
    ///
    /// # Errors
    ///
    /// [`Error::Tokenizer`] if the model [cannot think](Tokenizer::can_think), or for another effort.
    pub fn thinking(model: &'m Model, effort: Option<&str>) -> Result<Self> {
        let tokenizer = model.tokenizer()?;
        if tokenizer.can_think() && tokenizer.chat().is_ok_and(|chat| chat.is_template()) {
            let effort = effort.map(str::parse::<Effort>).transpose()?;
            let templated = TemplateThinking { is_on: true, effort, closing: Vec::new() };
            return Ok(Self { templated, ..Self::new(model)? });
        }
        let thinking = Some(Thinking::new(tokenizer, effort)?);
        Ok(Self { thinking, ..Self::raw(model)? })
    }

    /// A conversation as from [`new`](Self::new), but the model does not think first. One that always
    /// thinks does so as little as it can.
    pub fn without_thinking(model: &'m Model) -> Result<Self> {
        let templated = TemplateThinking { effort: Some(Effort::None), ..Default::default() };
        Ok(Self { templated, ..Self::new(model)? })
    }

    /// Sets the system turn, which goes before the first message, also after a
    /// [`reset`](Self::reset). A [raw](Self::raw) conversation has no such turn.
    #[must_use]
    pub fn system(self, text: impl Into<String>) -> Self {
        Self { system: Some(text.into()), ..self }
    }

    /// Sets the date and the variables that a chat template sees.
    #[must_use]
    pub fn options(self, options: ChatOptions) -> Self {
        Self { options: options.generation_prompt(true), ..self }
    }

    /// Puts an image before the text of the next message that is answered.
    pub fn attach(&mut self, image: Image) {
        self.images.push(image);
    }

    /// Removes and returns the images that wait for the next message.
    pub fn detach(&mut self) -> Vec<Image> {
        std::mem::take(&mut self.images)
    }

    /// The images that wait for the next message.
    pub fn attached(&self) -> &[Image] {
        &self.images
    }

    /// Adds a turn of the user, and generates the reply as [`Generator::generate`] does.
    ///
    /// A reply that is stopped or cut short is kept, and the next turn closes it.
    ///
    /// # Errors
    ///
    /// After any error, a cancelled prompt included, the conversation is as it was.
    pub fn say(
        &mut self,
        text: &str,
        generation: &Generation,
        observer: &mut dyn Observer,
        on_delta: impl FnMut(ReplyDelta) -> ControlFlow<()>,
    ) -> Result<Reply> {
        self.take_turn(
            text,
            |this, prompt| this.start_reply(generation, prompt),
            observer,
            on_delta,
        )
    }

    /// Like [`say`](Self::say), but the answer follows a grammar in [GBNF](Grammars::gbnf). The model's
    /// thoughts stay free. A faulty grammar is refused before the model runs.
    #[cfg(feature = "grammar")]
    pub fn say_in_grammar(
        &mut self,
        text: &str,
        grammars: &Grammars,
        gbnf: &str,
        generation: &Generation,
        observer: &mut dyn Observer,
        on_delta: impl FnMut(ReplyDelta) -> ControlFlow<()>,
    ) -> Result<Reply> {
        let start = |this: &Self, prompt: &[u32]| {
            let mut frame = None;
            if this.thinking.is_some() || this.template_may_think() {
                let json = json!({"response_format": {"type": "json_object"}});
                let request = waste_tokenizer::Request::new(&json).prompt(prompt);
                frame = this.tokenizer.reply_grammar(&request)?;
            }
            let constraint = grammars.gbnf_within(gbnf, frame.as_deref())?;
            Ok(this.start_reply(generation, prompt)?.constraint(constraint))
        };
        self.take_turn(text, start, observer, on_delta)
    }

    /// Adds a turn of the user, and drives the reply that `start` makes for its prompt.
    fn take_turn(
        &mut self,
        text: &str,
        start: impl FnOnce(&Self, &[u32]) -> Result<ReplyInProgress<'m>>,
        observer: &mut dyn Observer,
        mut on_delta: impl FnMut(ReplyDelta) -> ControlFlow<()>,
    ) -> Result<Reply> {
        if text.is_empty() {
            return Err(Error::EmptyPrompt);
        }
        self.refuse_if_far_too_long(text)?;
        let prompt = self.render_as_begun(|this| this.render(text, &this.images, this.tokens()))?;
        let prompt = Prompt::new(prompt, &self.images)?;
        let mut in_progress = start(self, &prompt.tokens)?.may_wait_for_room(self.drops);
        let prompt = self.fit_message(text, prompt, in_progress.tokens_wanted(), observer)?;
        for (start, image) in prompt.images {
            self.generator.attach(start, image)?;
        }
        self.note_turn();
        let held = self.generator.tokens().len();
        let reply =
            self.generator.drive(&prompt.tokens, &mut in_progress, observer, &mut on_delta)?;
        let start = if self.history.turns.is_empty() { 0 } else { held };
        let turn = Turn { start, reply: held + prompt.tokens.len(), message: text.into() };
        self.history.turns.push(turn);
        let reply = self.complete_reply(reply, &mut in_progress, observer, on_delta);
        let reply = reply.or_else(|error| self.take_back_turn().and(Err(error)))?;
        self.before_drop = None;
        if let Some(thinking) = &mut self.thinking {
            thinking.closing = in_progress.into_closing_tokens()?;
        } else if self.template_may_think() {
            self.templated.keep_closing(in_progress.into_closing_tokens()?);
        }
        self.images.clear();
        Ok(reply)
    }

    fn template_may_think(&self) -> bool {
        self.tokenizer.can_think() && self.chat.is_some_and(|chat| chat.is_template())
    }

    /// An empty reply to `prompt` that also ends where the chat format ends a turn.
    fn start_reply(&self, generation: &Generation, prompt: &[u32]) -> Result<ReplyInProgress<'m>> {
        let mut generation = generation.clone();
        if let Some(chat) = self.chat {
            generation = generation.stop_ids(chat.stop_ids());
            generation = generation.stop_text(chat.stop_text().unwrap_or_default());
        }
        let reply = ReplyInProgress::new(self.model, &generation)?;
        Ok(self.parser(prompt).into_iter().fold(reply, ReplyInProgress::parser))
    }

    /// What separates the thoughts of the reply to `prompt` from its answer, if it may have any.
    fn parser(&self, prompt: &[u32]) -> Option<ReplyParser<'m>> {
        match self.thinking {
            Some(_) => Some(Thinking::parser(self.tokenizer)),
            None => {
                self.template_may_think().then(|| TemplateThinking::parser(self.tokenizer, prompt))
            }
        }
    }

    /// Refuses a text that is far too long before it is rendered. Rendering copies a text several times,
    /// and the budget has room for that only if the text nearly fits the context.
    fn refuse_if_far_too_long(&self, text: &str) -> Result<()> {
        const MARGIN: usize = 1 << 14;
        let (context, mut needed) = (self.context(), 0);
        let room = if self.drops { context } else { self.room() };
        // The budget that would hold a text can be named only if it is counted to its end.
        let trained = self.model.manifest().model().max_context.unwrap_or(usize::MAX);
        let most = (room + MARGIN).max(if self.model.plan().grows { trained } else { 0 });
        let mode = if self.is_raw() { Mode::Markup } else { Mode::Text };
        self.tokenizer.encode_each(text, mode, |_| {
            needed += 1;
            if needed > most { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
        if needed > room + MARGIN {
            return Err(Error::ContextFull { needed, room, context });
        }
        Ok(())
    }

    /// The tokens that follow `earlier` to add a turn of the user, and open the turn of the model.
    fn render(&self, text: &str, images: &[Image], earlier: &[u32]) -> Result<Vec<u32>> {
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
                chat.follow_up(&self.closing(chat)?, &[user], &options)?
            }
            (Some(chat), seen) => {
                let closing = &self.templated.closing[..];
                let seen = if closing.is_empty() { seen } else { closing };
                [closing, &chat.follow_up(seen, &[user], &options)?].concat()
            }
        })
    }

    /// The tokens with which `chat` ends a turn of the model.
    fn closing(&self, chat: Chat) -> Result<Vec<u32>> {
        let options = self.templated.apply(self.options.clone());
        Ok(chat.follow_up(&[], &[], &options.generation_prompt(false))?)
    }

    /// Writes the conversation to a file as [`Model::save_session`] does: its tokens and their state,
    /// its system text, whether it thinks, and the text of dropped turns. Images that wait for a message are left out.
    pub fn save(&self, path: impl AsRef<Path>, observer: &mut dyn Observer) -> Result<()> {
        self.save_to(Destination::Path(path.as_ref()), observer)
    }

    /// Like [`save`](Self::save), but never replaces what another writer has saved in `file`. The
    /// conversation then goes to a file beside it, which [`SessionFile::path`] names afterwards.
    pub fn save_shared(&self, file: &mut SessionFile, observer: &mut dyn Observer) -> Result<()> {
        self.save_to(Destination::Shared(file), observer)
    }

    fn save_to(&self, destination: Destination, observer: &mut dyn Observer) -> Result<()> {
        self.generator.save_with_note(self.note(), destination, observer)
    }

    /// What a file keeps besides the sequence.
    fn note(&self) -> Value {
        let thinking = self.thinking.as_ref().map(Thinking::to_json);
        let mut note = json!({"raw": self.is_raw(), "system": self.system, "thinking": thinking});
        if self.template_may_think() {
            note["template"] = self.templated.to_json();
        }
        self.history.add_to_note(&mut note);
        note
    }

    /// Replaces this conversation by the one in a file, or fails as [`Model::load_session`] does. If
    /// the file holds only a session, this conversation keeps its format, and assumes that the session
    /// ends with a reply.
    pub fn load(&mut self, path: impl AsRef<Path>, observer: &mut dyn Observer) -> Result<()> {
        let note = self.generator.load_with_note(path.as_ref(), self.drops, observer)?;
        self.before_drop = None;
        let has_dropped = note["dropped"].as_str().is_some_and(|text| !text.is_empty());
        let has_begun = has_dropped || !self.tokens().is_empty();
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
        self.load_history(&note, observer)
    }

    /// Whether the conversation has no chat format.
    pub fn is_raw(&self) -> bool {
        self.chat.is_none() && self.thinking.is_none()
    }

    /// Every token so far, but for those of [dropped](Self::drop_old_turns) turns.
    pub fn tokens(&self) -> &[u32] {
        self.before_drop.as_ref().map_or(self.generator.tokens(), |contents| &contents.tokens)
    }

    /// How many more tokens fit.
    pub fn room(&self) -> usize {
        self.context() - self.tokens().len()
    }

    fn context(&self) -> usize {
        self.model.plan().ctx
    }

    /// Whether a [system turn](Self::system) goes before the first message.
    pub fn has_system_turn(&self) -> bool {
        self.system.is_some() && !self.is_raw()
    }

    /// Forgets every turn and image, and keeps the system text.
    pub fn reset(&mut self) {
        self.images.clear();
        self.generator.reset();
        (self.history, self.before_drop) = (History::default(), None);
    }
}
