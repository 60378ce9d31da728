//! Text to ids: control tokens, then splitting, then merging.

use crate::bpe::{Bpe, Scratch};
use crate::controls::Controls;
use crate::split::{Splitter, kimi_parts};
use crate::{Error, Result};

/// How the names of control tokens are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mode {
    /// They are ordinary text. This is the mode for whatever a user or a tool wrote.
    Text,
    /// Each becomes its control token.
    Markup,
}

pub(crate) struct Encoder {
    pub bpe: Bpe,
    pub controls: Controls,
    /// Each cuts the pieces of the one before.
    pub splitters: Vec<Splitter>,
    pub cuts_long_runs: bool,
}

impl Encoder {
    pub fn encode(&self, text: &str, mode: Mode, out: &mut Vec<u32>) -> Result<()> {
        self.encode_with(text, mode, out, &mut |_| Ok(()))
    }

    /// Calls `grown` whenever `out` has more ids. It may take them, or end the work.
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
