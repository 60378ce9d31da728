//! Encodes text: it finds the control tokens, splits the rest into pieces, and merges each piece.

use crate::text::bpe::{Bpe, Scratch};
use crate::text::controls::Controls;
use crate::text::split::{Splitter, kimi_parts};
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
    /// The pre-tokenizers, in order. Each one splits the pieces that the one before it made.
    pub splitters: Vec<Splitter>,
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

    /// Calls `grown` whenever `out` has more ids. It may remove them, or stop with an error.
    pub fn encode_with<E: From<Error>>(
        &self,
        text: &str,
        mode: Mode,
        out: &mut Vec<u32>,
        grown: &mut impl FnMut(&mut Vec<u32>) -> Result<(), E>,
    ) -> Result<(), E> {
        let scratch = &mut Scratch::default();
        let mut encode_stretch = |(text, control): (&str, Option<u32>)| {
            pieces(text, &self.splitters, &mut |piece| {
                self.bpe.encode(piece, scratch, out)?;
                grown(out)
            })?;
            out.extend(control);
            grown(out)
        };
        let mut encode_part = |part: &str| match mode {
            Mode::Text => encode_stretch((part, None)),
            Mode::Markup => self.controls.split(part).try_for_each(&mut encode_stretch),
        };
        if self.cuts_long_runs { kimi_parts(text, encode_part) } else { encode_part(text) }
    }
}

fn pieces<E>(
    text: &str,
    splitters: &[Splitter],
    each: &mut impl FnMut(&str) -> Result<(), E>,
) -> Result<(), E> {
    match splitters.split_first() {
        Some((first, rest)) => first.split(text, |piece| pieces(piece, rest, each)),
        None => each(text),
    }
}
