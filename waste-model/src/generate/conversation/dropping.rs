//! Going on in a full context, by dropping the oldest turns.

use std::ops::ControlFlow;

use serde_json::Value;

use super::Conversation;
use super::history::{Contents, History, Prompt, Turn};
use crate::generate::generator::{common_len, unknown_len};
use crate::{DroppedTurns, Error, Finish, Observer, Reply, ReplyDelta, ReplyInProgress, Result};

/// A reply should have room for an eighth of the context, but for no more tokens than this. One that
/// needs more makes room when it gets there.
const FAIR_REPLY_TOKENS: usize = 512;

impl Conversation<'_> {
    /// Whether a full conversation goes on by dropping its oldest turns; off by default.
    ///
    /// It then drops whole turns of about half the context, when a message and a fair reply do not
    /// fit, when a reply reaches the limit, and when it [loads](Self::load) a file that is too long.
    /// What is left is what a new conversation would hold after the system turn and the kept turns.
    /// Those have to be computed again, and [`Observer::dropping`] is told first. The dropped turns stay
    /// in the [transcript](Self::transcript), which is saved too.
    ///
    /// [`Error::ContextFull`] then means that a message does not fit even alone, and
    /// [`Finish::ContextFull`] that its reply does not. After any error no turn has been dropped, unless
    /// the conversation came from the C engine, whose state cannot be rebuilt. But until the next reply,
    /// a save writes those turns as dropped, since the work on the others goes with that.
    #[must_use]
    pub fn drop_old_turns(self, drops: bool) -> Self {
        Self { drops, ..self }
    }

    /// The conversation as the caller sees it.
    pub(super) fn contents(&self) -> Contents {
        self.before_drop.clone().unwrap_or_else(|| self.held_contents())
    }

    /// The conversation as its generator holds it.
    pub(super) fn held_contents(&self) -> Contents {
        let (tokens, images) = (self.generator.tokens().into(), self.generator.images().into());
        Contents { tokens, images, history: self.history.clone() }
    }

    /// Makes room for the `prompt` of `message` and for a reply of up to `max_tokens`. It returns the
    /// tokens to append, which are others if no turn is left before them.
    pub(super) fn fit_message(
        &mut self,
        message: &str,
        prompt: Prompt,
        max_tokens: usize,
        observer: &mut dyn Observer,
    ) -> Result<Prompt> {
        let (context, reserve) = (self.context(), self.fair_reply(max_tokens));
        let is_full = self.drops && prompt.tokens.len() + reserve > self.room();
        if !is_full && self.before_drop.is_none() {
            return Ok(prompt);
        }
        let mut whole = self.contents();
        whole.push(message, prompt);
        let shorter =
            if is_full { self.shorten(&whole, whole.tokens.len(), reserve)? } else { None };
        let needed = shorter.as_ref().unwrap_or(&whole).tokens.len() + 1;
        if needed > context {
            return Err(Error::ContextFull { needed, room: context, context });
        }
        let is_shortened = shorter.is_some();
        let mut next = match shorter {
            Some(shorter) => {
                observer.dropping(self.difference(&whole, &shorter));
                self.keep_for_undoing(whole);
                shorter
            }
            None => whole,
        };
        let mut prompt = next.pop();
        if next.tokens.is_empty() {
            // The prompt now starts with the system turn, which the state may hold already.
            let most = prompt.images.first().map_or(prompt.tokens.len() - 1, |(at, _)| *at);
            let held = common_len(self.generator.tokens(), &prompt.tokens[..most]);
            next.tokens = prompt.tokens.drain(..held).collect();
            prompt.images.iter_mut().for_each(|(at, _)| *at -= next.tokens.len());
        }
        self.adopt(next)?;
        self.before_drop.take_if(|_| !is_shortened);
        Ok(prompt)
    }

    /// Goes on with a reply for as long as it reaches the limit and older turns can make room.
    /// `whole` is the reply so far, whose turn is the last of the history.
    pub(super) fn complete_reply(
        &mut self,
        mut whole: Reply,
        reply: &mut ReplyInProgress,
        observer: &mut dyn Observer,
        mut on_delta: impl FnMut(ReplyDelta) -> ControlFlow<()>,
    ) -> Result<Reply> {
        while reply.waits_for_room() {
            let contents = self.held_contents();
            let reserve = self.fair_reply(reply.tokens_wanted());
            // A format that fails must not cost the reply, and the next message reports it.
            if let Ok(Some(shorter)) = self.shorten(&contents, contents.tokens.len(), reserve) {
                observer.dropping(DroppedTurns {
                    in_reply: true,
                    ..self.difference(&contents, &shorter)
                });
                self.keep_for_undoing(contents);
                self.adopt(shorter)?;
                reply.give_room(self.generator.room());
                match self.generator.drive(&[], reply, observer, &mut on_delta) {
                    Err(Error::Cancelled) => {}
                    rest => {
                        whole.append(rest?);
                        continue;
                    }
                }
            }
            let last = reply.end();
            whole.add(last);
            if !last.is_empty() {
                // The reply is over, so a request to stop has no effect.
                let _ = on_delta(last);
            }
            whole.finish = reply.finish_reason().unwrap_or(Finish::Stopped);
            break;
        }
        Ok(whole)
    }

    /// Removes the last turn, whose reply has failed.
    pub(super) fn take_back_turn(&mut self) -> Result<()> {
        let mut contents = self.held_contents();
        contents.pop();
        self.adopt(contents)
    }

    /// Takes the history from the `note` of the tokens that have just been loaded.
    pub(super) fn load_history(&mut self, note: &Value, observer: &mut dyn Observer) -> Result<()> {
        // A turn that failed after it had dropped all others has left only the start of its prompt.
        if note["turns"].as_array().is_some_and(Vec::is_empty) {
            self.generator.replace(&[], Vec::new())?;
        }
        self.history = History::from_note(note, self.tokens());
        if self.history.turns.is_empty() && !self.tokens().is_empty() {
            self.history.turns = self.recover_turns(&self.held_contents());
        }
        self.fit_loaded(observer)
    }

    /// Drops turns of a conversation that was saved with a longer context than this one.
    fn fit_loaded(&mut self, observer: &mut dyn Observer) -> Result<()> {
        let (whole, context) = (self.held_contents(), self.context());
        if whole.tokens.len() <= context {
            return Ok(());
        }
        let shorter = self.shorten(&whole, context, self.fair_reply(usize::MAX)).ok().flatten();
        let shorter =
            shorter.filter(|shorter| shorter.tokens.len() < context).unwrap_or_else(|| {
                let History { turns, mut dropped } = whole.history.clone();
                self.transcribe(&whole, turns.len(), &mut dropped);
                let history = History { turns: Vec::new(), dropped };
                Contents { tokens: Vec::new(), images: Vec::new(), history }
            });
        observer.dropping(self.difference(&whole, &shorter));
        self.adopt(shorter)
    }

    pub(super) fn difference(&self, whole: &Contents, shorter: &Contents) -> DroppedTurns {
        let turns = whole.history.turns.len() - shorter.history.turns.len();
        let positions = whole.tokens.len() - shorter.tokens.len();
        DroppedTurns { turns, positions, context: self.context(), in_reply: false }
    }

    fn fair_reply(&self, max_tokens: usize) -> usize {
        (self.context() / 8).min(max_tokens).clamp(1, FAIR_REPLY_TOKENS)
    }

    /// Remembers what goes before the last turn of `whole`, in case that turn fails. Tokens that are
    /// unknown could not be computed again.
    fn keep_for_undoing(&mut self, mut whole: Contents) {
        if self.before_drop.is_none() && unknown_len(&whole.tokens) == 0 {
            whole.pop();
            self.before_drop = Some(whole);
        }
    }

    pub(super) fn adopt(&mut self, Contents { tokens, images, history }: Contents) -> Result<()> {
        self.generator.replace(&tokens, images).map(|()| self.history = history)
    }

    /// `whole` without its oldest turns. It is about half a context shorter than `full_len`, and leaves
    /// room for `reserve` tokens unless only the last turn is left. `None` means that nothing can be freed.
    pub(super) fn shorten(
        &self,
        whole: &Contents,
        full_len: usize,
        reserve: usize,
    ) -> Result<Option<Contents>> {
        let (turns, context) = (&whole.history.turns, self.context());
        let Some(last @ 1..) = turns.len().checked_sub(1) else { return Ok(None) };
        let system_len = common_len(&whole.tokens, &self.format.render(".", &[], &[])?);
        let target = full_len.saturating_sub(context.saturating_sub(system_len) / 2);
        let longest = self.start_at(whole, 1)?.tokens.len();
        let estimate = |first: usize| longest.saturating_sub(turns[first].start - turns[1].start);
        let fitting = (1..=last).filter(|&first| estimate(first) + reserve <= context);
        let mut first =
            fitting.min_by_key(|&first| estimate(first).abs_diff(target)).unwrap_or(last);
        loop {
            let shorter = self.start_at(whole, first)?;
            if shorter.tokens.len() + reserve <= context || first == last {
                return Ok((shorter.tokens.len() < whole.tokens.len()).then_some(shorter));
            }
            first += 1;
        }
    }

    /// The conversation that starts with turn number `first` of `whole`.
    fn start_at(&self, whole: &Contents, first: usize) -> Result<Contents> {
        Ok(self.start_with(whole, first, self.opening(whole, &whole.history.turns[first])?))
    }

    /// The same, with `opening` as the prompt of that turn.
    pub(super) fn start_with(&self, whole: &Contents, first: usize, opening: Prompt) -> Contents {
        let (turns, Prompt { mut tokens, mut images }) = (&whole.history.turns, opening);
        let (cut, seam) = (turns[first].reply, tokens.len());
        let moved = |position: usize| position - cut + seam;
        tokens.extend_from_slice(&whole.tokens[cut..]);
        images.extend(
            whole.images_in(cut..usize::MAX).map(|(at, image)| (moved(*at), image.clone())),
        );
        let kept = turns[first..].iter().enumerate().map(|(number, turn)| Turn {
            start: if number == 0 { 0 } else { moved(turn.start) },
            reply: moved(turn.reply),
            message: turn.message.clone(),
        });
        let mut history = History { turns: kept.collect(), dropped: whole.history.dropped.clone() };
        self.transcribe(whole, first, &mut history.dropped);
        Contents { tokens, images, history }
    }

    /// Renders the prompt of `turn` as a first one. It opens the thoughts of its reply only if it did so before.
    pub(super) fn as_first(&self, whole: &Contents, turn: &Turn) -> Result<Prompt> {
        let images = whole.images_in(turn.start..turn.reply).map(|(_, image)| image.clone());
        let images: Vec<_> = images.collect();
        let mut tokens = self.format.render(&turn.message, &images, &[])?;
        if let Some((_, ending)) = self.format.as_it_wrote(&whole.tokens[turn.start..turn.reply])
            && let Some(rest) = tokens.strip_suffix(&self.format.frame()?.ending[..])
        {
            tokens = [rest, &ending].concat();
        }
        Prompt::new(tokens, &images)
    }

    /// The prompt of `turn` as the first of the conversation.
    ///
    /// The system turn may have been rendered on another day, or with variables that were not saved.
    /// So the present first prompt is changed only from where its message starts, if that can be told.
    fn opening(&self, whole: &Contents, turn: &Turn) -> Result<Prompt> {
        let (mut prompt, oldest) = (self.as_first(whole, turn)?, &whole.history.turns[0]);
        if oldest.reply == 0 {
            return Ok(prompt);
        }
        let again = self.as_first(whole, oldest)?.tokens;
        let before_images = prompt.images.first().map_or(usize::MAX, |(at, _)| *at);
        let shared = common_len(&again, &prompt.tokens).min(before_images);
        if let Some(system) = whole.tokens[..oldest.reply].strip_suffix(&again[shared..]) {
            prompt.tokens.splice(..shared, system.iter().copied());
            prompt.images.iter_mut().for_each(|(at, _)| *at = *at - shared + system.len());
        }
        Ok(prompt)
    }
}
