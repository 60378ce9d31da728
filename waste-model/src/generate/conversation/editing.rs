//! Changing a conversation that has begun: its last turn, its system text and its thinking.

use waste_tokenizer::Effort;

use super::Conversation;
use super::format::Format;
use super::history::Contents;
use crate::{Error, Generation, Observer, Result};

impl<'m> Conversation<'m> {
    /// Whether it keeps copies of the state before and after its last prompt; off by default.
    ///
    /// Then [`undo`](Self::undo) and [`Ask::Retry`](crate::Ask::Retry) compute nothing again, even with
    /// recurrent layers or sliding windows, which otherwise start from the first token. Each copy is
    /// [borrowed](crate::Model::borrow), up to an eighth of what the model can lend, and is given up if the
    /// context needs the room. A larger one goes to a nameless file beside the
    /// [session file](Self::session_file), if there is one.
    #[must_use]
    pub fn keep_checkpoints(self, keeps_checkpoints: bool) -> Self {
        Self { keeps_checkpoints, ..self }
    }

    /// Removes the last message with its images and its reply, and returns the message.
    /// [Dropped](Self::drop_old_turns) turns do not come back.
    ///
    /// # Errors
    ///
    /// [`Error::Edit`] if no turn is left, or the state came from the C engine and cannot go back so far.
    pub fn undo(&mut self) -> Result<String> {
        let mut contents = self.contents();
        let Some(turn) = contents.history.turns.last().cloned() else {
            return Err(Error::Edit { reason: "there is no turn to take back" });
        };
        if !self.is_raw() {
            turn.require_divided()?;
        }
        contents.pop();
        let closing = self.closing_of(&contents)?;
        self.edit(contents)?;
        self.format.keep_closing(closing);
        self.saves_system = true;
        Ok(turn.message)
    }

    /// The text of the system turn, if there is one.
    pub fn system_text(&self) -> Option<&str> {
        self.format.system.as_deref().filter(|_| !self.is_raw())
    }

    /// Replaces or removes the system turn, and keeps the other turns. The next reply computes them again.
    ///
    /// # Errors
    ///
    /// [`Error::Edit`] if the conversation is raw or came from the C engine, and [`Error::ContextFull`] if it
    /// would no longer fit, even after [dropping turns](Self::drop_old_turns). Nothing has then changed.
    pub fn set_system(&mut self, text: Option<&str>, observer: &mut dyn Observer) -> Result<()> {
        self.require_format()?;
        let format = Format { system: text.map(Into::into), ..self.format.clone() };
        let is_other = format.system != self.format.system;
        self.change_format(format, is_other, observer).map(|()| self.saves_system = true)
    }

    /// Whether the model is asked to think, or `None` if that is left to its template.
    pub fn thinks(&self) -> Option<bool> {
        let Format { thinking, templated, .. } = &self.format;
        if !self.format.template_may_think() {
            return Some(thinking.is_some());
        }
        templated.effort.map(|effort| effort != Effort::None).or(templated.is_on.then_some(true))
    }

    /// The effort at which the model is asked to think, if one is set.
    pub fn thinking_effort(&self) -> Option<&str> {
        match &self.format.thinking {
            Some(thinking) => thinking.effort(),
            None => self.format.templated.effort.filter(|&e| e != Effort::None).map(Effort::as_str),
        }
    }

    /// Makes later replies think as in a conversation from [`thinking`](Self::thinking), or not think, as
    /// in one from [`without_thinking`](Self::without_thinking). `effort` counts only with `thinks`.
    ///
    /// Earlier replies stay as they are. They are computed again only if the chat format states the
    /// setting before the first message, as those of gpt-oss and Kimi K3 do with an effort.
    ///
    /// # Errors
    ///
    /// Those of `thinking` and of [`set_system`](Self::set_system).
    pub fn set_thinking(
        &mut self,
        thinks: bool,
        effort: Option<&str>,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        self.require_format()?;
        let format = match thinks {
            true => self.format.with_thinking(effort)?,
            false => self.format.without_thinking()?,
        };
        let has_other_head = format.frame()?.head != self.format.frame()?.head;
        self.change_format(format, has_other_head, observer)
    }

    /// How many of the [tokens](Self::tokens) the next reply has to compute before its own prompt. That is
    /// usually one, the last of a reply, and can be all of them after a change.
    pub fn pending_tokens(&self) -> usize {
        self.generator.pending()
    }

    fn require_format(&self) -> Result<()> {
        let reason = "the conversation has no chat format";
        if self.is_raw() { Err(Error::Edit { reason }) } else { Ok(()) }
    }

    /// Goes on in `format`, which writes the first prompt anew if it `has_other_head`.
    fn change_format(
        &mut self,
        format: Format<'m>,
        has_other_head: bool,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        let earlier = std::mem::replace(&mut self.format, format);
        let outcome = self.closing_of(&self.contents()).and_then(|closing| {
            self.format.keep_closing(closing);
            if has_other_head { self.rewrite_first_prompt(observer) } else { Ok(()) }
        });
        outcome.inspect_err(|_| self.format = earlier)
    }

    fn rewrite_first_prompt(&mut self, observer: &mut dyn Observer) -> Result<()> {
        let (whole, context) = (self.contents(), self.context());
        let Some(first) = whole.history.turns.first() else { return Ok(()) };
        first.require_divided()?;
        let whole = self.start_with(&whole, 0, self.as_first(&whole, first)?);
        if whole.tokens.len() <= context {
            return self.edit(whole);
        }
        let shorter = if self.drops { self.shorten(&whole, context, 1)? } else { None };
        let needed = shorter.as_ref().unwrap_or(&whole).tokens.len();
        let shorter = shorter.filter(|_| needed <= context);
        let shorter = shorter.ok_or(Error::ContextFull { needed, room: context, context })?;
        observer.dropping(self.difference(&whole, &shorter));
        self.edit(shorter)
    }

    /// Makes `contents` the conversation, unless that needs tokens to be computed again which are unknown.
    pub(super) fn edit(&mut self, contents: Contents) -> Result<()> {
        if !self.generator.can_replace(&contents.tokens, &contents.images) {
            let reason = "the conversation began in a file of the C engine, which has no text to \
                          compute it again from";
            return Err(Error::Edit { reason });
        }
        self.adopt(contents).map(|()| self.before_drop = None)
    }

    /// The tokens that close the last reply of `contents`, as far as the present format would not.
    pub(super) fn closing_of(&self, contents: &Contents) -> Result<Vec<u32>> {
        let last = contents.history.turns.len().checked_sub(1);
        let Some(last) = last.filter(|&last| !contents.prompt(last).is_empty()) else {
            return Ok(Vec::new());
        };
        let prompt = contents.prompt(last);
        let own = self.format.for_reply_to(prompt);
        if own.may_think() {
            let mut reply = own.start_reply(self.model, &Generation::new(), prompt)?;
            reply.replay(contents.reply(last))?;
            reply.end();
            return reply.into_closing_tokens();
        }
        let chat = own.chat.filter(|_| self.format.thinking.is_some());
        chat.map_or(Ok(Vec::new()), |chat| own.closing(chat, &contents.tokens))
    }
}
