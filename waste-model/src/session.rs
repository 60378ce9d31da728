//! The state of one sequence, and the requests that advance it.

use std::fmt;
use std::sync::Arc;

use crate::layers::State;
use crate::{Error, Result};

/// An empty list with room for the tokens of a context.
pub(crate) fn token_list(context: usize) -> Result<Vec<u32>> {
    let mut tokens = Vec::new();
    tokens.try_reserve_exact(context).map_err(|_| no_memory(context))?;
    Ok(tokens)
}

fn no_memory(context: usize) -> Error {
    Error::OutOfMemory { what: format!("a context of {context} positions") }
}

/// What a model remembers of one sequence of tokens.
pub struct Session {
    /// Identifies the model that made it.
    pub(crate) model: Arc<()>,
    pub(crate) states: Vec<State>,
    tokens: Vec<u32>,
    context: usize,
    logits: Vec<f32>,
    /// Filled by a pass, and swapped in if that pass succeeds.
    pub(crate) next_logits: Vec<f32>,
    has_logits: bool,
}

impl Session {
    pub(crate) fn new(
        model: Arc<()>,
        states: Option<Vec<State>>,
        context: usize,
        vocab: usize,
    ) -> Result<Self> {
        let zeros = || bytemuck::try_zeroed_vec(vocab).ok();
        let session = states.and_then(|states| {
            let (tokens, logits, next_logits) = (token_list(context).ok()?, zeros()?, zeros()?);
            Some(Self { model, states, tokens, context, logits, next_logits, has_logits: false })
        });
        session.ok_or_else(|| no_memory(context))
    }

    /// A copy that continues on its own, or [`Error::OutOfMemory`].
    pub fn try_clone(&self) -> Result<Self> {
        let states = self.states.iter().map(State::try_clone).collect();
        let mut copy = Self::new(self.model.clone(), states, self.context, self.logits.len())?;
        copy.tokens.extend_from_slice(&self.tokens);
        copy.logits.copy_from_slice(&self.logits);
        copy.has_logits = self.has_logits;
        Ok(copy)
    }

    /// Every token so far.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// How many more tokens fit.
    pub fn room(&self) -> usize {
        self.context - self.tokens.len()
    }

    /// The logits after the last token, unless there is none or [`Logits::None`] skipped them.
    pub fn logits(&self) -> Option<&[f32]> {
        self.has_logits.then_some(&self.logits)
    }

    /// Forgets every token.
    pub fn reset(&mut self) {
        self.states.iter_mut().for_each(State::clear);
        self.tokens.clear();
        self.has_logits = false;
    }

    /// Drops what a failed pass left.
    pub(crate) fn roll_back(&mut self) {
        self.states.iter_mut().for_each(State::roll_back);
    }

    fn commit(&mut self, tokens: &[u32], logits: Logits) {
        self.states.iter_mut().for_each(State::commit);
        self.tokens.extend_from_slice(tokens);
        self.has_logits = logits != Logits::None;
        std::mem::swap(&mut self.logits, &mut self.next_logits);
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Session");
        fields
            .field("tokens", &self.tokens.len())
            .field("context", &self.context)
            .finish_non_exhaustive()
    }
}

/// Which tokens of a [`Segment`] need logits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Logits {
    /// None of them.
    None,
    /// The last, which [`Session::logits`] then returns.
    #[default]
    Last,
    /// All, which go to [`Observer::logits`](crate::Observer::logits). The session keeps the last.
    All,
}

/// New tokens for one session, as part of a [forward pass](crate::Model::forward).
#[derive(Debug)]
#[must_use]
pub struct Segment<'a> {
    pub(crate) session: &'a mut Session,
    pub(crate) tokens: &'a [u32],
    pub(crate) logits: Logits,
}

impl<'a> Segment<'a> {
    /// Appends `tokens` to `session`, with logits for the last.
    pub fn new(session: &'a mut Session, tokens: &'a [u32]) -> Self {
        Self { session, tokens, logits: Logits::Last }
    }

    /// Chooses which tokens get logits.
    pub fn logits(self, logits: Logits) -> Self {
        Self { logits, ..self }
    }

    /// The tokens that get logits.
    pub(crate) fn wanted(&self) -> std::ops::Range<usize> {
        let end = self.tokens.len();
        match self.logits {
            Logits::None => end..end,
            Logits::Last => end - 1..end,
            Logits::All => 0..end,
        }
    }

    pub(crate) fn commit(&mut self) {
        self.session.commit(self.tokens, self.logits);
    }
}
