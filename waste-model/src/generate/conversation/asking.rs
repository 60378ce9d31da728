//! Getting a reply: to a new message, in place of the last reply, or as the rest of it.

use std::ops::ControlFlow;

use waste_tokenizer::Mode;

use super::Conversation;
use super::format::Format;
use super::history::{Contents, Prompt, Turn};
#[cfg(feature = "grammar")]
use crate::Grammars;
use crate::{Error, Finish, Generation, Observer, Reply, ReplyDelta, ReplyInProgress, Result};

/// What a [`Conversation`] is asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ask<'a> {
    /// The reply to a new message.
    Message(&'a str),
    /// Another reply to the last message, in place of the one that it has. It follows the present setting
    /// for thinking. A seed is varied, so that a sampled reply differs from the last and is still repeatable.
    Retry,
    /// More of the last reply, which was stopped or cut by a limit. The [`Reply`] holds only what is added,
    /// and only that counts towards the limit.
    Continue,
}

/// Makes an empty reply to a prompt in a format.
type Start<'a, 'm> = &'a dyn Fn(&Format<'m>, &Generation, &[u32]) -> Result<ReplyInProgress<'m>>;
type OnDelta<'a> = &'a mut dyn FnMut(ReplyDelta) -> ControlFlow<()>;

impl<'m> Conversation<'m> {
    /// Generates a reply as [`say`](Self::say) does, which is this with [`Ask::Message`].
    ///
    /// # Errors
    ///
    /// [`Error::Edit`] if there is no reply to retry or to continue. After any error the conversation is as
    /// it was.
    pub fn ask(
        &mut self,
        ask: Ask,
        generation: &Generation,
        observer: &mut dyn Observer,
        mut on_delta: impl FnMut(ReplyDelta) -> ControlFlow<()>,
    ) -> Result<Reply> {
        let model = self.model;
        let start = |format: &Format<'m>, generation: &Generation, prompt: &[u32]| {
            format.start_reply(model, generation, prompt)
        };
        self.answer(ask, generation, &start, observer, &mut on_delta)
    }

    /// Like [`ask`](Self::ask), with a grammar as in [`say_in_grammar`](Self::say_in_grammar).
    #[cfg(feature = "grammar")]
    pub fn ask_in_grammar(
        &mut self,
        ask: Ask,
        grammars: &Grammars,
        gbnf: &str,
        generation: &Generation,
        observer: &mut dyn Observer,
        mut on_delta: impl FnMut(ReplyDelta) -> ControlFlow<()>,
    ) -> Result<Reply> {
        let model = self.model;
        let start = |format: &Format<'m>, generation: &Generation, prompt: &[u32]| {
            let mut frame = None;
            if format.may_think() {
                let json = serde_json::json!({"response_format": {"type": "json_object"}});
                let request = waste_tokenizer::Request::new(&json).prompt(prompt);
                frame = format.tokenizer.reply_grammar(&request)?;
            }
            let constraint = grammars.gbnf_within(gbnf, frame.as_deref())?;
            Ok(format.start_reply(model, generation, prompt)?.constraint(constraint))
        };
        self.answer(ask, generation, &start, observer, &mut on_delta)
    }

    fn answer(
        &mut self,
        ask: Ask,
        generation: &Generation,
        start: Start<'_, 'm>,
        observer: &mut dyn Observer,
        on_delta: OnDelta,
    ) -> Result<Reply> {
        let answer_again = match ask {
            Ask::Message(text) => {
                return self.take_turn(text, generation, start, observer, on_delta);
            }
            Ask::Retry => Self::retry,
            Ask::Continue => Self::continue_reply,
        };
        let (before, format) = (self.contents(), self.format.clone());
        match before.history.turns.last() {
            None => return Err(Error::Edit { reason: "there is no reply yet" }),
            Some(turn) => turn.require_divided()?,
        }
        let reply = answer_again(self, before.clone(), generation, start, observer, on_delta);
        // Only a state of the C engine cannot go back. It keeps what there is of the new reply.
        if reply.is_err() && self.edit(before).is_ok() {
            self.format = format;
            return reply;
        }
        self.before_drop = None;
        self.format.keep_closing(self.closing_of(&self.held_contents())?);
        reply
    }

    fn take_turn(
        &mut self,
        text: &str,
        generation: &Generation,
        start: Start<'_, 'm>,
        observer: &mut dyn Observer,
        on_delta: OnDelta,
    ) -> Result<Reply> {
        if text.is_empty() {
            return Err(Error::EmptyPrompt);
        }
        self.refuse_if_far_too_long(text)?;
        let prompt =
            self.render_as_begun(|this| this.format.render(text, &this.images, this.tokens()))?;
        let prompt = Prompt::new(prompt, &self.images)?;
        let mut in_progress =
            start(&self.format, generation, &prompt.tokens)?.may_wait_for_room(self.drops);
        let prompt = self.fit_message(text, prompt, in_progress.tokens_wanted(), observer)?;
        for (start, image) in prompt.images {
            self.generator.attach(start, image)?;
        }
        self.note_turn();
        let held = self.generator.tokens().len();
        self.generator.checkpoint_next_prompt(self.keeps_checkpoints);
        let reply =
            self.generator.drive(&prompt.tokens, &mut in_progress, observer, &mut *on_delta)?;
        let start = if self.history.turns.is_empty() { 0 } else { held };
        let turn = Turn { start, reply: held + prompt.tokens.len(), message: text.into() };
        self.history.turns.push(turn);
        let reply = self.complete_reply(reply, &mut in_progress, observer, on_delta);
        let reply = reply.or_else(|error| self.take_back_turn().and(Err(error)))?;
        (self.before_drop, self.retries) = (None, 0);
        self.format.keep_closing(in_progress.into_closing_tokens()?);
        self.images.clear();
        Ok(reply)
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
        self.format.tokenizer.encode_each(text, mode, |_| {
            needed += 1;
            if needed > most { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
        if needed > room + MARGIN {
            return Err(Error::ContextFull { needed, room, context });
        }
        Ok(())
    }

    /// Replaces the last reply of `contents`.
    fn retry(
        &mut self,
        mut contents: Contents,
        generation: &Generation,
        start: Start<'_, 'm>,
        observer: &mut dyn Observer,
        on_delta: OnDelta,
    ) -> Result<Reply> {
        let last = contents.history.turns.len() - 1;
        self.retries = self.retries.wrapping_add(1);
        let mut generation = generation.clone();
        if let Some(seed) = generation.sampling.as_mut().and_then(|own| own.seed.as_mut()) {
            // The count starts anew after a load, so the reply that goes has a share too.
            let numbers = contents.reply(last).iter().chain([&self.retries]);
            *seed = numbers.fold(*seed, |seed, &number| mix(seed, number));
        }
        let Turn { reply, message, .. } = contents.history.turns[last].clone();
        contents.tokens.truncate(reply);
        if self.format.has_switch() {
            let ending = self.format.as_it_wrote(contents.prompt(last)).map(|(_, ending)| ending);
            if ending != Some(self.format.frame()?.ending) {
                let images = Vec::from_iter(contents.pop().images.into_iter().map(|(_, own)| own));
                self.format.keep_closing(self.closing_of(&contents)?);
                let prompt = self.format.render(&message, &images, &contents.tokens)?;
                contents.push(&message, Prompt::new(prompt, &images)?);
            }
        }
        let mut in_progress =
            start(&self.format, &generation, contents.prompt(last))?.may_wait_for_room(self.drops);
        self.edit(contents)?;
        self.generator.checkpoint_next_prompt(self.keeps_checkpoints);
        let reply = self.generator.drive(&[], &mut in_progress, observer, &mut *on_delta)?;
        self.complete_reply(reply, &mut in_progress, observer, on_delta)
    }

    /// Adds to the last reply of `contents`.
    fn continue_reply(
        &mut self,
        contents: Contents,
        generation: &Generation,
        start: Start<'_, 'm>,
        observer: &mut dyn Observer,
        on_delta: OnDelta,
    ) -> Result<Reply> {
        let last = contents.history.turns.len() - 1;
        let (prompt, so_far) = (contents.prompt(last), contents.reply(last));
        let (format, mut generation) = (self.format.for_reply_to(prompt), generation.clone());
        generation.max_tokens = generation.max_tokens.map(|more| more.saturating_add(so_far.len()));
        // The parser, the grammar and the penalties go on from where they were.
        let replay = || -> Result<ReplyInProgress<'m>> {
            let mut reply = start(&format, &generation, prompt)?;
            reply.set_prompt(&contents.tokens[..contents.history.turns[last].reply]);
            reply.resume_after(&[]);
            reply.replay(so_far).map(|()| reply)
        };
        let mut ended = replay()?;
        if ended.finish_reason().is_some() {
            return Err(Error::Edit { reason: "the last reply is complete" });
        }
        let held_back = ended.end();
        let (text, reasoning) = (held_back.text.to_owned(), held_back.reasoning.to_owned());
        drop(ended);
        let mut in_progress = replay()?.may_wait_for_room(self.drops);
        self.edit(contents)?;
        in_progress.give_room(self.generator.room());

        let (mut shown_text, mut shown_reasoning) = (&text[..], &reasoning[..]);
        let mut on_delta = |delta: ReplyDelta| {
            let text = without_shown(&mut shown_text, delta.text);
            let reasoning = without_shown(&mut shown_reasoning, delta.reasoning);
            on_delta(ReplyDelta { text, reasoning, ..delta })
        };
        // A reply that has ended at the very end of the context needs room before its first token.
        let reply = match in_progress.waits_for_room() {
            true => Reply::empty(),
            false => self.generator.drive(&[], &mut in_progress, observer, &mut on_delta)?,
        };
        let mut reply = self.complete_reply(reply, &mut in_progress, observer, on_delta)?;
        if reply.tokens.is_empty() {
            return Err(match reply.finish {
                Finish::Stopped => Error::Cancelled,
                _ => Error::ContextFull { needed: 1, room: 0, context: self.context() },
            });
        }
        reply.text = without_shown(&mut &text[..], &reply.text).into();
        reply.reasoning = without_shown(&mut &reasoning[..], &reply.reasoning).into();
        Ok(reply)
    }
}

/// Leaves out the start of `text` that has been `shown`, and takes as much from that.
///
/// A reply that ends gives out the text that it held back. One that goes on from there holds it back again.
fn without_shown<'t>(shown: &mut &str, text: &'t str) -> &'t str {
    let pairs = shown.chars().zip(text.chars());
    let same: usize = pairs.take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum();
    *shown = if same == text.len() { &shown[same..] } else { "" };
    &text[same..]
}

/// Mixes a number into a seed, with the multiplier of Fibonacci hashing.
fn mix(seed: u64, number: u32) -> u64 {
    (seed ^ u64::from(number)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29).wrapping_add(1)
}
