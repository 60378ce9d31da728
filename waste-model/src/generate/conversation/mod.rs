//! Taking turns with a model.

mod asking;
mod dropping;
mod editing;
mod format;
mod history;
mod recovery;
mod resuming;
mod templated;
mod thinking;
mod transcript;

use std::ops::ControlFlow;
use std::path::Path;

use serde_json::Value;
use waste_tokenizer::ChatOptions;

pub use self::asking::Ask;
use self::format::Format;
use self::history::{Contents, History};
use super::generator::Generator;
#[cfg(feature = "grammar")]
use super::grammar::Grammars;
use super::output::{Reply, ReplyDelta};
use super::settings::Generation;
#[cfg(doc)]
use crate::Error;
use crate::persist::session_file::save::{Destination, SessionFile};
use crate::{Image, Model, Observer, Result};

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
    format: Format<'m>,
    /// The images that go into the next message.
    images: Vec<Image>,
    /// The history of the generator's tokens.
    history: History,
    /// Whether it drops its oldest turns when the context is full.
    drops: bool,
    /// The conversation as it was, if it has dropped turns for a message that is not answered yet. The
    /// generator stays with the shorter one, so that sending the message again repeats no work.
    before_drop: Option<Contents>,
    /// Whether it keeps copies of the state before and after each prompt.
    keeps_checkpoints: bool,
    /// How often the last message has been answered again.
    retries: u32,
    /// Whether a file keeps the system text even if it has no turn, as it does after an edit.
    saves_system: bool,
}

impl<'m> Conversation<'m> {
    /// A conversation in the model's chat format. What the user says stays text, whatever control
    /// tokens it spells. With a Jinja template, the model thinks if the template has it do so by default.
    ///
    /// # Errors
    ///
    /// [`Error::Tokenizer`] if the model has no tokenizer or no usable chat format.
    pub fn new(model: &'m Model) -> Result<Self> {
        Self::in_format(model, Format::raw(model.tokenizer()?).with_chat()?)
    }

    /// A conversation with no format: each turn is appended as markup, and the model continues it.
    pub fn raw(model: &'m Model) -> Result<Self> {
        Self::in_format(model, Format::raw(model.tokenizer()?))
    }

    fn in_format(model: &'m Model, format: Format<'m>) -> Result<Self> {
        Ok(Self {
            model,
            generator: Generator::new(model)?,
            format,
            images: Vec::new(),
            history: History::default(),
            drops: false,
            before_drop: None,
            keeps_checkpoints: false,
            retries: 0,
            saves_system: false,
        })
    }

    /// A conversation in which the model thinks before each answer, and keeps its earlier thoughts.
    /// Thoughts are delivered as [`ReplyDelta::reasoning`], and stop texts do not apply to them.
    /// `effort` is the word of an [`Effort`](waste_tokenizer::Effort), of which a template gets the nearest that it has. Kimi K3
    /// takes only `low`, `high` and `max`, and K3.1 also `medium`.
    ///
    /// # Errors
    ///
    /// [`Error::Tokenizer`] if the model [cannot think](waste_tokenizer::Tokenizer::can_think), or for another effort.
    pub fn thinking(model: &'m Model, effort: Option<&str>) -> Result<Self> {
        Self::in_format(model, Format::raw(model.tokenizer()?).with_thinking(effort)?)
    }

    /// A conversation as from [`new`](Self::new), but the model does not think first. One that always
    /// thinks does so as little as it can.
    pub fn without_thinking(model: &'m Model) -> Result<Self> {
        Self::in_format(model, Format::raw(model.tokenizer()?).without_thinking()?)
    }

    /// Sets the system turn, which goes before the first message, also after a
    /// [`reset`](Self::reset). A [raw](Self::raw) conversation has no such turn.
    #[must_use]
    pub fn system(mut self, text: impl Into<String>) -> Self {
        self.format.system = Some(text.into());
        self
    }

    /// Sets the date and the variables that a chat template sees.
    #[must_use]
    pub fn options(mut self, options: ChatOptions) -> Self {
        self.format.options = options.generation_prompt(true);
        self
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
        self.ask(Ask::Message(text), generation, observer, on_delta)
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
        self.ask_in_grammar(Ask::Message(text), grammars, gbnf, generation, observer, on_delta)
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
        let mut note = self.format.to_note();
        self.history.add_to_note(&mut note);
        if self.saves_system {
            note["keeps_system"] = true.into();
        }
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
        self.format.read_note(&note, has_begun);
        self.saves_system = note["keeps_system"] == true;
        if self.saves_system && self.format.system.is_none() {
            self.format.system = note["system"].as_str().map(Into::into);
        }
        self.load_history(&note, observer)
    }

    /// Whether the conversation has no chat format.
    pub fn is_raw(&self) -> bool {
        self.format.is_raw()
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
        self.system_text().is_some()
    }

    /// Forgets every turn and image, and keeps the system text.
    pub fn reset(&mut self) {
        self.images.clear();
        self.generator.reset();
        (self.history, self.before_drop) = (History::default(), None);
    }
}
