//! Runs a conversation and prints its replies. Both `run` and `chat` are built on this.

mod opening;
mod report;

use std::ops::ControlFlow;
use std::path::Path;

use anyhow::{Result, bail};
use waste_model::tokenizer::ChatOptions;
use waste_model::{
    Ask, Conversation, Error, Grammars, Image, Model, Reply, ReplyDelta, SessionFile, tokenizer,
};

use self::opening::CONSTRAINT_BYTES;
pub use self::opening::{announce_budget, open};
pub use self::report::{Reporter, summary};
use super::reply_settings::ReplySettings;
use super::session_saver::SessionSaver;
use crate::args::Shared;
use crate::observer::{ProgressObserver, report_profile};
use crate::output::notice;
use crate::reply_printer::ReplyPrinter;
use crate::{images, input, interrupt};

/// A conversation on the command line. It prints each reply, and keeps the `--session` file current.
pub struct ConversationRunner<'a> {
    pub conversation: Conversation<'a>,
    pub model: &'a Model,
    pub settings: ReplySettings,
    pub reporter: Reporter<'a>,
    observer: ProgressObserver,
    flags: &'a Shared,
    /// The text of `--grammar`, with the index that it is compiled against.
    grammar: Option<(&'a str, Grammars)>,
    saver: Option<SessionSaver>,
    /// Whether this is a chat, in which a message may take the room of older turns.
    is_chat: bool,
    /// The text of the last reply that was printed.
    last_text: String,
}

impl<'a> ConversationRunner<'a> {
    /// A conversation that refuses what does not fit its context.
    pub fn new(model: &'a Model, observer: ProgressObserver, flags: &'a Shared) -> Result<Self> {
        Self::start(model, observer, flags, false)
    }

    /// A conversation that drops its oldest turns when its context is full, and can take a turn back.
    pub fn for_chat(
        model: &'a Model,
        observer: ProgressObserver,
        flags: &'a Shared,
    ) -> Result<Self> {
        Self::start(model, observer, flags, true)
    }

    fn start(
        model: &'a Model,
        observer: ProgressObserver,
        flags: &'a Shared,
        is_chat: bool,
    ) -> Result<Self> {
        let reply = &flags.reply;
        let effort = reply.thinking_effort.as_ref().map(|effort| effort.to_ascii_lowercase());
        let start =
            if reply.no_thinking { Conversation::without_thinking } else { Conversation::new };
        let mut conversation = match start(model) {
            _ if reply.thinking || effort.is_some() => {
                Conversation::thinking(model, effort.as_deref())?
            }
            _ if reply.raw => Conversation::raw(model)?,
            Err(Error::Tokenizer(tokenizer::Error::NoChatFormat)) => {
                if !flags.quiet {
                    notice("the model has no chat format, so it continues the text as with --raw");
                }
                Conversation::raw(model)?
            }
            Err(Error::Tokenizer(error @ tokenizer::Error::Unsupported { .. })) => {
                notice(format_args!("warning: {error}; going on with no chat format"));
                Conversation::raw(model)?
            }
            other => other?,
        }
        .drop_old_turns(is_chat)
        .keep_checkpoints(is_chat);
        match &reply.system {
            Some(_) if conversation.is_raw() => {
                notice("warning: --system has no effect without a chat format");
            }
            Some(system) => conversation = conversation.system(system),
            None => {}
        }
        if let Some(variables) = reply.chat_template_kwargs.clone() {
            if !model.tokenizer()?.chat().is_ok_and(|chat| chat.is_template()) {
                bail!("--chat-template-kwargs needs a model whose chat format is a Jinja template");
            }
            let add = |options: ChatOptions, (name, value)| options.variable(name, value);
            conversation =
                conversation.options(variables.into_iter().fold(ChatOptions::new(), add));
        }
        let mut grammar = None;
        if let Some(text) = reply.grammar.text() {
            let grammars = Grammars::new(model)?.limit(CONSTRAINT_BYTES);
            // A fault should show before the user types a message.
            grammars.gbnf(text)?;
            grammar = Some((text, grammars));
        }
        if let Some(path) = &flags.session {
            conversation = conversation.resumable(Some(SessionFile::new(path)));
        }
        let saver = flags.session.as_deref().map(SessionSaver::new);
        let (settings, last_text) = (ReplySettings::new(model, flags), String::new());
        let mut runner = Self {
            conversation,
            model,
            settings,
            reporter: Reporter::new(model, flags, is_chat),
            observer,
            flags,
            grammar,
            saver,
            is_chat,
            last_text,
        };
        if let Some(path) = &flags.session {
            interrupt::stop_before_termination()?;
            // A file that cannot be written should show before a reply is waited for.
            if path.exists() { runner.load(path) } else { runner.autosave() }?;
        }
        let sets_format = reply.system.is_some()
            || reply.thinking
            || reply.no_thinking
            || effort.is_some()
            || reply.raw;
        if sets_format && !runner.conversation.tokens().is_empty() && !flags.quiet {
            notice("a saved conversation keeps its own system turn, format and thinking");
        }
        runner.attach(&flags.image).map(|()| runner)
    }

    /// Keeps the work on a message that is stopped, even without `--session`.
    pub fn resumable(mut self) -> Self {
        if self.saver.is_none() {
            self.conversation = self.conversation.resumable(None);
        }
        self
    }

    /// Saves the conversation to a file of the user's choice, and says so.
    pub fn save(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        if self.conversation.tokens().is_empty() && path.metadata().is_ok_and(|f| f.len() > 0) {
            bail!("{}: not replaced, since the conversation is empty", path.display());
        }
        let saved_to = match self.saver.as_mut().filter(|saver| saver.saves_to(path)) {
            Some(saver) => {
                saver.save(&mut self.conversation)?;
                saver.path()
            }
            None => {
                self.observer.run(|observer| self.conversation.save(path, observer))?;
                path
            }
        };
        notice(format_args!("saved to {}", saved_to.display()));
        Ok(())
    }

    /// Warns that the `--session` file will be overwritten, after `/reset` or `/load`.
    pub fn warn_of_replacing(&mut self) {
        if let Some(saver) = &mut self.saver {
            saver.holds_another = true;
            notice(format_args!("the next reply replaces {}", saver.path().display()));
        }
    }

    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.observer.run(|observer| self.conversation.load(&path, observer))?;
        let (name, positions) = (path.as_ref().display(), self.conversation.tokens().len());
        if !self.flags.quiet && positions > 0 {
            notice(format_args!("{name}: going on after {positions} positions"));
        }
        Ok(())
    }

    /// Saves to the file of `--session`, if there is one.
    fn autosave(&mut self) -> Result<()> {
        self.saver.as_mut().map_or(Ok(()), |saver| saver.save(&mut self.conversation))
    }

    /// Changes the conversation without a reply, and saves it to the `--session` file if that holds it.
    pub fn edit<T>(
        &mut self,
        change: impl FnOnce(&mut Conversation<'a>, &mut ProgressObserver) -> waste_model::Result<T>,
    ) -> Result<T> {
        let outcome = self.observer.run(|observer| change(&mut self.conversation, observer))?;
        self.last_text.clear();
        if self.saver.as_ref().is_some_and(|saver| !saver.holds_another)
            && let Err(error) = self.autosave()
        {
            notice(format_args!("warning: the change is not saved yet: {error:#}"));
        }
        Ok(outcome)
    }

    /// Encodes images for the next message.
    pub fn attach(&mut self, paths: &[impl AsRef<Path>]) -> Result<()> {
        let taken: usize = self.conversation.attached().iter().map(Image::positions).sum();
        let room = if self.is_chat { self.model.plan().ctx } else { self.conversation.room() };
        let room = room.saturating_sub(taken);
        let images = images::encode(self.model, paths, room, &mut self.observer, self.flags.quiet)?;
        images.into_iter().for_each(|image| self.conversation.attach(image));
        Ok(())
    }

    /// Prints a reply as it grows, after `echo`, and then its statistics.
    pub fn turn(&mut self, ask: Ask, echo: &str) -> Result<Reply> {
        let text = if let Ask::Message(text) = ask { text } else { "" };
        let _loan = input::borrow_for(text, self.model);
        let (before, streams) = (self.model.stats(), !self.flags.quiet && !self.flags.json);
        let is_raw = self.conversation.is_raw();
        let mut printer = ReplyPrinter::new(echo, !is_raw && self.grammar.is_none());
        if ask == Ask::Continue {
            printer.go_on_from(&self.last_text);
        }
        let mut written = Ok(());
        let print = |delta: ReplyDelta| {
            if streams && written.is_ok() {
                written = printer.show(delta);
            }
            if written.is_ok() { interrupt::check() } else { ControlFlow::Break(()) }
        };
        let generation = self.settings.generation(is_raw);
        let reply = self.observer.run(|observer| match &self.grammar {
            Some((gbnf, grammars)) => {
                self.conversation.ask_in_grammar(ask, grammars, gbnf, &generation, observer, print)
            }
            None => self.conversation.ask(ask, &generation, observer, print),
        });
        // The turn is saved even if standard output has been closed.
        let saved = if reply.is_ok() { self.autosave() } else { Ok(()) };
        self.saver.iter_mut().for_each(|saver| saver.follow(&self.conversation));
        written.and(printer.finish())?;
        if let Err(error) = saved {
            notice(format_args!("warning: the turn is not saved yet: {error:#}"));
        }
        if let Err(Some(Error::ContextFull { needed, context, .. })) =
            reply.as_ref().map_err(|error| error.downcast_ref())
            && needed < context
            && !self.is_chat
        {
            notice("the saved conversation is full; `waste chat` would drop its oldest turns");
        }
        let reply = reply?;
        if ask != Ask::Continue {
            self.last_text.clear();
        }
        self.last_text += &reply.text;
        let stats = self.model.stats().since(&before);
        self.reporter.report(&reply, &stats, self.settings.limit(is_raw))?;
        Ok(reply)
    }

    /// Prints the profile, retries a failed save, and saves the hot experts, as far as each applies.
    pub fn close(mut self) -> Result<()> {
        report_profile(self.model);
        if self.saver.as_ref().is_some_and(|saver| saver.is_behind) {
            self.autosave()?;
        }
        if self.flags.engine.learn && self.model.stats().hit_rate().is_some() {
            self.model.save_hotlist()?;
        }
        Ok(())
    }
}
