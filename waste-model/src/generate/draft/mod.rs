//! Decoding several tokens in one pass, by guessing them first.
//!
//! The pass computes each token as a pass of its own would, and a guess stands only if the caller
//! chooses that very token. So drafts change no bit, whatever the precision or the sampling.

mod lookup;
mod odds;
#[cfg(test)]
mod tests;

use std::fmt;
use std::ops::ControlFlow;
use std::time::Instant;

use waste_kernels::Floats;

use self::odds::Odds;
use crate::{Error, Logits, Model, Observer, Progress, Result, Route, Segment, Session};

/// Takes a reply one step further, by several tokens where it repeats earlier text.
///
/// A [`Generator`](crate::Generator) has one of its own. This is for those who sample themselves. The
/// budget covers one.
pub struct Drafter {
    odds: Odds,
    /// The token that the session has yet to see, and the guesses after it.
    tokens: Vec<u32>,
    /// Where the guesses start in the sequence, and the length of the match that they follow.
    start: usize,
    matched: usize,
    /// How many of `tokens` the pass runs.
    count: usize,
    /// How many rows of a pass that is not committed have been given out.
    taken: usize,
    most: usize,
    vocab: usize,
    logits: Floats,
    replay_log: Floats,
}

impl Drafter {
    /// One that has seen nothing yet.
    pub fn new(model: &Model) -> Result<Self> {
        let (most, vocab) = (model.plan().draft_tokens, model.manifest().model().vocab);
        let zeros = |each: usize| {
            let floats = Floats::try_zeros(if most > 1 { most * each } else { 0 });
            floats.ok_or_else(|| Error::OutOfMemory { what: format!("drafts of {most} tokens") })
        };
        Ok(Self {
            odds: Odds::new(),
            tokens: Vec::with_capacity(most),
            start: 0,
            matched: 0,
            count: 0,
            taken: 0,
            most,
            vocab,
            logits: zeros(vocab)?,
            replay_log: zeros(model.replay_floats)?,
        })
    }

    /// Prepares the next [`step`](Self::step), which gives `most` tokens at most. The session must
    /// have seen all of `sequence` but its last token.
    pub fn propose(&mut self, sequence: &[u32], most: usize) {
        // A guess is scored whether it was run or not, so drafts can start to pay again.
        let outcomes = sequence.get(self.start..).filter(|rest| rest.len() <= self.count);
        let guesses = self.tokens.iter().skip(1).zip(outcomes.unwrap_or_default());
        for (matched, (guess, token)) in (self.matched..).zip(guesses) {
            self.odds.guessed(matched, guess == token);
        }
        self.tokens.clear();
        self.tokens.extend(sequence.last());
        let most = most.min(self.most).saturating_sub(1);
        self.matched =
            if most > 0 { lookup::continuation(sequence, most, &mut self.tokens) } else { 0 };
        let known =
            self.tokens.iter().skip(1).take_while(|&&id| (id as usize) < self.vocab).count();
        self.count = self.tokens.len().min(1 + self.odds.length(self.matched, known));
        (self.start, self.taken) = (sequence.len(), 0);
    }

    /// Runs one pass over what was [proposed](Self::propose). `choose` gets the logits for the next
    /// token, and may return its choice. It is called again for as long as that is what was guessed.
    ///
    /// The session has then seen all but the last of the chosen tokens. On failure it is as it was.
    pub fn step(
        &mut self,
        model: &Model,
        session: &mut Session,
        observer: &mut dyn Observer,
        mut choose: impl FnMut(&[f32]) -> Option<u32>,
    ) -> Result<()> {
        self.run(model, session, observer)?;
        while choose(self.logits(session)).is_some_and(|token| self.follow(token)) {}
        self.settle(model, session);
        Ok(())
    }

    /// The pass. With guesses in it, it waits to be [settled](Self::settle).
    pub(crate) fn run(
        &mut self,
        model: &Model,
        session: &mut Session,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        self.count = self.count.min(session.room().max(1));
        let (mut started, tokens) = (Instant::now(), &self.tokens[..self.count]);
        if self.count > 1 {
            let mut segment = Segment::new(session, tokens).logits(Logits::All);
            segment.replay_log = Some(&mut self.replay_log);
            match model.attempt(&mut [segment], &mut Collector { rows: &mut self.logits, observer })
            {
                Ok(()) => self.taken = 1,
                Err(Error::Cancelled) => return Err(Error::Cancelled),
                // The fault may lie with an expert that only a guess needs.
                Err(_) => (self.count, started) = (1, Instant::now()),
            }
        }
        if self.count <= 1 {
            model.eval(session, &tokens[..self.count], observer)?;
        }
        self.odds.timed(self.count - 1, started.elapsed().as_secs_f64());
        Ok(())
    }

    /// The logits after the tokens that stand so far.
    pub(crate) fn logits<'a>(&'a self, session: &'a Session) -> &'a [f32] {
        match self.taken {
            0 => session.logits().expect("a pass keeps its last logits"),
            taken => &self.logits[(taken - 1) * self.vocab..][..self.vocab],
        }
    }

    /// Goes past `token`, if that is the next guess of the waiting pass.
    pub(crate) fn follow(&mut self, token: u32) -> bool {
        let was_guessed = (1..self.count).contains(&self.taken) && self.tokens[self.taken] == token;
        self.taken += usize::from(was_guessed);
        was_guessed
    }

    /// Commits the tokens that stand, if a pass is waiting.
    pub(crate) fn settle(&mut self, model: &Model, session: &mut Session) {
        if self.taken > 0 {
            let logits = &self.logits[(self.taken - 1) * self.vocab..][..self.vocab];
            model.commit_draft(
                session,
                &self.tokens[..self.taken],
                self.count,
                &self.replay_log,
                logits,
            );
            self.taken = 0;
        }
    }

    /// Forgets a waiting pass.
    pub(crate) fn discard(&mut self) {
        self.taken = 0;
    }
}

impl fmt::Debug for Drafter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Drafter").field("most", &self.most).finish_non_exhaustive()
    }
}

/// Keeps the logits of a pass, and hands the rest on.
struct Collector<'a> {
    rows: &'a mut [f32],
    observer: &'a mut dyn Observer,
}

impl Observer for Collector<'_> {
    fn progress(&mut self, progress: Progress) -> ControlFlow<()> {
        self.observer.progress(progress)
    }

    fn logits(&mut self, _segment: usize, _position: usize, logits: &[f32]) {
        let row = self.rows.split_off_mut(..logits.len()).expect("a row for each token");
        row.copy_from_slice(logits);
    }

    fn route(&mut self, route: &Route) {
        self.observer.route(route);
    }
}
