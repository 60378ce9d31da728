//! Engram's token map, which gives one class to all tokens that look alike.

use std::collections::HashMap;
use std::sync::Arc;

use unicode_normalization_alignments::UnicodeNormalization;
use unicode_normalization_alignments::char::is_combining_mark;
use waste_format::Model;
use waste_format::model::NgramKind;

use super::check::{in_source, open_tokenizer};
use super::{SideFiles, TOKENIZER};
use crate::source::SourceFiles;
use crate::{Error, Result};

/// The class of each of the model's tokens, going by the tokenizer in `side_files`, which were made
/// from `files`. It is empty unless the model has an Engram.
pub(crate) fn token_map(
    model: &Model,
    side_files: &SideFiles,
    files: &SourceFiles,
) -> Result<Arc<[u32]>> {
    let Some(NgramKind::Engram(engram)) = model.ngram_layers().next().map(|(_, n)| &n.kind) else {
        return Ok([].into());
    };
    let refuse = |reason: &str| Error::checkpoint(files.locate(TOKENIZER), reason);
    let absent = || refuse("missing, and the model's n-gram tables cannot be read without it");
    let tokenizer = open_tokenizer(side_files)?.ok_or_else(absent)?;
    let tokenizer = tokenizer.map_err(|error| in_source(files, error))?;
    let mut classes = HashMap::new();
    let class = |id: usize| {
        let next = classes.len() as u32;
        *classes.entry(key(tokenizer.token_bytes(id as u32).unwrap_or_default())).or_insert(next)
    };
    let mut map: Vec<u32> = (0..tokenizer.vocab_size()).map(class).collect();
    if classes.len() != engram.classes {
        return Err(refuse(&format!(
            "its tokens fall into {} classes, but `engram_compressed_vocab_size` is {}; it is not \
             the tokenizer that the model was trained with",
            classes.len(),
            engram.classes
        )));
    }
    // No text has the ids that only pad the model's vocabulary.
    map.resize(model.vocab, map.get(engram.pad_id as usize).copied().unwrap_or(0));
    Ok(map.into())
}

/// What all tokens of one class have in common.
fn key(token: &[u8]) -> String {
    let Some(text) = str::from_utf8(token).ok().filter(|text| !text.contains('\u{FFFD}')) else {
        return token.iter().copied().map(spell).collect();
    };
    let composed: String = text.nfkc().map(|(character, _)| character).collect();
    let plain = composed.nfd().map(|(character, _)| character).filter(|&c| !is_combining_mark(c));
    let mut folded = String::new();
    for character in plain.flat_map(char::to_lowercase) {
        match character {
            ' ' | '\t' | '\r' | '\n' if folded.ends_with(' ') => {}
            '\t' | '\r' | '\n' => folded.push(' '),
            other => folded.push(other),
        }
    }
    match folded.trim() {
        _ if folded == " " => folded,
        "" => text.to_owned(),
        trimmed => trimmed.to_owned(),
    }
}

/// The character that stands for a byte in the vocabulary of a byte-level BPE.
fn spell(byte: u8) -> char {
    let code = match u32::from(byte) {
        code @ 0..=0x20 => 0x100 + code,
        code @ 0x7F..=0xA0 => 0x121 + code - 0x7F,
        0xAD => 0x143,
        printable => printable,
    };
    char::from_u32(code).expect("far below the surrogates")
}

#[cfg(test)]
mod tests {
    use super::key;

    #[test]
    fn tokens_that_look_alike_have_one_key() {
        for (token, expected) in [
            (" The", "the"),
            ("Ｃafé\n", "cafe"),
            ("a\r\n\t b", "a b"),
            ("ΟΔΟΣ", "οδοσ"),
            ("\n\n", " "),
            ("\u{A0}", " "),
            ("\u{301}", "\u{301}"),
            ("\u{B}\n", "\u{B}\n"),
            (" \u{FFFD}", "Ġï¿½"),
        ] {
            assert_eq!(key(token.as_bytes()), expected, "{token:?}");
        }
        assert_eq!(key(b" \xE2\x80"), "ĠâĢ");
        // Half a character can be spelled like the key of a whole one.
        assert_eq!(key(b"\xA1"), key("¡".as_bytes()));
    }
}
