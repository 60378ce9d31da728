//! Text to ids: control tokens, then splitting, then merging.

use crate::Result;
use crate::bpe::{Bpe, Scratch};
use crate::controls::Controls;
use crate::split::{Splitter, kimi_parts};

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
        let scratch = &mut Scratch::default();
        let mut encode_part = |part: &str| match mode {
            Mode::Text => self.encode_pieces(part, &self.splitters, scratch, out),
            Mode::Markup => self.controls.split(part).try_for_each(|(text, control)| {
                self.encode_pieces(text, &self.splitters, scratch, out)?;
                out.extend(control);
                Ok(())
            }),
        };
        if self.cuts_long_runs { kimi_parts(text, encode_part) } else { encode_part(text) }
    }

    fn encode_pieces(
        &self,
        text: &str,
        splitters: &[Splitter],
        scratch: &mut Scratch,
        out: &mut Vec<u32>,
    ) -> Result<()> {
        match splitters.split_first() {
            Some((first, rest)) => {
                first.split(text, |piece| self.encode_pieces(piece, rest, scratch, out))
            }
            None => self.bpe.encode(text, scratch, out),
        }
    }
}
