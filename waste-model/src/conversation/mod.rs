//! Taking turns with a model.

mod thinking;

use std::ops::ControlFlow;

use waste_tokenizer::{Chat, ChatOptions, Message, Mode, Tokenizer};

use self::thinking::Thinking;
use crate::{Error, Generation, Generator, Model, Observer, Piece, Reply, Result};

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
    generator: Generator<'m>,
    tokenizer: &'m Tokenizer,
    chat: Option<Chat<'m>>,
    system: Option<String>,
    options: ChatOptions,
    thinking: Option<Thinking>,
}

impl<'m> Conversation<'m> {
    /// A conversation in the model's chat format. What the user says stays text, whatever control
    /// tokens it spells.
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
        let (tokenizer, options) = (model.tokenizer()?, ChatOptions::new());
        let generator = Generator::new(model)?;
        Ok(Self { generator, tokenizer, chat: None, system: None, options, thinking: None })
    }

    /// A conversation in which the model thinks before each answer, and keeps its earlier thoughts.
    /// They come apart from the answer, as [`Piece::reasoning`], and stop texts pass them over.
    /// `effort` is `low`, `high` or `max`.
    ///
    /// # Errors
    ///
    /// [`Error::Tokenizer`] if the model [cannot think](Tokenizer::can_think), or for another effort.
    pub fn thinking(model: &'m Model, effort: Option<&str>) -> Result<Self> {
        let thinking = Some(Thinking::new(model.tokenizer()?, effort)?);
        Ok(Self { thinking, ..Self::raw(model)? })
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
        on_piece: impl FnMut(Piece) -> ControlFlow<()>,
    ) -> Result<Reply> {
        if text.is_empty() {
            return Err(Error::EmptyPrompt);
        }
        self.refuse_if_far_too_long(text)?;
        if let Some(thinking) = &mut self.thinking {
            let earlier = self.generator.tokens();
            let prompt = thinking.prompt(self.tokenizer, self.system.as_deref(), text, earlier)?;
            let generator = &mut self.generator;
            return thinking.reply(self.tokenizer, generation, on_piece, |generation, on_piece| {
                generator.generate(&prompt, generation, observer, on_piece)
            });
        }
        let mut generation = generation.clone();
        if let Some(chat) = self.chat {
            generation = generation.stop_ids(chat.stop_ids());
            generation = generation.stop_text(chat.stop_text().unwrap_or_default());
        }
        self.generator.generate(&self.prompt(text)?, &generation, observer, on_piece)
    }

    /// Rendering copies a text several times, which the budget allows only for one that nearly fits.
    fn refuse_if_far_too_long(&self, text: &str) -> Result<()> {
        const MARGIN: usize = 1 << 14;
        let (room, mut needed) = (self.room(), 0);
        let mode = if self.is_raw() { Mode::Markup } else { Mode::Text };
        self.tokenizer.encode_each(text, mode, |_| {
            needed += 1;
            if needed > room + MARGIN { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
        if needed > room + MARGIN {
            return Err(Error::ContextFull { needed, room, context: room + self.tokens().len() });
        }
        Ok(())
    }

    fn prompt(&self, text: &str) -> Result<Vec<u32>> {
        let user = Message::user(text);
        Ok(match (self.chat, self.tokens()) {
            (None, _) => self.tokenizer.encode(text, Mode::Markup)?,
            (Some(chat), []) => {
                let messages: Vec<_> =
                    self.system.iter().map(Message::system).chain([user]).collect();
                chat.render(&messages, &self.options)?.into_ids()
            }
            (Some(chat), seen) => chat.follow_up(seen, &[user], &self.options)?,
        })
    }

    /// Whether it has no chat format.
    pub fn is_raw(&self) -> bool {
        self.chat.is_none() && self.thinking.is_none()
    }

    /// Every token so far.
    pub fn tokens(&self) -> &[u32] {
        self.generator.tokens()
    }

    /// How many more tokens fit.
    pub fn room(&self) -> usize {
        self.generator.room()
    }

    /// Forgets every turn, and keeps the system text.
    pub fn reset(&mut self) {
        self.generator.reset();
    }
}
