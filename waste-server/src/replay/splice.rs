//! Replaces the model's turns in a rendered prompt by the tokens that it wrote for them.
//!
//! The prompt is cut into stretches, after each token that ends a reply. A remembered reply may start
//! after any control token, and then runs to the end of its stretch.

use std::rc::Rc;
use std::sync::Arc;

use serde_json::Value;
use waste_model::Model;
use waste_model::tokenizer::{Mode, Request, Tokenizer};

use super::meaning::Meaning;
use super::{Context, PromptHasher, Reply, ReplyStore};

/// The most versions of one prompt that are followed at a time.
const MAX_VERSIONS: usize = 16;

/// Splices replies into the prompts of one request.
pub(crate) struct Splicer<'a> {
    pub model: &'a Model,
    pub tokenizer: &'a Tokenizer,
    pub store: &'a ReplyStore,
    pub context: &'a Context,
    /// The tools and the thinking switch, which the parser of a turn needs.
    pub request: &'a Value,
}

/// One way to write the stretches so far.
///
/// There can be several, since two clients may get the same answer to the same prompt after different
/// thoughts. Only their later turns tell which of those belongs to this conversation.
#[derive(Clone)]
struct Version {
    hasher: PromptHasher,
    len: usize,
    splices: Vec<Rc<Splice>>,
}

/// The tokens that take the place of one stretch.
struct Splice {
    stretch: usize,
    tokens: Vec<u32>,
    reply: Arc<Reply>,
}

impl Version {
    fn with(&self, tokens: &[u32]) -> Self {
        let (hasher, len) = (self.hasher.clone().with(tokens), self.len + tokens.len());
        Self { hasher, len, splices: self.splices.clone() }
    }
}

impl Splicer<'_> {
    /// Returns `prompt` with the model's own tokens, as far as it then has at most `max_len`.
    ///
    /// `with_thoughts` is the same prompt, rendered with [`DROPPED_THOUGHT`](super::DROPPED_THOUGHT) in
    /// each message that lacks its thoughts.
    pub fn splice(
        &self,
        prompt: &[u32],
        with_thoughts: Option<&[u32]>,
        max_len: usize,
    ) -> Vec<u32> {
        let parser = self.tokenizer.reply_parser(&Request::new(self.request).prompt(prompt));
        let is_stop = |id: &u32| parser.stop_ids().contains(id);
        let [stretches, others]: [Vec<_>; 2] = [prompt, with_thoughts.unwrap_or_default()]
            .map(|tokens| tokens.split_inclusive(is_stop).collect());

        // The versions are in the order of their last splices, starting with the latest.
        let mut versions =
            vec![Version { hasher: self.store.hasher(), len: 0, splices: Vec::new() }];
        for (stretch, &tokens) in stretches.iter().enumerate() {
            let is_closed = tokens.last().is_some_and(is_stop);
            let other = others.get(stretch).copied();
            let other = other
                .filter(|&other| is_closed && others.len() == stretches.len() && other != tokens);
            let (mut spliced, mut unchanged) = (Vec::new(), Vec::new());
            for version in &versions {
                let forms = [tokens].into_iter().chain(other);
                let found = forms.flat_map(|form| self.replacements(version, form, is_closed));
                let mut is_covered = false;
                for (new, reply) in found.take(MAX_VERSIONS) {
                    is_covered |= new == tokens;
                    let mut next = version.with(&new);
                    next.splices.push(Splice { stretch, tokens: new, reply }.into());
                    spliced.push(next);
                }
                unchanged.extend((!is_covered).then(|| version.with(tokens)));
            }
            let fitting = spliced.into_iter().chain(unchanged).filter(|next| next.len <= max_len);
            versions = fitting.take(MAX_VERSIONS).collect();
        }

        let Some(best) = versions.into_iter().next() else {
            return prompt.into();
        };
        let mut stretches = stretches;
        // The first reply is the last to be forgotten, since all later ones are found through it.
        for splice in best.splices.iter().rev() {
            stretches[splice.stretch] = &splice.tokens;
            self.store.touch(splice.reply.clone());
        }
        stretches.concat()
    }

    /// Returns each form that a stretch takes with a remembered reply in it, and that reply.
    fn replacements(
        &self,
        version: &Version,
        stretch: &[u32],
        is_closed: bool,
    ) -> Vec<(Vec<u32>, Arc<Reply>)> {
        let (body, stop) = stretch.split_at(stretch.len() - usize::from(is_closed));
        let (mut hasher, mut start, mut found) = (version.hasher.clone(), 0, Vec::new());
        let pieces = body.split_inclusive(|&id| self.tokenizer.is_control(id));
        for piece in [&[][..]].into_iter().chain(pieces) {
            (hasher, start) = (hasher.with(piece), start + piece.len());
            let (before, turn) = body.split_at(start);
            for reply in self.store.find(hasher.digest(), self.context) {
                let own = match is_closed {
                    true => self.closed_turn(&reply, before, turn),
                    false => self.open_turn(&reply, turn),
                };
                let own = own.filter(|_| found.len() < MAX_VERSIONS);
                found.extend(own.map(|own| ([before, &own, stop].concat(), reply)));
            }
        }
        found
    }

    /// Returns the model's tokens for a finished `turn`, if that says the same as `reply`.
    fn closed_turn(&self, reply: &Reply, before: &[u32], turn: &[u32]) -> Option<Vec<u32>> {
        let (opening, prompt) =
            (&reply.origin.opening[..], [before, &reply.origin.opening].concat());
        let parser = || self.tokenizer.reply_parser(&Request::new(self.request).prompt(&prompt));
        let (copy, of_reply) = (self.after(opening, turn)?, parser());
        let (&last, rest) = reply.tokens.split_last()?;
        let is_whole = self.model.is_eos(last) || of_reply.stop_ids().contains(&last);
        let tokens = if is_whole { rest } else { &reply.tokens };
        if tokens == copy {
            return Some([opening, tokens].concat());
        }
        let written = Meaning::read(of_reply, tokens)?;
        let can_close = (is_whole || written.ends_in_text) && copy.ends_with(&written.closing);
        (can_close && Meaning::read(parser(), &copy)?.is_copy_of(&written))
            .then(|| [opening, tokens, &written.closing].concat())
    }

    /// Returns the model's tokens for a `turn` that it is to go on with, if `reply` has just that text.
    fn open_turn(&self, reply: &Reply, turn: &[u32]) -> Option<Vec<u32>> {
        let own = [&reply.origin.opening[..], &reply.tokens].concat();
        self.after(&own, turn)?.is_empty().then_some(own)
    }

    /// Returns what follows `start` in `tokens`, which may cut the same text into other tokens.
    fn after(&self, start: &[u32], tokens: &[u32]) -> Option<Vec<u32>> {
        if let Some(rest) = tokens.strip_prefix(start) {
            return Some(rest.into());
        }
        let text = self.tokenizer.decode_bytes(start);
        let count = 1 + self.ends(tokens).position(|(end, _)| end >= text.len())?;
        let (covering, rest) = tokens.split_at(count);
        let controls = |tokens| self.ends(tokens).filter(|&(_, id)| self.tokenizer.is_control(id));
        let covered = self.tokenizer.decode_bytes(covering);
        let excess =
            covered.strip_prefix(&text[..]).filter(|_| controls(start).eq(controls(covering)))?;
        let excess = self.tokenizer.encode(str::from_utf8(excess).ok()?, Mode::Text).ok()?;
        Some([&excess, rest].concat())
    }

    /// Yields each token with the number of bytes up to its end.
    fn ends(&self, tokens: &[u32]) -> impl Iterator<Item = (usize, u32)> {
        tokens.iter().scan(0, |end, &id| {
            *end += self.tokenizer.token_bytes(id).map_or(0, <[u8]>::len);
            Some((*end, id))
        })
    }
}
