//! Sending a message in a chat, answering it again, and taking it back.

use anyhow::Result;
use waste_model::{Ask, Error, Finish, Reply};

use super::{ChatLoop, report_error};
use crate::failure::{advice_for, is_cancelled};
use crate::output::notice;

impl ChatLoop<'_> {
    /// Sends `text` with whatever is attached. In all of these, only a failure to print ends the chat.
    pub(super) fn send(&mut self, text: String) -> Result<()> {
        self.unanswered = None;
        if self.runner.conversation.is_raw()
            && let Err(error) = self.files.require_no_markup(self.runner.model)
        {
            self.files.reset();
            report_error(error.context("that message and the text of /file are dropped"));
            return Ok(());
        }
        let error = match self.runner.turn(Ask::Message(&self.files.after(&text)), "") {
            Ok(reply) => {
                self.files.clear();
                self.count(&reply);
                return Ok(());
            }
            Err(error) => error,
        };
        self.unanswered = Some(text);
        if is_cancelled(&error) {
            notice(
                "stopped; that message is dropped, and goes on from here if it is sent again, as \
                 /retry does",
            );
            return Ok(());
        }
        match error.downcast::<Error>()? {
            Error::ContextFull { needed, context, .. } => {
                let what = match self.runner.conversation.has_system_turn() {
                    true => "that message and the system turn need",
                    false => "that message alone needs",
                };
                notice(format_args!(
                    "error: {what} at least {needed} positions, more than the context of {context}; {}",
                    advice_for(self.runner.model, needed),
                ));
                self.drop_attachments("that");
            }
            error => notice(format_args!("error: {error}; that message is dropped")),
        }
        Ok(())
    }

    /// Sends a message that got no reply again, or else replaces the last reply.
    pub(super) fn retry(&mut self) -> Result<()> {
        if let Some(text) = self.unanswered.take() {
            return self.send(text);
        }
        let sampling = &self.runner.settings.sampling;
        let is_greedy = sampling.temperature == 0.0 || sampling.top_k == 1;
        if is_greedy && !self.flags.quiet && !self.runner.conversation.tokens().is_empty() {
            notice("these settings always take the likeliest token; /set temp 0.7 varies a reply");
        }
        self.ask_again(Ask::Retry)
    }

    /// Goes on with a message that got no reply, or else with the last reply.
    pub(super) fn go_on(&mut self) -> Result<()> {
        match self.unanswered.take() {
            Some(text) => self.send(text),
            None => self.ask_again(Ask::Continue),
        }
    }

    fn ask_again(&mut self, ask: Ask) -> Result<()> {
        match self.runner.turn(ask, "") {
            Ok(reply) => self.count(&reply),
            Err(error) if is_cancelled(&error) => notice("stopped; the last reply stays as it was"),
            Err(error) => match error.downcast::<Error>()? {
                Error::ContextFull { context, .. } => notice(format_args!(
                    "error: the context of {context} is full; {}",
                    advice_for(self.runner.model, context + 1),
                )),
                error => report_error(error.into()),
            },
        }
        Ok(())
    }

    /// Takes back the latest thing: a message that got no reply, what waits for one, or else the last turn.
    pub(super) fn undo(&mut self) -> Result<()> {
        if let Some(text) = self.unanswered.take() {
            notice(format_args!("took back {}, which had no reply", quote(&text)));
            self.drop_attachments("that");
        } else if !self.drop_attachments("the next") {
            let message = self.runner.edit(|conversation, _| conversation.undo())?;
            notice(format_args!("took back {} and its reply", quote(&message)));
            self.warn_of_pending();
        }
        Ok(())
    }

    /// Forgets the images and the files of `which` message, and returns whether it had any.
    fn drop_attachments(&mut self, which: &str) -> bool {
        let had_images = !self.runner.conversation.detach().is_empty();
        if had_images {
            notice(format_args!("the images of {which} message are dropped"));
        }
        let source = self.files.clear();
        source.iter().for_each(|source| notice(format_args!("the text of {source} is dropped")));
        had_images || source.is_some()
    }

    /// Says if a change has left work for the next reply, which on a large model takes a while.
    pub(super) fn warn_of_pending(&self) {
        if let pending @ 2.. = self.runner.conversation.pending_tokens()
            && !self.flags.quiet
        {
            notice(format_args!("the next reply first computes {pending} positions again"));
        }
    }

    fn count(&mut self, reply: &Reply) {
        self.totals.prefill += reply.prefill;
        self.totals.decode += reply.decode;
        self.totals.generated += reply.tokens.len();
        if reply.finish == Finish::Stopped && !self.flags.quiet {
            notice("/continue goes on with that reply, and /retry starts it again");
        }
    }
}

/// The start of `message`, in quotes.
fn quote(message: &str) -> String {
    let start: String = message.trim().chars().take_while(|&c| c != '\n').take(40).collect();
    format!("\"{start}{}\"", if start.len() < message.trim().len() { "…" } else { "" })
}
