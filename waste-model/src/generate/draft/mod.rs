//! Speculative decoding: several tokens come from one pass, because they are guessed first.
//!
//! The pass computes each token as a pass of its own would, and a guess is accepted only if the caller
//! chooses that very token. So drafts never change the output, whatever the precision or the sampling.

mod lookup;
mod policy;
#[cfg(test)]
mod tests;

use std::fmt;
use std::ops::ControlFlow;
use std::time::Instant;

use waste_kernels::Floats;

use self::policy::DraftPolicy;
use crate::{Error, Logits, Model, Observer, Progress, Result, Route, Segment, Session};

/// Decodes one step of a reply, which gives several tokens where the reply repeats earlier text.
///
/// A [`Generator`](crate::Generator) has a drafter of its own. This type is for callers who run the
/// passes themselves. The budget covers one drafter.
pub struct Drafter {
    policy: DraftPolicy,
    /// The token that the session has yet to see, followed by the guesses.
    tokens: Vec<u32>,
    /// The position in the sequence at which the guesses start.
    start: usize,
    /// The length of the match with earlier text on which the guesses rest.
    matched: usize,
    /// How many of `tokens` the pass runs.
    pass_len: usize,
    /// How many tokens of the uncommitted pass have been accepted, or 0 if there is no such pass.
    accepted: usize,
    /// The most tokens in one pass.
    max_pass_len: usize,
    vocab: usize,
    logits: Floats,
    replay_log: Floats,
}

impl Drafter {
    /// A drafter for `model` that has no history yet.
    pub fn new(model: &Model) -> Result<Self> {
        let (most, vocab) = (model.plan().draft_tokens, model.manifest().model().vocab);
        let zeros = |each: usize| {
            let floats = Floats::try_zeros(if most > 1 { most * each } else { 0 });
            floats.ok_or_else(|| Error::OutOfMemory { what: format!("drafts of {most} tokens") })
        };
        Ok(Self {
            policy: DraftPolicy::new(),
            tokens: Vec::with_capacity(most),
            start: 0,
            matched: 0,
            pass_len: 0,
            accepted: 0,
            max_pass_len: most,
            vocab,
            logits: zeros(vocab)?,
            replay_log: zeros(model.replay_floats)?,
        })
    }

    /// Prepares the next [`step`](Self::step), which gives `most` tokens at most. The session must
    /// have seen all of `sequence` but its last token.
    pub fn propose(&mut self, sequence: &[u32], most: usize) {
        // A guess is scored whether it was run or not, so that drafting can resume once it would pay.
        let outcomes = sequence.get(self.start..).filter(|rest| rest.len() <= self.pass_len);
        let guesses = self.tokens.iter().skip(1).zip(outcomes.unwrap_or_default());
        for (matched, (guess, token)) in (self.matched..).zip(guesses) {
            self.policy.record_guess(matched, guess == token);
        }
        self.tokens.clear();
        self.tokens.extend(sequence.last());
        let most = most.min(self.max_pass_len).saturating_sub(1);
        self.matched =
            if most > 0 { lookup::continuation(sequence, most, &mut self.tokens) } else { 0 };
        let known =
            self.tokens.iter().skip(1).take_while(|&&id| (id as usize) < self.vocab).count();
        self.pass_len = self.tokens.len().min(1 + self.policy.draft_len(self.matched, known));
        (self.start, self.accepted) = (sequence.len(), 0);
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
        while choose(self.logits(session)).is_some_and(|token| self.accept_if_drafted(token)) {}
        self.commit(model, session);
        Ok(())
    }

    /// Runs the pass. A pass that has guesses in it must be [committed](Self::commit) afterwards.
    pub(crate) fn run(
        &mut self,
        model: &Model,
        session: &mut Session,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        self.pass_len = self.pass_len.min(session.room().max(1));
        let (mut started, tokens) = (Instant::now(), &self.tokens[..self.pass_len]);
        if self.pass_len > 1 {
            let mut segment = Segment::new(session, tokens).logits(Logits::All);
            segment.replay_log = Some(&mut self.replay_log);
            match model
                .attempt(&mut [segment], &mut LogitsCollector { rows: &mut self.logits, observer })
            {
                Ok(()) => self.accepted = 1,
                Err(Error::Cancelled) => return Err(Error::Cancelled),
                // The fault may lie with an expert that only a guess needs.
                Err(_) => (self.pass_len, started) = (1, Instant::now()),
            }
        }
        if self.pass_len <= 1 {
            model.eval(session, &tokens[..self.pass_len], observer)?;
        }
        self.policy.record_pass(self.pass_len - 1, started.elapsed().as_secs_f64());
        Ok(())
    }

    /// The logits after the tokens that have been accepted so far.
    pub(crate) fn logits<'a>(&'a self, session: &'a Session) -> &'a [f32] {
        match self.accepted {
            0 => session.logits().expect("a pass keeps its last logits"),
            accepted => &self.logits[(accepted - 1) * self.vocab..][..self.vocab],
        }
    }

    /// Accepts `token` if it is the next guess of the uncommitted pass, and returns whether it was.
    pub(crate) fn accept_if_drafted(&mut self, token: u32) -> bool {
        let was_guessed =
            (1..self.pass_len).contains(&self.accepted) && self.tokens[self.accepted] == token;
        self.accepted += usize::from(was_guessed);
        was_guessed
    }

    /// Adds the accepted tokens of the uncommitted pass, if there is one, to the session.
    pub(crate) fn commit(&mut self, model: &Model, session: &mut Session) {
        if self.accepted > 0 {
            let logits = &self.logits[(self.accepted - 1) * self.vocab..][..self.vocab];
            model.commit_draft(
                session,
                &self.tokens[..self.accepted],
                self.pass_len,
                &self.replay_log,
                logits,
            );
            self.accepted = 0;
        }
    }

    /// Forgets an uncommitted pass.
    pub(crate) fn discard(&mut self) {
        self.accepted = 0;
    }
}

impl fmt::Debug for Drafter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Drafter").field("max_pass_len", &self.max_pass_len).finish_non_exhaustive()
    }
}

/// Stores the logits of a pass, and forwards its other events to the caller's observer.
struct LogitsCollector<'a> {
    rows: &'a mut [f32],
    observer: &'a mut dyn Observer,
}

impl Observer for LogitsCollector<'_> {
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
