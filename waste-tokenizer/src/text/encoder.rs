//! Encodes text: it finds the added tokens, splits the rest into pieces, and merges each piece.

use crate::text::added::AddedTokens;
use crate::text::bpe::{Bpe, Scratch};
use crate::text::controls::Controls;
use crate::text::split::{PreTokenizer, kimi_parts};
use crate::{Error, Result};

/// How the names of control tokens are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mode {
    /// The names are ordinary text. This is the mode for whatever a user or a tool wrote.
    Text,
    /// Each name becomes its control token.
    Markup,
}

/// A model's vocabulary, with the rules that turn text into its ids.
pub(crate) struct Encoder {
    pub bpe: Bpe,
    pub controls: Controls,
    /// The control tokens again, with the added words and the rules for finding both.
    pub added: AddedTokens,
    /// Each one works on the pieces that the one before it made.
    pub pre_tokenizers: Vec<PreTokenizer>,
    /// Whether long texts and long runs are first cut into parts, as Kimi's tokenizer does.
    pub cuts_long_runs: bool,
}

impl Encoder {
    /// Returns the bytes of a token, or `None` for an id that is unused or out of range.
    pub fn token_bytes(&self, id: u32) -> Option<&[u8]> {
        let bytes = ((id as usize) < self.bpe.vocab.len()).then(|| self.bpe.vocab.bytes(id));
        bytes.filter(|bytes| !bytes.is_empty())
    }

    pub fn encode(&self, text: &str, mode: Mode, out: &mut Vec<u32>) -> Result<()> {
        self.encode_with(text, mode, out, &mut |_| Ok(()))
    }

    /// Encodes each of `segments` apart from the others, except that a token at the edge of one may
    /// swallow the white space of its neighbour.
    pub fn encode_segments<'a>(
        &self,
        segments: impl Iterator<Item = (&'a str, Mode)>,
    ) -> Result<Vec<u32>> {
        let (mut segments, mut ids) = (segments.peekable(), Vec::new());
        while let Some((mut text, mode)) = segments.next() {
            if ids.last().and_then(|&id| self.added.get(id)).is_some_and(|token| token.rstrip) {
                text = text.trim_start();
            }
            if let Some(&(next, Mode::Markup)) = segments.peek()
                && let Some(("", Some(id))) = self.controls.split(next).next()
                && self.added.get(id).is_some_and(|token| token.lstrip)
            {
                text = text.trim_end();
            }
            self.encode(text, mode, &mut ids)?;
        }
        Ok(ids)
    }

    /// Calls `grown` whenever `out` has more ids. It may remove them, or stop with an error.
    pub fn encode_with<E: From<Error>>(
        &self,
        text: &str,
        mode: Mode,
        out: &mut Vec<u32>,
        grown: &mut impl FnMut(&mut Vec<u32>) -> Result<(), E>,
    ) -> Result<(), E> {
        let scratch = &mut Scratch::default();
        let mut encode_stretch = |text: &str, added: Option<u32>| {
            pieces(text, &self.pre_tokenizers, &mut |piece| {
                self.bpe.encode(piece, scratch, out)?;
                grown(out)
            })?;
            out.extend(added);
            grown(out)
        };
        let mut encode_part = |part: &str| self.added.split(part, mode, &mut encode_stretch);
        if self.cuts_long_runs { kimi_parts(text, encode_part) } else { encode_part(text) }
    }
}

fn pieces<E>(
    text: &str,
    steps: &[PreTokenizer],
    each: &mut impl FnMut(&str) -> Result<(), E>,
) -> Result<(), E> {
    match steps.split_first() {
        _ if text.is_empty() => Ok(()),
        Some((first, rest)) => first.apply(text, |piece| pieces(piece, rest, each)),
        None => each(text),
    }
}
