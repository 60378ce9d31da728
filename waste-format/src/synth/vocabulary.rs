//! The tokenizer files of a random model.

use std::fmt::Write;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::{Error, write_atomic};

/// The last ids of the vocabulary. The third ends a turn, as in the Kimi models.
const SPECIALS: [&str; 6] =
    ["[BOS]", "[EOS]", "<|end_of_msg|>", "<|open|>", "<|close|>", "<|sep|>"];

/// With a vision tower these follow, and there are as many fewer ordinary tokens.
const MEDIA: [&str; 4] = ["<|media_begin|>", "<|media_content|>", "<|media_pad|>", "<|media_end|>"];

pub(super) fn specials(has_tower: bool) -> Vec<&'static str> {
    SPECIALS.into_iter().chain(MEDIA.into_iter().filter(|_| has_tower)).collect()
}

/// Writes nothing if `vocab` has no room for every byte and the special tokens.
pub(super) fn write(dir: &Path, vocab: usize, has_tower: bool) -> Result<(), Error> {
    let names = specials(has_tower);
    let Some(ordinary) = vocab.checked_sub(names.len()).filter(|&n| n >= 256) else {
        return Ok(());
    };
    let mut ranks = String::new();
    for rank in 0..ordinary {
        // Past the single bytes, tokens start with a byte that UTF-8 never holds. No text merges
        // into them, so a byte is a token.
        let [_, high, middle, low] = (rank as u32).to_be_bytes();
        let token = if rank < 256 { &[low][..] } else { &[0xFF, high, middle, low] };
        writeln!(ranks, "{} {rank}", BASE64_STANDARD.encode(token)).expect("a string grows");
    }
    write_atomic(&dir.join("tokenizer.model"), ranks.as_bytes())?;

    let specials = (ordinary..).zip(names).map(|(id, text)| json!({ "id": id, "text": text }));
    write_atomic(&dir.join("specials.json"), specials.collect::<Value>().to_string().as_bytes())?;

    let turn = |role| [format!("<|open|>{role}<|sep|>"), "<|end_of_msg|>".to_owned()];
    let chat = json!({
        "system": turn("system"), "user": turn("user"), "assistant": turn("assistant"),
        "open": turn("assistant")[0],
    });
    write_atomic(&dir.join("chat.json"), chat.to_string().as_bytes())
}
